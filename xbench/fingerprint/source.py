"""A function's source without its comments and layout, and the outside values that it reads.

Source, since bytecode changes with the Python version, and a run may move to a machine with another.
"""

import ast
import dis
import linecache
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from importlib.util import resolve_name
from types import CodeType, FunctionType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda
#: A variable, then the attributes and constant keys that the code takes of it: `args.gamma` is ("args", "gamma").
Chain = tuple[Any, ...]

_COLLECTING = ("append", "extend")


def read_function(function: FunctionType) -> tuple[str, list[Chain]]:
    """Its text, and the chains in it. Bytecode stands in if there is no source, or the file has been edited."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    definition = _find(source, code) if _is_source_of(source, code) else None
    if definition is None:
        parts = list(_nested(code))
        constants = [[c for c in part.co_consts if not isinstance(c, CodeType | frozenset)] for part in parts]
        names = [name for part in parts for name in part.co_names + part.co_freevars]
        return repr(([part.co_code for part in parts], constants, names)), [(name,) for name in names]
    tree = ast.Module(
        deepcopy(definition.body) if isinstance(definition.body, list) else [ast.Expr(definition.body)], []
    )
    for node in ast.walk(tree) if isinstance(definition, ast.FunctionDef) else ():
        if isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef):
            node.body = [statement for statement in node.body if not _is_comment(statement)]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return "\n".join([*arguments, ast.unparse(tree)]), _chains(tree)


def outside_variables(function: FunctionType) -> Mapping[str, Any]:
    """The globals that a function names, and its closure."""
    code = function.__code__
    variables = {name: function.__globals__[name] for name in names_in(code) & function.__globals__.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    return variables


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that some code names, its inner functions included."""
    return {name for part in _nested(code) for name in part.co_names}


def inner_imports(function: FunctionType) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each module that a function imports as it runs, and the names that it takes from it."""
    for code in _nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                name = resolve_name("." * level.argval + step.argval, function.__globals__.get("__package__"))
                yield name, names.argval or code.co_names


def _is_source_of(source: str, code: CodeType) -> bool:
    """A notebook's cell is not a file, and so cannot have been edited."""
    return not os.path.isfile(code.co_filename) or code in _compiled(source, code.co_filename)


@lru_cache(maxsize=16)
def _compiled(source: str, file: str) -> list[CodeType]:
    try:
        return list(_nested(compile(source, file, "exec", dont_inherit=True)))
    except SyntaxError:
        return []


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(maxsize=16)
def _definitions(source: str) -> list[Definition]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, Definition)]
    except SyntaxError:  # a cell with a magic command
        return []


def _find(source: str, code: CodeType) -> Definition | None:
    candidates = [
        node
        for node in _definitions(source)
        if getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    if len(candidates) > 1:  # lambdas on one line
        starts = [(line, column) for line, _, column, end in code.co_positions() if line and end and column is not None]
        candidates = [node for node in candidates if all(_holds(node, start) for start in starts)]
    return candidates[-1] if candidates else None


def _holds(node: Definition, position: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= position <= (node.end_lineno or 0, node.end_col_offset or 0)


def _is_comment(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _chains(tree: ast.AST) -> list[Chain]:
    """What the code itself counts up or appends to is a record of its calls, not a setting, and is left out."""
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    chains, records = set(), set()
    for name in (node for node in ast.walk(tree) if isinstance(node, ast.Name)):
        chain: Chain = (name.id,)
        node: ast.AST = name
        while isinstance(parent := parents[node], ast.Attribute | ast.Subscript) and parent.value is node:
            if isinstance(parent, ast.Attribute):
                chain += (parent.attr,)
            elif isinstance(parent.slice, ast.Constant):
                chain += (parent.slice.value,)
            else:
                break
            node = parent
        if len(chain) > 1 and chain[-1] in _COLLECTING:
            records.add(chain[:-1])
        elif isinstance(parent, ast.AugAssign) and parent.target is node:
            records.add(chain)
        chains.add(chain)
    settings = (chain for chain in chains if not any(chain[: len(record)] == record for record in records))
    return sorted(settings, key=repr)

"""A function's source without its comments and layout, and the outside values that it reads.

Source, since bytecode changes with the Python version, and a run may move to a machine with another.
"""

import ast
import linecache
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda
#: A variable, then the attributes and constant keys that the code takes of it: `args.gamma` is ("args", "gamma").
Chain = tuple[Any, ...]

_COLLECTING = ("append", "extend")


def read_function(function: FunctionType) -> tuple[str, list[Chain]]:
    """Its text, and the chains in it. Code typed at a prompt has no source, so its bytecode stands in."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    definition = _find("".join(linecache.getlines(code.co_filename, function.__globals__)), code)
    if definition is None:
        parts = list(_nested(code))
        constants = [[c for c in part.co_consts if not isinstance(c, CodeType | frozenset)] for part in parts]
        names = [name for part in parts for name in part.co_names + part.co_freevars]
        return repr(([part.co_code for part in parts], constants, names)), [(name,) for name in names]
    body = definition.body if isinstance(definition.body, list) else [ast.Expr(definition.body)]
    statements = [statement for statement in body if isinstance(definition, ast.Lambda) or not _is_comment(statement)]
    text = [*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *map(ast.unparse, statements)]
    return "\n".join(text), _chains(ast.Module(deepcopy(statements), []))


def outside_variables(function: FunctionType) -> Mapping[str, Any]:
    """The globals that a function names, and its closure."""
    code = function.__code__
    named = {name for part in _nested(code) for name in part.co_names}
    variables = {name: function.__globals__[name] for name in named & function.__globals__.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    return variables


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(maxsize=16)
def _definitions(source: str) -> list[Definition]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, Definition)]
    except SyntaxError:  # the file has been edited since it was imported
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

"""Imports point one way, as docs/architecture.md draws them."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "xbench"


def layers():
    """Each top-level name's depth, from the line in the docs."""
    (line,) = re.findall(r"^cli > .*$", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE)
    return {name: depth for depth, layer in enumerate(line.split(">")) for name in re.findall(r"\w+", layer)}


def imports(path):
    """Also those inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources():
    return [(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path) for path in PACKAGE.rglob("*.py")]


def test_a_package_imports_only_from_those_below_it():
    depths = layers() | {"__init__": -1, "__main__": -1, "__version__": 99}
    assert {name for name, _ in sources()} | {"__version__"} == depths.keys()
    upward = [
        f"{path.relative_to(ROOT)} imports {imported}"
        for name, path in sources()
        for imported in imports(path)
        if imported.startswith("xbench.")
        and (other := imported.split(".")[1]) != name
        and depths[other] <= depths[name]
    ]
    assert upward == []


def test_only_the_device_package_imports_torch_xla():
    assert {name for name, path in sources() if any(i.startswith("torch_xla") for i in imports(path))} == {"device"}

"""Imports point one way, and each heavy dependency has one door."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import skyscat

ROOT = Path(skyscat.__file__).parent
LAYERS = [
    "arrays errors",
    "work",
    "sphere",
    "maps io",
    "pipeline",
    "results",
    "scattering",
    "baselines simulate",
    "learn significance synthesis",
    "report",
    "cli __main__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
MODULES = [path for path in sorted(ROOT.rglob("*.py")) if path != ROOT / "__init__.py"]


def imports(node, inside=None):
    """Yield each imported name, and the function that imports it, if any."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from ((alias.name, inside) for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            yield from ((f"{child.module}.{alias.name}", inside) for alias in child.names)
        yield from imports(child, child.name if isinstance(child, ast.FunctionDef) else inside)


def test_imports_point_down():
    """A `plot` method alone may reach up, to draw."""
    upward = []
    for path in MODULES:
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name, function in imports(ast.parse(path.read_text(encoding="utf-8"))):
            package, other, *_ = [*name.split("."), ""]
            if package == "skyscat" and other in LEVEL.keys() - {own} and function != "plot":
                upward += [(path.name, name)] * (LEVEL[other] > LEVEL[own])
    assert not upward


def test_imports_have_no_circles():
    """Within folders too, and counting imports inside functions and for type checking."""
    names = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in MODULES
    }
    graph = {}
    for module, path in names.items():
        imported = [name for name, _ in imports(ast.parse(path.read_text(encoding="utf-8")))]
        graph[module] = {
            name if name in names else name.rpartition(".")[0] for name in imported
        } & names.keys()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_library_spells_no_flags():
    library = [path for path in MODULES if "cli" not in path.relative_to(ROOT).parts]
    flag = re.compile(r"(?<![\w(-])--[a-z]{3,}")
    assert not [path.name for path in library if flag.search(path.read_text(encoding="utf-8"))]


@pytest.mark.parametrize(
    ("library", "doors"), [("foscat", {"foscat_engine.py"}), ("mpi4py", {"mpi.py", "ranks.py"})]
)
def test_one_module_imports(library, doors):
    """`ranks` only names mpi4py's types."""
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in MODULES}
    users = {
        path.name
        for path, tree in trees.items()
        for name, _ in imports(tree)
        if name.split(".")[0] == library
    }
    assert users == doors

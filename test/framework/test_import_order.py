"""Each package imports only those before it. Imports for types and imports inside functions count too."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = """entry_points targets layout framework mosaic compat executor gpu cost pallas frontend tuning report
profiles diffs testing"""
ORDER = [*(f"smalti.{name}" for name in PACKAGES.split()), "smalti", "smalti_passes", "smalti_tools"]
WITHOUT_JAX = ORDER[:5]
LARGEST_CYCLE = 3

FILES = {
    ".".join(file.relative_to(ROOT / top).with_suffix("").parts).removesuffix(".__init__"): file
    for top in ("python", "passes", "tools")
    for file in (ROOT / top).glob("smalti*/**/*.py")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {name: set(imports(ast.parse(file.read_text(encoding="utf-8")))) for name, file in FILES.items()}


def rank(module):
    return next(at for at, package in enumerate(ORDER) if f"{module}.".startswith(f"{package}."))


def package_of(module):
    """Returns the package or module directly under `smalti` or `smalti_passes` that holds this one."""
    return ".".join(module.split(".")[:2])


def test_every_package_has_its_place():
    assert {name for name in FILES if name.count(".") == 1 and name.startswith("smalti.")} == set(ORDER[:-3])


def test_a_package_imports_only_those_before_it():
    pairs = [(name, other) for name in FILES for other in IMPORTS[name] & set(FILES)]
    assert len(pairs) > len(FILES)
    assert [(name, other) for name, other in pairs if rank(other) > rank(name)] == []


def cycles(graph):
    """Returns each largest set of nodes that all lead to each other."""

    def reachable(start):
        found, pending = set(), [start]
        while pending:
            new = (graph[pending.pop()] & graph.keys()) - found
            found |= new
            pending += new
        return found

    reach = {name: reachable(name) for name in graph}
    groups = {frozenset(other for other in reach[name] if name in reach[other]) for name in graph}
    return sorted(sorted(group) for group in groups if len(group) > 1)


def test_cycles_are_found():
    assert cycles({"a": {"b"}, "b": {"c", "os"}, "c": {"a", "d"}, "d": {"d"}}) == [["a", "b", "c"]]


def test_there_is_no_cycle_between_packages():
    graph = {}
    for name, imported in IMPORTS.items():
        graph.setdefault(package_of(name), set()).update(map(package_of, imported))
    assert cycles(graph) == []


def test_a_cycle_of_files_is_small_and_in_one_folder():
    def is_allowed(cycle):
        return len(cycle) <= LARGEST_CYCLE and len({FILES[name].parent for name in cycle}) == 1

    assert [cycle for cycle in cycles(IMPORTS) if not is_allowed(cycle)] == []


@pytest.mark.parametrize("package", [*WITHOUT_JAX, "smalti_passes"])
def test_the_compiler_does_not_import_jax(package):
    own = [name for name in FILES if ORDER[rank(name)] == package]
    assert own and [name for name in own if any(other.split(".")[0] == "jax" for other in IMPORTS[name])] == []


def test_only_compat_reaches_into_jax():
    private = {name for name in FILES if any(other.startswith("jax._src") for other in IMPORTS[name])}
    assert {ORDER[rank(name)] for name in private} == {"smalti.compat"}

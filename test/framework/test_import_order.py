"""Each package imports only those before it, and no modules import each other."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = "entry_points targets layout framework mosaic compat executor gpu cost pallas frontend tuning report testing"
ORDER = [*(f"smalti.{name}" for name in PACKAGES.split()), "smalti", "smalti_passes", "smalti_tools"]
WITHOUT_JAX = ORDER[:5]
DISPLAY_METHODS = "__str__", "__rich__", "_repr_html_", "show", "to_html", "to_json", "to_trace"
"""A record may import what renders it, when it is asked to show itself."""

FILES = {
    ".".join(file.relative_to(ROOT / top).with_suffix("").parts).removesuffix(".__init__"): file
    for top in ("python", "passes", "tools")
    for file in (ROOT / top).glob("smalti*/**/*.py")
}


def imports(node):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from (name if name in FILES else node.module for name in names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    elif getattr(node, "name", None) not in DISPLAY_METHODS:
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


IMPORTS = {name: set(imports(ast.parse(file.read_text(encoding="utf-8")))) for name, file in FILES.items()}


def rank(module):
    return next(at for at, package in enumerate(ORDER) if f"{module}.".startswith(f"{package}."))


def test_every_package_has_its_place():
    assert {name for name in FILES if name.count(".") == 1 and name.startswith("smalti.")} == set(ORDER[:-3])


def test_a_package_imports_only_those_before_it():
    pairs = [(name, other) for name in FILES for other in IMPORTS[name] & set(FILES)]
    assert len(pairs) > len(FILES)
    assert [(name, other) for name, other in pairs if rank(other) > rank(name)] == []


def test_there_is_no_cycle():
    graphlib.TopologicalSorter({name: IMPORTS[name] - {name} for name in FILES}).prepare()


@pytest.mark.parametrize("package", [*WITHOUT_JAX, "smalti_passes"])
def test_the_compiler_does_not_import_jax(package):
    own = [name for name in FILES if ORDER[rank(name)] == package]
    assert own and [name for name in own if any(other.split(".")[0] == "jax" for other in IMPORTS[name])] == []


def test_only_compat_reaches_into_jax():
    private = {name for name in FILES if any(other.startswith("jax._src") for other in IMPORTS[name])}
    assert {ORDER[rank(name)] for name in private} == {"smalti.compat"}

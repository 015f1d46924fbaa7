"""Plugins from files and from installed packages, and the tables of rules that they extend."""

import importlib.metadata
import os
import subprocess
import sys

import pytest

from smalti.entry_points import entry_points
from smalti.framework import PassError, Pipeline, PluginError, Rules, load_plugin, parse_module

PLUGIN = """
from smalti.framework import Pass

class Mine(Pass):
    name = "{name}"
"""


def test_a_file_is_loaded_once(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(PLUGIN.format(name="test-from-file"))
    load_plugin(file)
    first = Pipeline.parse("test-from-file")
    load_plugin(file)
    assert Pipeline.parse("test-from-file") == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no such file"),
        ("def (", "SyntaxError"),
        ("\nimport not_installed_anywhere", r"ModuleNotFoundError.*mine\.py, line 2"),
        ("raise SystemExit(0)", "SystemExit"),
        (PLUGIN.format(name="cse"), "one of MLIR's own passes"),
        (PLUGIN.format(name="two words"), "cannot name a pass"),
        (PLUGIN.format(name="test-twin") + "class Twin(Pass):\n    name = 'test-twin'", "both .*Mine and .*Twin claim"),
    ],
)
def test_a_broken_file_is_rejected(tmp_path, text, message):
    if text is not None:
        (tmp_path / "mine.py").write_text(text)
    with pytest.raises(PluginError, match=message):
        load_plugin(tmp_path / "mine.py")


def opt_with_installed_plugin(folder, source, *flags):
    """Lays out a package as an installer would, and runs smalti-opt with it on the path."""
    (folder / "theirs.py").write_text(source)
    info = folder / "theirs-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[smalti.passes]\ntheirs = theirs\n")
    command = [sys.executable, "-c", "import sys, smalti_tools.opt as opt; sys.exit(opt.main())", *flags]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(command, input="module {}", env=environment, capture_output=True, text=True)


def test_an_installed_plugin_is_found(tmp_path):
    source = PLUGIN.format(name="theirs") + "    def run(self, op): print('ran on', op.name)"
    result = opt_with_installed_plugin(tmp_path, source, "--theirs")
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "ran on builtin.module")


@pytest.mark.parametrize("group", ["smalti.passes", "console_scripts", "pytest11", "absent"])
def test_entry_points_are_those_that_the_standard_library_finds(group):
    found = importlib.metadata.entry_points(group=group)
    assert sorted(entry_points(group)) == sorted((each.name, each.value.split()[0]) for each in found)


def test_a_clash_with_a_built_in_pass_that_is_not_loaded_yet_is_an_error(tmp_path):
    result = opt_with_installed_plugin(tmp_path, PLUGIN.format(name="cost-annotate"), "--cost-annotate")
    assert result.returncode == 1
    assert "claim the name 'cost-annotate'" in result.stderr


def test_an_installed_plugin_that_crashes_is_named(tmp_path):
    source = PLUGIN.format(name="theirs") + "    def run(self, op): __import__('ctypes').string_at(0)"
    result = opt_with_installed_plugin(tmp_path, source, "--theirs")
    assert result.returncode == 1 and "SIGSEGV in or after the pass theirs" in result.stderr


def test_a_broken_installed_plugin_stops_the_run(tmp_path):
    result = opt_with_installed_plugin(tmp_path, "1 / 0", "--cse")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("smalti-opt: error: cannot load the plugin theirs (theirs): ZeroDivisionError")


def test_rules_are_overridden_only_on_purpose():
    rules = Rules("cost")
    rules.register("arith.addf", "arith.subf")(min)
    with pytest.raises(PluginError, match="replace=True"):
        rules.register("arith.addf")(max)
    rules.register("arith.addf", replace=True)(max)
    assert dict(rules) == {"arith.addf": max, "arith.subf": min}
    with pytest.raises(PassError, match=r"'builtin\.module' is not supported: it has no cost rule"):
        rules.for_op(parse_module("module {}").operation)

"""Installs smalti as users do, in a new environment outside the checkout, and uses it there.

These need a package index and take minutes: `pytest -m slow test/install`. The git URL installs what is committed.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PLUGIN_PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "divide-once"
version = "1.0"

[project.entry-points."smalti.passes"]
divide-once = "divide_once"
"""


def wheel(folder):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    (built,) = folder.glob("smalti-*-py3-none-any.whl")
    return built


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_works(source, tmp_path):
    venv.create(tmp_path / "env", with_pip=True, symlinks=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *words):
        command = [tmp_path / "env/bin" / program, *words]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stderr
        return result.stdout

    run("pip", "install", "-q", "--no-compile", source(tmp_path))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    assert run("python", "-c", "import smalti; print(smalti.__file__)").startswith(str(tmp_path / "env"))
    assert re.search("ops on vregs.*8x128xf32.*Predicted time", run("python", "examples/softmax.py"), re.S)
    assert "vector<8x128xf32>" in run("smalti-opt", "examples/scale.mlir", "--mosaic-pipeline", "--verify-execution")
    report = run("smalti", "report", "examples/softmax.py:softmax", "f32[64,256]", "--html", "--json")
    assert json.loads(report)["targets"][0]["transcendentals"] >= 64 * 256
    assert "Roofline" in (tmp_path / "report.html").read_text(encoding="utf-8")

    assert "--divide-once" not in run("smalti-opt", "--list-passes")
    (tmp_path / "theirs/divide_once").mkdir(parents=True)
    (tmp_path / "theirs/pyproject.toml").write_text(PLUGIN_PROJECT)
    shutil.copy(ROOT / "examples/plugin.py", tmp_path / "theirs/divide_once/__init__.py")
    run("pip", "install", "-q", "./theirs")
    assert "arith.mulf" in run("smalti-opt", ROOT / "examples/test/divide-once.mlir", "--divide-once")
    shutil.rmtree(tmp_path / "env")

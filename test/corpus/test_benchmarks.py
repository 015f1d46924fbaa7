"""Checks that every benchmark imports, so that a rename in smalti cannot break one unnoticed."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = [ROOT / "benchmarks", ROOT / "benchmarks" / "suites"]


def test_every_benchmark_imports(tmp_path):
    """The imports run in a new process, since benchmarks change `sys.path` and the environment."""
    modules = [path.stem for folder in FOLDERS for path in sorted(folder.glob("*.py"))]
    assert {"verdicts", "collecting"} <= set(modules)
    search_path = [*FOLDERS, ROOT / "test", os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in search_path if folder),
        "OUTSIDE_SUITE": json.dumps({"checkout": str(tmp_path)}),  # The settings of the plugins in suites/.
    }
    command = [sys.executable, "-c", f"import {', '.join(modules)}"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

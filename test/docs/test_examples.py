"""The example plugins are short, and their own lit suite passes outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["plugin.py", "new_op.py", "new_chip.py"])
def test_a_plugin_fits_on_a_page(name):
    assert len((EXAMPLES / name).read_text(encoding="utf-8").splitlines()) < 60


def test_their_suite_passes_in_a_folder_of_its_own(tmp_path):
    suite = shutil.copytree(EXAMPLES, tmp_path / "plugins") / "test"
    command = [sys.executable, "-c", "from lit.main import main; main()", "--verbose", "--workers=1", suite]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("PASS: ") == 4

"""Makes each lit test a pytest test, so that one command runs everything."""

import subprocess
import sys
import tempfile

import pytest


def pytest_collect_file(parent, file_path):
    if file_path.suffix in (".mlir", ".test") and "Inputs" not in file_path.parts:
        return LitFile.from_parent(parent, path=file_path)
    return None


class LitFile(pytest.File):
    def collect(self):
        yield LitTest.from_parent(self, name="lit")


class LitTest(pytest.Item):
    def runtest(self):
        with tempfile.TemporaryDirectory() as output:
            lit = [sys.executable, "-c", "from lit.main import main; main()"]
            command = [*lit, "--verbose", "--workers=1", f"--param=output={output}", str(self.path)]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            pytest.fail(result.stdout + result.stderr, pytrace=False)

    def repr_failure(self, excinfo, style=None):
        return str(excinfo.value)

    def reportinfo(self):
        return self.path, 0, f"lit: {self.path.name}"

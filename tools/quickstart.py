#!/usr/bin/env python3
"""Makes a virtual environment with this checkout installed in it, and runs something there.

example      lower, run and cost the kernel in examples/softmax.py
test [...]   run the tests, pytest's and lit's; further arguments go to pytest
COMMAND ...  any other command of the environment, such as smalti-opt or lit
"""

import argparse
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHORTHANDS = {
    "example": ["python", str(ROOT / "examples" / "softmax.py")],
    "test": ["python", "-m", "pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"],
}
# Without these, an installed libtpu asks the cloud's metadata server which machine it is on.
NO_TPU = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}


def prepare(folder: Path, extras: str) -> Path:
    """Installs what is missing, and returns the folder of the environment's commands."""
    commands = folder / ("Scripts" if os.name == "nt" else "bin")
    stamp = folder / "smalti-installed.txt"
    wanted = f"{ROOT}[{extras}]\n" + (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    if not stamp.exists() or stamp.read_text(encoding="utf-8") != wanted:
        print(f"Installing smalti and JAX in {folder}. This happens once.", file=sys.stderr)
        if not shutil.which("pip", path=commands):
            venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        pip = [str(commands / "python"), "-m", "pip", "--disable-pip-version-check"]
        if subprocess.call([*pip, "install", "--quiet", "--editable", f".[{extras}]"], cwd=ROOT):
            sys.exit("quickstart: pip could not install smalti")
        stamp.write_text(wanted, encoding="utf-8")
    return commands


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"smalti needs Python 3.11 or later, and this is {sys.version.split()[0]}")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv", help="the environment (default: .venv)")
    parser.add_argument("--extras", default="test", help="pyproject.toml's extras to install (default: test)")
    parser.add_argument("command")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    path = f"{prepare(options.venv.resolve(), options.extras)}{os.pathsep}{os.environ.get('PATH', '')}"
    name, *arguments = SHORTHANDS.get(options.command, [options.command]) + options.arguments
    program = shutil.which(name, path=path) or sys.exit(f"quickstart: no command '{name}'; try 'example' or 'test'")
    folder = ROOT if options.command == "test" else None
    return subprocess.call([program, *arguments], cwd=folder, env=os.environ | NO_TPU | {"PATH": path})


if __name__ == "__main__":
    sys.exit(main())

"""Runs the examples of the README and of the pages in docs/, and checks or rewrites the output that they show.

    python test/docs/pages.py [PAGE.md ...]            # check, by default every page
    python test/docs/pages.py --update [PAGE.md ...]   # write what the examples print into the pages

A page's examples run in order, in a folder with a copy of examples/. A fenced block's language says what happens to it:

    python                  runs, in one namespace for the page
    text, after python      must be in what that block printed
    console                 each `$ ` line runs, and the lines under it must be in its output
    any, with title="name"  is written to that file; a diff there replaces each `-` line by the `+` line under it
    sh, py and all others   is only shown

A command must succeed unless its shown output has "error:" in it. shown.py says how lines are compared.
`--update` prints each line that it changes. Read those, and the text around them, which it does not touch.
"""

import argparse
import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r'^```(\w*)(?: +title="([^"]+)")?[^\n]*\n(.*?)^```$', re.M | re.S)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", re.M)


def run_command(command):
    """Returns a command's status and output. A plain call of `smalti` stays in this process, to import JAX once."""
    words = shlex.split(command, comments=True)
    if words[0] != "smalti" or {"|", ">", "<", "&&", "2>&1", "--load-pass-plugin"} & {w.split("=")[0] for w in words}:
        result = subprocess.run(command, shell=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return result.returncode, result.stdout
    from smalti_tools.cli import main

    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = main(words[1:])
    return status, output.buffer.getvalue().decode()


def patched(file, diff):
    """Returns the file's text, with each `-` line of `diff` replaced by the `+` line under it."""
    text = Path(file).read_text(encoding="utf-8")
    for old, new in re.findall(r"^-(.*\n)\+(.*\n)", diff, re.M):
        assert text.count(old) == 1, f"{file} has {text.count(old)} lines {old!r}"
        text = text.replace(old, new)
    return text


def write_file(name, text):
    """Writes a file that the page shows, and forgets any module that was imported from it."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    for key, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == os.path.abspath(name):
            del sys.modules[key]


def outputs(page, text):
    """Runs a page's examples, and yields each shown output: its first line's index, its lines, and the real output."""
    namespace = {"__name__": "__main__"}
    printed = None
    for block in FENCE.finditer(text):
        language, title, body = block.groups()
        start = text.count("\n", 0, block.start(3))
        previous, printed = printed, None
        if title:
            write_file(title, patched(title, body) if language == "diff" else body)
        elif language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile("\n" * start + body, str(page), "exec"), namespace)
            printed = output.getvalue()
        elif language == "text":
            assert previous is not None, f"{page.name}:{start}: no example prints this block"
            yield start, body.splitlines(), previous
        elif language == "console":
            for entry in COMMAND.finditer(body):
                command, shown = entry.groups()
                status, output = run_command(command.replace("\\\n", " "))
                assert bool(status) == ("error:" in shown), f"{page.name}:{start}: {command}{output}"
                yield start + body.count("\n", 0, entry.start(2)), shown.splitlines(), output


def run_here(page, update):
    """Checks or updates one page in this process and folder. Returns whether the page is now right."""
    from shown import corrections

    text = page.read_text(encoding="utf-8")
    lines = text.splitlines()
    is_right = True
    for start, shown, printed in outputs(page, text):
        printed = printed.replace(os.getcwd() + os.sep, "...").replace(str(ROOT) + os.sep, "...")
        for index, correction in corrections(shown, printed.splitlines()).items():
            print(f"{page.name}:{start + index + 1}:\n- {shown[index]}")
            if correction is None:
                print(f"No line is like it in:\n{printed}")
                is_right = False
            else:
                print(f"+ {correction}")
                lines[start + index] = correction
                is_right = is_right and update
    if update:
        page.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return is_right


def has_examples(page):
    return any(block[1] in ("python", "console") for block in FENCE.finditer(page.read_text(encoding="utf-8")))


def run_apart(page, update):
    """Runs one page in a process and a folder of its own, since examples register passes and configure JAX."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "examples", Path(folder, "examples"))
        environment = os.environ | {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")])),
            "COLUMNS": "160",
            "PYTHONUTF8": "1",
        }
        command = [sys.executable, Path(__file__).resolve(), "--here", page.resolve()]
        if update:
            command.append("--update")
        return subprocess.run(command, cwd=folder, env=environment).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    parser.add_argument("--update", action="store_true", help="rewrite the shown output")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    run = run_here if options.here else run_apart
    results = [run(page, options.update) for page in options.pages if has_examples(page)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs the examples of the README and of each page in docs/, in order, in a folder with a copy of examples/.

A fenced block's language says what happens to it:

    python                  runs, in one namespace for the page
    text, after python      must be in what that block printed
    console                 each `$ ` line runs, and the lines under it must be in its output
    any, with title="name"  is written to that file; a diff there replaces each `-` line by the `+` line under it
    sh, py and all others   is only shown

In shown output, `...` stands for anything, and a time or a percentage for any other. A command must succeed unless its
shown output has "error:" in it.
"""

import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r'^```(\w*)(?: +title="([^"]+)")?[^\n]*\n(.*?)^```$', re.M | re.S)
FIGURE = re.compile(r"<?\d[\d,.]*(?:e-?\d+)?(?: ?[nµum]?s\b|%)|━+")


def check_shown(shown, printed, where):
    def plain(text):
        return [" ".join(FIGURE.sub(lambda figure: "" if "━" in figure[0] else "#", line).split()) for line in text]

    lines = plain(printed.splitlines())
    for line in filter(None, plain(shown)):
        pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
        assert any(re.search(pattern, each) for each in lines), f"{where}: no line {line!r} in:\n{printed}"


def run_command(command):
    """The status and the output. A plain call of one of our commands stays in this process, to import JAX once."""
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
    text = Path(file).read_text(encoding="utf-8")
    for old, new in re.findall(r"^-(.*\n)\+(.*\n)", diff, re.M):
        assert text.count(old) == 1, f"{file} has {text.count(old)} lines {old!r}"
        text = text.replace(old, new)
    return text


def run_page(page):
    text, printed = page.read_text(encoding="utf-8"), None
    namespace = {"__name__": "__main__"}
    for block in FENCE.finditer(text):
        language, title, body = block.groups()
        start = text.count("\n", 0, block.start()) + 1
        where, previous, printed = f"{page.name}:{start}", printed, None
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(patched(title, body) if language == "diff" else body, encoding="utf-8")
            for name, module in list(sys.modules.items()):
                if getattr(module, "__dict__", {}).get("__file__") == os.path.abspath(title):
                    del sys.modules[name]
        elif language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile("\n" * start + body, str(page), "exec"), namespace)
            printed = output.getvalue()
        elif language == "text" and previous is not None:
            check_shown(body.splitlines(), previous, where)
        elif language == "console":
            for entry in re.split(r"^\$ ", body.replace("\\\n", " "), flags=re.M)[1:]:
                command, *shown = entry.splitlines()
                status, output = run_command(command)
                assert bool(status) == any("error:" in line for line in shown), f"{where}: {command}:\n{output}"
                check_shown(shown, output, where)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path):
    """Each page has a process of its own, since examples register passes and configure JAX."""
    if not any(block[1] in ("python", "console") for block in FENCE.finditer(page.read_text(encoding="utf-8"))):
        pytest.skip("the page has no examples")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "COLUMNS": "160", "PYTHONPATH": str(tmp_path), "PYTHONUTF8": "1"}
    command = [sys.executable, __file__, str(page)]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text(encoding="utf-8"))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_shown_output_must_have_been_printed():
    check_shown(["time  3 µs ━━ (5%) ... end"], "the time 12.5 ms ━━━━ (<0.1%) and the end", "here")
    with pytest.raises(AssertionError, match="no line '4 vregs'"):
        check_shown(["4 vregs"], "5 vregs", "here")


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))

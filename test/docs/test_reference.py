"""The manual leaves out no public name, pass or flag, and shows the parameters that the code has."""

import re
import runpy
from pathlib import Path

import pytest

import smalti
import smalti.framework
from smalti import mosaic
from smalti.mosaic import analysis
from smalti_tools import cli, opt

DOCS = Path(__file__).parents[2] / "docs"


def test_every_public_name_and_pass_is_listed():
    listed = set(re.findall(r"`([\w-]+)", (DOCS / "reference.md").read_text(encoding="utf-8")))
    entries = smalti.framework.registered().items()
    passes = [name for name, entry in entries if entry.factory.__module__.startswith("smalti_passes")]
    assert {*smalti.__all__, *smalti.framework.__all__, *mosaic.__all__, *analysis.__all__, *passes} - listed == set()


@pytest.mark.parametrize("command", ["smalti-opt", "report", "run", "tune", "targets", "explain-layout"])
def test_every_flag_is_listed(command, capsys):
    page = (DOCS / "commands.md").read_text(encoding="utf-8")
    page += re.sub(r"(--[\w-]*)\{(\w+),(\w+)\}([\w-]*)", r"\1\2\4 \1\3\4", page)
    with pytest.raises(SystemExit):
        opt.main(["--help"]) if command == "smalti-opt" else cli.main([command, "--help"])
    flags = set(re.findall(r"^  (?:-\w(?: \S+)?, )?(--[\w-]+)", capsys.readouterr().out, re.M))
    assert flags and flags - set(re.findall(r"--[\w-]+", page)) <= {"--version"}


def test_the_table_of_constants_is_that_of_the_code():
    page = runpy.run_path(DOCS / "constants_table.py")["page"]()
    assert (DOCS / "constants.md").read_text(encoding="utf-8") == page, "Run: python docs/constants_table.py"

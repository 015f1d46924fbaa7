"""The manual's examples print what it shows, its links work, and it is short. pages.py runs the examples."""

import re
import subprocess
import sys

import pytest

from docs.pages import FENCE, PAGES, ROOT, has_examples
from docs.shown import corrections


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.stem)
def test_the_examples_print_what_is_shown(page):
    result = subprocess.run([sys.executable, ROOT / "test/docs/pages.py", page], capture_output=True, encoding="utf-8")
    hint = "If the new output is right, run: python test/docs/pages.py --update"
    assert result.returncode == 0, f"{result.stdout}{result.stderr}{hint}"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text(encoding="utf-8"))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor


@pytest.mark.parametrize(
    ("shown", "printed"),
    [
        ("time  3.00 µs ━━ (5%) ... end", "the time 3.02 µs ━━━━ (6%) and the end"),
        ("999 µs", "1.00 ms"),
        ("... 2.0 ms", "1.0 ms and 2.0 ms"),
        ("e = 2.718...", "e = 2.71828"),
        ("f32[32,256] ...x.py:7: 4,096 steps", "f32[32,256] /tmp/x.py:7: 4,096 steps"),
    ],
)
def test_output_that_is_close_is_accepted(shown, printed):
    assert corrections([shown], [printed]) == {}


@pytest.mark.parametrize(
    ("shown", "printed", "correction"),
    [
        ("time 1.05 ms", "time  1.47 ms", "time  1.47 ms"),
        ("1.05 ms ... 61%", "1.05 µs, which is 70%", "1.05 µs ... 70%"),
        ("400 vregs", "401 vregs", "401 vregs"),
        ("5 vregs", "15 vregs", "15 vregs"),
        ("Longest lines", "Slowest lines", "Slowest lines"),
        ("9% model", "9% model/mlp", "9% model/mlp"),
        ("4 vregs", "nothing like it", None),
    ],
)
def test_other_output_is_corrected(shown, printed, correction):
    assert corrections([shown], [printed]) == {0: correction}


def test_corrected_rows_keep_their_order():
    assert corrections(["1 ms a", "2 ms a"], ["3 ms a", "4 ms a"]) == {0: "3 ms a", 1: "4 ms a"}


def test_the_manual_is_short():
    """Words are counted as by `wc -w`, with code and tables. The table of constants is generated, and left out."""
    words = {page.name: len(page.read_text(encoding="utf-8").split()) for page in PAGES if page.stem != "constants"}
    assert sum(words.values()) <= 27_000, words

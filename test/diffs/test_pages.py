"""A diff as Markdown, and as a page in Chromium."""

import pytest
from markdown_it import MarkdownIt

import smalti
from report.test_page import browser  # noqa: F401
from smalti.diffs import Budget
from workloads.edits import FASTER, X, load

HOSTILE = "<img src=x onerror=alert(1)> | `a`` **b** [c](d) @everyone #1"


@pytest.fixture(scope="module")
def diff(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    named = {'"softmax"': repr(HOSTILE), "x = x_ref[...]": f"x = x_ref[...]  # </code><script>{'long' * 60}"}
    old = load(folder / "<b>&old.py", named)
    new = load(folder / "new.py", named | FASTER | {"jnp.exp(x)": f"jnp.exp(x)  # {HOSTILE}"})
    return smalti.diff(old.model, new.model, X, budget=Budget(vmem=0), values=False)


def test_the_users_text_stays_text_in_markdown(diff):
    tokens = MarkdownIt("commonmark").enable("table").parse(diff.to_markdown())
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    assert [token.content.strip() for token in tokens if token.type == "html_block"] == [
        "<details><summary>What changed</summary>",
        "</details>",
    ]
    assert f"new.py:8 (was 7) weights = jnp.exp(x) # {HOSTILE}" in [token.content for token in inline]
    assert not any("@" in token.content for token in inline if token.type == "text")
    assert "Failed:" in [token.content for token in inline]


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_shows_both_versions_of_each_line(browser, diff, width, tmp_path):  # noqa: F811
    file = tmp_path / "diff.html"
    file.write_text(diff.to_html(), encoding="utf-8")
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    events = []
    for event in ("request", "console", "dialog", "pageerror"):
        page.on(event, lambda what: events.append(getattr(what, "url", what)))
    page.goto(file.as_uri())
    row = page.locator(".pair.edited", has_text="jnp.exp")
    old, new = (row.locator(side) for side in (".old", ".new"))
    assert [side.locator(".line").inner_text() for side in (old, new)] == ["7", "8"]
    assert new.locator("code").inner_text() == f"weights = jnp.exp(x)  # {HOSTILE}"
    left, right = old.bounding_box(), new.bounding_box()
    if width > 700:
        assert left["y"] == right["y"] and left["x"] + left["width"] == pytest.approx(right["x"], abs=1)
    else:
        assert left["x"] == right["x"] and left["y"] < right["y"]
    assert "jnp.max" in page.inner_text(".removed .old") and "1 / total" in page.inner_text(".added .new")
    assert f"{diff.speedup:.2f} times as fast" in page.inner_text(".outcome")
    assert "<b>&old.py" in page.inner_text("body") and "over the budget" in page.inner_text(".failures")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator("img, script").count() == 0 and events == [file.as_uri()]
    page.close()

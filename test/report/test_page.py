"""The HTML report, as text and in Chromium, wide and narrow."""

import importlib.util
import re
import shutil

import jax
import jax.numpy as jnp
import pytest

import smalti
from smalti.cost import LineCost
from smalti.report import report
from smalti.report.listing import listing
from smalti.report.lowering import LoweringTrace
from workloads.meshes import abstract, array, mapped

HOSTILE = "<img src=x onerror=alert(1)>"
SOURCE = f'''
import jax, jax.numpy as jnp
from jax.experimental import pallas as pl

def kernel(x_ref, out_ref):
    x = x_ref[...]  # </code></pre><script>alert(2)</script> {"unbroken" * 30}
    out_ref[...] = jnp.exp(x.sum(axis=1))

def program(x):
    out_shape = jax.ShapeDtypeStruct(x.shape[:1], x.dtype)
    return x.T @ pl.pallas_call(kernel, out_shape=out_shape, name="{HOSTILE}")(x)
'''
X = jax.ShapeDtypeStruct((67, 256), jnp.float32)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    file = tmp_path_factory.mktemp("page") / "<b>&größe.py"
    file.write_text(SOURCE, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("program", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.program.__name__ = HOSTILE
    return module.program


@pytest.fixture(scope="module")
def result(program):
    return report(program, X, target=["v5e", "v6e"])


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-background-networking"])


@pytest.fixture(params=[1280, 360], ids=["wide", "narrow"])
def page(request, browser, result, tmp_path):
    file = tmp_path / "report.html"
    file.write_text(result.to_html(), encoding="utf-8")
    page = browser.new_page(viewport={"width": request.param, "height": 800}, offline=True)
    events = []
    for event in ("request", "console", "dialog", "pageerror"):
        page.on(event, lambda what: events.append(getattr(what, "url", what)))
    page.goto(file.as_uri())
    yield page
    page.close()
    assert events == [file.as_uri()]


def test_the_page_is_whole_and_runs_nothing(result):
    html = result.to_html()
    assert not re.search(r"<script|<img|<b>&|url\(|@import|https?:", html)
    assert set(re.findall(r'href="#([^"]+)', html)) <= set(re.findall(r'id="([^"]+)', html))


def test_every_cost_has_a_row_even_without_a_line(result):
    (kernel,) = result.estimates[0].kernels
    lines = [*kernel.lines, LineCost(file="", line=0, ops=("arith.addi",), seconds=1e-9)]
    rows = [row for _, rows in listing(lines, (), LoweringTrace()) for row in rows]
    assert sorted(id(row.cost) for row in rows if row.cost) == sorted(map(id, lines))
    assert sum(not line.file for line in lines) >= 2


def test_a_notebook_shows_reports_estimates_and_rankings(result, program):
    estimate = smalti.estimate(program, X)
    ranking = smalti.tune(lambda label: program, {"label": [HOSTILE]}, X)
    for shown in (result, estimate, estimate.kernels[0], ranking):
        html = shown._repr_html_()
        assert html.startswith('<div class="smalti">') and "<img" not in html and re.search(r"\d [nµ]s", html)
        rules = re.findall(r"^\s*([^@\s}][^{\n]*)\{", re.search("<style>(.*)</style>", html, re.S)[1], re.M)
        assert rules and all(rule.startswith(".smalti") for rule in rules)


def test_the_verdict_is_on_the_first_screen_and_nothing_sticks_out(page):
    verdict = page.locator(".verdict").first
    assert "Predicted time" in verdict.inner_text() and "of 16 MiB" in verdict.inner_text()
    assert verdict.bounding_box()["y"] + verdict.bounding_box()["height"] < 800
    assert page.locator(".roofline polyline").count() == 2
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_a_line_leads_to_a_picture_of_its_values_and_the_ir(page):
    kernel = page.locator(".kernel").first
    line = kernel.locator(".source details", has_text="x.sum(axis=1)")
    assert "relayout" in line.locator("summary").inner_text()
    assert kernel.locator(".vreg:visible").count() == 0
    line.locator("summary").click()
    line.locator("a").first.click()
    assert re.search(r"sublanes down.*\[[\d*]", kernel.locator(".vreg:visible").first.inner_text(), re.S)
    stage = kernel.locator(".ir", has=page.locator("summary", has_text="apply-vector-layout"))
    stage.locator("summary").click()
    assert "vector<8x128xf32>" in stage.locator("pre").inner_text()


def test_names_and_source_stay_text(page):
    text = page.inner_text("body")
    assert "</code></pre><script>alert(2)</script>" in text and "<b>&größe.py" in text and "onerror" in text
    assert page.locator("img, script").count() == 0


def test_a_step_has_a_timeline_its_memory_and_its_scopes(browser):
    mesh = abstract(x=4)

    def layer(x, w):
        with jax.named_scope(HOSTILE), jax.named_scope("mlp"):
            x = jnp.tanh(x @ jax.lax.all_gather(w, "x", tiled=True))
            with jax.named_scope("gate"):
                return x @ x, None

    step = mapped(lambda x, w: jax.lax.scan(layer, x @ x, w)[0], mesh)
    result = report(step, array((4096, 4096), mesh), array((8, 1024, 4096), mesh))
    page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
    page.set_content(result.to_html())
    trip, (_, timeline) = page.locator(".timeline", has_text="An iteration of the loop"), result.estimates[0].timelines
    track, stall = trip.locator(".track").first.bounding_box(), trip.locator(".track .stall").bounding_box()
    wait = next(span for span in timeline.spans if span.bound == "stall")
    assert stall["width"] / track["width"] == pytest.approx(wait.seconds / timeline.seconds, abs=0.01)
    assert trip.locator(".track .link").first.bounding_box()["x"] == pytest.approx(stall["x"], abs=1)
    assert trip.locator(".memory path").first.bounding_box()["height"] > 40
    assert page.locator(".scopes td:first-child").all_inner_texts() == [f"{HOSTILE}/mlp", "gate"]
    assert "argument w" in page.locator(".live").inner_text() and "Predicted gain" in page.inner_text(".advice")
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 360 and page.locator("img, script").count() == 0
    page.close()


def test_a_kernel_has_a_timeline_whose_spans_name_their_lines(page):
    timeline = page.locator(".kernel .timeline").first
    tracks = timeline.locator(".tracks > span").all_inner_texts()
    assert {"cross-lane (XLU)", "transcendental (EUP)", "stalls"} <= set(tracks)
    assert any("copies" in track for track in tracks)
    reduction, exponential = (timeline.locator(f".track .{kind}").first for kind in ("lanes", "transcendental"))
    assert "größe.py:7" in exponential.get_attribute("title")
    assert reduction.bounding_box()["x"] < exponential.bounding_box()["x"] and reduction.bounding_box()["width"] > 0

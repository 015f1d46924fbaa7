"""What a reader sees in `print(estimate)`, the terminal report and the page."""

import html
import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from smalti.cost import Cost, Estimate, KernelCost, highlights, wording
from smalti.report import Report, report
from workloads.meshes import abstract, array, mapped

X = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)


def attend(x, rows=256):
    def kernel(x_ref, w_ref, out_ref):
        weights = jnp.exp(x_ref[...] @ w_ref[...])
        out_ref[...] = weights / weights.sum(1, keepdims=True)

    block, whole = pl.BlockSpec((rows, 1024), lambda i: (i, 0)), pl.BlockSpec(X.shape, lambda i: (0, 0))
    call = pl.pallas_call(kernel, X, grid=(1024 // rows,), in_specs=[block, whole], out_specs=block, name="attend")
    return call(x, x)


def model(x):
    with jax.named_scope("encoder"), jax.named_scope("encoder"), jax.named_scope("mlp"):
        x = jnp.tanh(x @ x)
    x = attend(attend(x))
    return attend(x, rows=64)


@pytest.fixture(scope="module")
def kernel():
    return report(attend, X)


@pytest.fixture(scope="module")
def program():
    return report(model, X)


@pytest.fixture
def views(capsys, monkeypatch):
    """Returns the text of each way to show a report. Of the page, that is without its source code, IR and tooltips."""
    monkeypatch.setenv("COLUMNS", "200")

    def texts(result):
        result.show()
        page = re.sub(r"<(style|pre|code|title)>.*?</\1>", "", result.to_html(), flags=re.S)
        page = " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())
        terminal = " ".join(capsys.readouterr().out.split())
        return {"print": str(result.estimates[0]), "terminal": terminal, "page": page}

    return texts


def test_the_time_and_the_vmem_of_a_kernel_appear_once(kernel, views):
    (estimate,) = kernel.estimates
    for text in views(kernel).values():
        assert text.count(f" {wording.duration(estimate.seconds)}") == 1
        assert text.count(highlights.vmem(estimate.kernels[0])) == 1


def test_the_figures_of_a_program_appear_once(program, views):
    (estimate,) = program.estimates
    assert len(estimate.kernels) == 3
    for text in views(program).values():
        assert text.count(f" {wording.duration(estimate.seconds)}") == 1
        assert [text.count(highlights.vmem(kernel)) for kernel in estimate.kernels] == [1, 1, 1]
        assert "MFU" in text and "Share of peak FLOP/s" not in text


def test_identical_calls_of_a_kernel_are_one_row(program):
    assert sorted(kernel.calls for kernel, _ in program.kernels(program.estimates[0])) == [1, 2]
    assert len(program.to_json()["targets"][0]["kernels"]) == 3


def test_the_number_of_devices_appears_once(views):
    mesh = abstract(x=4)
    result = report(mapped(lambda x: jax.lax.psum(x, "x"), mesh), array((1024, 1024), mesh))
    assert [text.count(f"one of {mesh.size} devices") for text in views(result).values()] == [1, 1, 1]


def test_a_repeated_scope_appears_once(program, views):
    for text in views(program).values():
        assert "encoder/mlp" in text and "encoder/encoder" not in text


@pytest.mark.parametrize(
    ("scopes", "rows"),
    [
        ({"a": 5, "a/b": 3}, [("a", 0, 5), ("b", 1, 3)]),
        ({"a": 5, "a/b": 5, "a/b/c": 1, "a/b/d": 4}, [("a/b", 0, 5), ("d", 1, 4), ("c", 1, 1)]),
        ({"all": 10, "all/a": 6, "all/b": 4}, [("all/a", 0, 6), ("all/b", 0, 4)]),
        ({"a": 2, "a/kernel": 2}, [("a", 0, 2)]),
    ],
    ids=["a part", "an only child", "the whole program", "only a kernel"],
)
def test_no_scope_row_repeats_another_cost(scopes, rows):
    costs = {name: Cost(seconds=seconds) for name, seconds in scopes.items()}
    estimate = Estimate(seconds=10, scopes=costs, kernels=(KernelCost(name="kernel", seconds=1, calls=2),))
    assert [(row.label, row.depth, row.cost.seconds) for row in highlights.scope_tree(estimate)] == rows


def test_units_have_their_usual_names_where_they_first_appear(kernel, views):
    page = views(kernel)["page"].partition("Busy time by hardware unit")[2]
    for unit, name in ("matrix", "MXU"), ("vector", "VPU"), ("cross-lane", "XLU"), ("transcendental", "EUP"):
        assert page.index(unit) == page.index(f"{unit} ({name})")
        busy = Estimate(name="f", target="v5e", seconds=1.0, unit_seconds={unit: 1.0})
        for text in views(Report("f", (busy,))).values():
            assert text.index(unit) == text.index(f"{unit} ({name})")


def test_the_remedy_for_too_much_vmem_appears_once(views):
    def copy(x):
        return pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...]), jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    texts = views(report(copy, jax.ShapeDtypeStruct((4096, 1024), jnp.float32)))
    assert [texts[view].count("set vmem_limit_bytes=") for view in ("terminal", "page")] == [1, 1]


@pytest.mark.parametrize("target", ["v5e", "h100"])
def test_a_program_without_kernels_has_launch_time_and_no_grid_overhead(views, target):
    result = report(jnp.tanh, jax.ShapeDtypeStruct((8, 128), jnp.float32), target=target)
    assert result.to_json()["targets"][0]["bound"] == "launch"
    for text in views(result).values():
        assert "XLA launch" in text and "grid overhead" not in text


def test_a_gpu_has_no_mxu(views):
    for text in views(report(lambda x: x @ x, jax.ShapeDtypeStruct((4096, 4096), "bfloat16"), target="h100")).values():
        assert "matrix" in text and "MXU" not in text

"""The pytest fixture `smalti_baseline`."""

import json

import jax
import jax.numpy as jnp
import pytest

from smalti.testing.baselines import BaselineCheck
from workloads.edits import FASTER, REJECTED, X, load


@pytest.fixture
def updating(request, monkeypatch, tmp_path):
    """The fixture as it is under --smalti-update-baselines, which the kernel tutorial passes to pytest itself."""
    monkeypatch.setattr(request.node, "path", tmp_path / "test_it.py")
    return BaselineCheck(request.node, updates=True)


@pytest.mark.parametrize("target", ["2xv5e:2x2"])
def test_a_regression_fails_with_its_lines_and_keeps_the_baseline(smalti_baseline, updating, tmp_path, target):
    updating(load(tmp_path / "kernel.py", FASTER).softmax, X, target=target)
    (file,) = (tmp_path / "baselines/test_it").iterdir()
    stored = file.read_text()
    with pytest.raises(
        pytest.fail.Exception, match=r"(?s)budget of \+2%.*softmax  grid \(2,\) → grid \(8,\).*intended"
    ):
        smalti_baseline(load(tmp_path / "kernel.py").softmax, X, target=target)
    assert file.read_text() == stored and ":" not in file.name


def test_a_missing_baseline_fails_and_an_equal_one_passes(smalti_baseline, updating):
    updating(jnp.exp, X)
    assert smalti_baseline(jnp.exp, X, max_regression=0).speedup == 1
    with pytest.raises(pytest.fail.Exception, match=r"(?s)No such file.*--smalti-update-baselines"):
        smalti_baseline(jnp.exp, X)


def test_each_call_has_a_baseline_of_its_own(updating, tmp_path):
    for rows in 8, 16:
        updating(jnp.exp, jax.ShapeDtypeStruct((rows, 128), jnp.float32))
    files = (tmp_path / "baselines/test_it").iterdir()
    assert sorted(json.loads(file.read_text())["targets"][0]["transcendentals"] for file in files) == [1024, 2048]


def test_an_update_stores_nothing_that_is_rejected_or_over_its_budget(updating, tmp_path):
    with pytest.raises(pytest.fail.Exception, match="over the budget of 1 ns"):
        updating(jnp.exp, X, max_time="1ns")
    with pytest.raises(pytest.fail.Exception, match="rejects the new version"):
        updating(load(tmp_path / "kernel.py", REJECTED).softmax, X)
    assert not (tmp_path / "baselines").exists()

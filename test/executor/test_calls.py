"""Random whole calls against their NumPy reference. A sample runs by default, and 5,000 with `-m slow`."""

import subprocess
import sys

import pytest

from workloads.calls import COMPILED, MODES, check, generate


@pytest.mark.parametrize("seed", range(12))
def test_a_call_is_right_in_every_mode(seed):
    plan, expected = generate(seed)
    for options in (*MODES.values(), *([COMPILED["compiled"]] if seed % 2 else [])):
        check(plan, expected, **options)


@pytest.mark.slow
def test_sweep(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.path.parents[1]))
    subprocess.run([sys.executable, "-m", "workloads.calls", "0:5000"], check=True)


def test_seeds_reach_every_feature():
    plans = [generate(seed)[0] for seed in range(200)]
    features = {
        "an empty grid": lambda plan: 0 in plan.grid,
        "a dynamic grid": lambda plan: any(plan.dynamic) and len(plan.points) > 1,
        "two cores": lambda plan: plan.parallel and plan.chip == "v4" and plan.grid[0] > 1,
        "several outputs": lambda plan: len(plan.outputs) > 1,
        "an alias with its own index map": lambda plan: any(
            out.alias is not None and plan.indices(out) != plan.indices(plan.inputs[out.alias]) for out in plan.outputs
        ),
        "a block that stays": lambda plan: 1 < len(set(plan.indices(plan.outputs[0]))) < len(plan.points),
        "an edge block": lambda plan: plan.outputs[0].data.shape[1] % plan.block[0],
        "a DMA a step ahead": lambda plan: plan.gather and plan.gather.early and plan.gather.rows,
        "a DMA out": lambda plan: plan.scatter,
    }
    assert [name for name, has in features.items() if not any(map(has, plans))] == []


def test_one_wrong_element_is_caught():
    plan, expected = generate(5)
    expected[-1].flat[-1] += 1
    with pytest.raises(AssertionError):
        check(plan, expected, compiled=False)

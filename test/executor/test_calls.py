"""Random whole calls against their NumPy reference. A sample runs by default, and thousands with `-m slow`."""

import subprocess
import sys

import pytest

from workloads.calls import COMPILED, MODES, check, generate, stores, traced_once
from workloads.mosaic_081 import Mosaic081


@pytest.mark.parametrize("seed", range(12))
def test_a_call_is_right_in_every_mode(seed):
    plan, expected = generate(seed)
    for options in (*MODES.values(), *([COMPILED["compiled"]] if seed % 2 else [])):
        check(plan, expected, **options)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["0:5000"], ["--stores", "0:3000"]], ids=" ".join)
def test_sweep(arguments, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.path.parents[1]))
    subprocess.run([sys.executable, "-m", "workloads.calls", *arguments], check=True)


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


@pytest.fixture(scope="module")
def mosaic():
    with Mosaic081() as opened:
        yield opened


@pytest.mark.filterwarnings("ignore::smalti.mosaic.verdicts.PortabilityWarning")
@pytest.mark.parametrize("seed", range(12))
def test_a_store_beside_dmas_is_right(seed, mosaic):
    """Compiling takes most of the time, so only one seed does."""
    plan, expected = stores.generate(seed)
    call = traced_once(plan, stores.function_of)
    for options in stores.MODES.values():
        if not options.get("compiled") or seed == 6:
            check(plan, expected, call, **options)
    stores.check_accepted(mosaic, plan)


def test_seeds_reach_every_kind_of_store():
    plans = [plan for seed in range(200) if (plan := stores.generate(seed)[0]).copies]
    features = {
        "a mask": lambda plan: plan.mask is not None and plan.mask.any(),
        "a stride": lambda plan: any(index.stride > 1 for index in plan.indices),
        "a run-time offset": lambda plan: any(index.multiple == 1 for index in plan.indices),
        "a store that sticks out": lambda plan: (plan.addresses() < 0).any(),
        "rank 1": lambda plan: len(plan.shape) == 1,
        "a DMA out": lambda plan: any(copy.data is None for copy in plan.copies),
        "a DMA of some columns": lambda plan: len(plan.shape) > 1 and plan.copies[0].indices[-1].size < plan.shape[-1],
    }
    assert [name for name, has in features.items() if not any(map(has, plans))] == []
    assert len({(plan.chip, plan.dtype) for plan in plans}) == 5 * 4
    assert {plan.timing for plan in plans} == {"block", "loop", "grid", "ended"}
    assert {view.kind for plan in plans for view in plan.views} == {"slice", "reshape", "bitcast"}

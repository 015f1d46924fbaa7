"""Kernels at the edges of the rewrites' proofs keep their bits, even those that race or read undefined memory."""

import pytest

import smalti
from smalti.executor import KernelError
from smalti.framework import Pipeline
from workloads import calls
from workloads.grids import check_interpreted
from workloads.grids.traps import TRAPS

OPTIMIZE, INTERLEAVE = "optimize-mosaic", "coarsen-grid{factors=2,1 widen=false interleave=2}"


def remarks(fn, args, chip="v6e", pipeline=OPTIMIZE):
    module = smalti.lower(fn, *args, target=chip).module
    return " ".join(remark.message for remark in Pipeline.parse(pipeline).for_target(chip).run(module))


@pytest.mark.parametrize(
    "name, change",
    [
        ("a_scatter_on_two_cores", "kept output 0 resident"),
        ("a_permutation_in_place", "kept input 1 and output 0 resident"),
        ("an_alias_with_one_buffer", "kept input 0 and output 0 resident"),
        ("overlapping_elements", "kept input 0 resident"),
        ("a_flat_index", "from (6, 1) to (1, 1)"),
        ("a_dma_into_the_output_block", "coarsened the grid"),
        ("causal_heads", "in a loop, 4 at a time"),
    ],
)
def test_the_kernel_is_changed_and_keeps_its_bits(name, change):
    fn, args = TRAPS[name]()
    assert change in remarks(fn, args)
    check_interpreted(fn, args, "v6e", lowered=False, compiled=False)


@pytest.mark.parametrize(
    "name, pipeline, reason",
    [
        ("an_output_that_is_added_to_on_a_second_visit", "coarsen-grid", "comes back to a block of output 0"),
        ("an_output_that_is_half_written", "coarsen-grid", "leaves a block of output 0 unwritten"),
        ("summed_on_two_cores", "coarsen-grid", "would move steps of axis 0 to another core"),
        ("a_scatter_on_two_cores", "keep-resident", "each core would write all of output 0"),
    ],
)
def test_the_kernel_is_left_alone(name, pipeline, reason):
    assert reason in remarks(*TRAPS[name](), "v5p", pipeline)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["v5p", "v6e"])
@pytest.mark.parametrize("name", TRAPS)
def test_every_trap_under_every_pass(name, chip):
    fn, args = TRAPS[name]()
    forced = "keep-resident", "coarsen-grid", INTERLEAVE, "reorder-grid"
    for pipeline in OPTIMIZE, *forced, "prefetch-dmas,unroll-loops":
        check_interpreted(fn, args, chip, pipeline)
    check_interpreted(fn, args, chip, lowered=False, compiled=True)
    try:
        smalti.interpret(fn, chip, checks=True)(*args)
    except KernelError:
        return
    check_interpreted(fn, args, chip, checks=True)


@pytest.mark.slow
def test_most_of_the_executors_random_calls_are_changed_and_stay_right():
    changed = []
    for plan, expected in map(calls.generate, range(400)):
        if plan.grid and 0 not in plan.grid:
            call = calls.traced_once(plan)
            changed.append(" before, " in remarks(*call, plan.chip))
            calls.check(plan, expected, call, pipeline=OPTIMIZE, checks=True)
    assert sum(changed) >= len(changed) / 2


def test_interleaved_steps_share_a_loop_and_not_their_scoped_memory():
    check_interpreted(*TRAPS["scoped_memory_in_a_shared_loop"](), "v6e", INTERLEAVE, lowered=False, compiled=False)

import dataclasses

import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.framework import Pipeline
from smalti.targets import BUILT_IN, Constants, get_system, get_target

IN_JAX = [str(version) for version in pltpu.ChipVersion if str(version) not in ("v2", "v3")]
NEW = {"7": "7x", "8i": "7x", "8t": "7x", "v4i": "v4"}
"""The chips with no timings or verdicts behind them, each with the one that it takes its other figures from."""


def seen_by_kernels(chip, query=pltpu.get_tpu_info):
    seen = []
    smalti.interpret(lambda: seen.append(query()), chip)()
    return seen[0]


def test_every_chip_of_jax_from_the_v4_on_is_a_target():
    assert set(IN_JAX) <= set(BUILT_IN)
    assert set(BUILT_IN) - set(IN_JAX) <= {"8t"}  # JAX has it since 0.12.


@pytest.mark.parametrize("name", IN_JAX)
def test_kernels_see_the_entry_of_jax(name):
    info = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(name), get_target(name).cores)
    assert seen_by_kernels(name) == info
    assert get_target(name).cores == (2 if info.chip_version.supports_megacore else 1)
    assert get_target(name).cores * get_target(name).devices_per_chip == (
        info.chip_version.num_physical_tensor_cores_per_chip
    )
    types = {"i8": jnp.int8, "i4": jnp.int4}
    multiplied = {kind for kind, dtype in types.items() if info.is_matmul_supported(dtype, dtype)}
    assert multiplied == set(get_target(name).matmul_types) & set(types)


@pytest.mark.parametrize("chip", BUILT_IN.values(), ids=BUILT_IN)
def test_figures_are_those_of_jax(chip):
    """For a chip that this JAX lacks, it shows that kernels are given smalti's figures."""
    info = seen_by_kernels(chip)
    assert (chip.generation, chip.sublanes, chip.lanes) == (info.generation, info.num_sublanes, info.num_lanes)
    assert (chip.mxu_size, chip.vmem_bytes) == (info.mxu_column_size, info.vmem_capacity_bytes)
    assert chip.mxu_count == info.num_mxus
    rows = seen_by_kernels(chip, lambda: info.get_sublane_tiling(jnp.bfloat16))
    assert rows == chip.sublanes * (2 if chip.tall_operands else 1)
    if sparse := info.sparse_core:
        sizes = sparse.num_cores, sparse.num_subcores, sparse.num_lanes, sparse.vmem_capacity_bytes
        assert dataclasses.astuple(chip.sparse_core)[:5] == (*sizes, sparse.dma_granule_size_bytes)
    else:
        assert chip.sparse_core is None
    per_core = {
        "hbm_bytes": info.hbm_capacity_bytes,
        "hbm_bytes_per_second": info.mem_bw_bytes_per_second,
        **{
            f"{kind}_flops_per_second": getattr(info, f"{kind}_ops_per_second")
            for kind in ("bf16", "int8", "fp8", "int4")
        },
    }
    for field, figure in per_core.items():
        assert getattr(chip, field) == pytest.approx(figure * chip.cores), field


@pytest.mark.parametrize("chip", BUILT_IN.values(), ids=BUILT_IN)
def test_the_clock_gives_the_matrix_units_their_peak(chip):
    rows_per_cycle = 2 if chip.name in ("v6e", "7", "7x", "8t") else 1
    per_cycle = 2 * chip.cores * chip.mxu_count * chip.mxu_size**2 * rows_per_cycle
    assert per_cycle * chip.clock_hz == pytest.approx(chip.bf16_flops_per_second, rel=0.005)


@pytest.mark.parametrize(("name", "nearest"), NEW.items())
def test_a_new_chip_has_no_evidence_and_the_constants_of_the_nearest(name, nearest):
    chip = get_target(name)
    assert not chip.is_timed and not chip.is_checked
    assert chip.constants == Constants.of_chip(nearest)


def test_the_7_has_the_figures_of_the_7x():
    assert dataclasses.replace(get_target("7"), name="7x", device_kind="TPU7x") == get_target("7x")


@pytest.mark.parametrize(
    ("text", "name", "slices", "topology"),
    [
        ("7", "7", 1, None),
        ("7x", "7x", 1, None),
        ("4x7", "7", 4, None),
        ("7x7", "7", 7, None),
        ("2x7x", "7x", 2, None),
        ("7x7x", "7x", 7, None),
        ("7:2x2x1", "7", 1, (2, 2, 1)),
        ("7x:2x2x1", "7x", 1, (2, 2, 1)),
        ("8t:4x4x4", "8t", 1, (4, 4, 4)),
        ("2x8i:4x4x4", "8i", 2, (4, 4, 4)),
    ],
)
def test_names_that_start_with_a_digit_are_not_taken_for_counts(text, name, slices, topology):
    system = get_system(text)
    assert (system.chip.name, system.slices, system.topology, str(system)) == (name, slices, topology, text)


@pytest.mark.parametrize(
    ("option", "name"),
    [
        ("target=7", "7"),
        ("hardware-generation=4", "v4"),
        ("hardware-generation=7", "7x"),
        ("hardware-generation=8", "8i"),
    ],
)
def test_the_options_of_a_pass_choose_the_chip(option, name):
    (step,) = Pipeline.parse(f"infer-memref-layout{{{option}}}").steps
    assert step.action.chip.name == name


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(ValueError, match="unknown target 'v9'; the targets are v4, v5e"):
        get_target("v9")


def test_a_chip_has_the_subset_of_its_generation_unless_it_sets_one():
    v5e, v6e = get_target("v5e"), get_target("v6e")
    assert dataclasses.replace(v5e, generation=6).portable_subset == v6e.portable_subset != v5e.portable_subset
    assert dataclasses.replace(v5e, generation=9).portable_subset == get_target("7x").portable_subset
    assert dataclasses.replace(v5e, subset=v6e.portable_subset).portable_subset == v6e.portable_subset

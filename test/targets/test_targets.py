import dataclasses

import pytest
from jax.experimental.pallas import tpu as pltpu

from smalti.targets import TARGETS, get_target


@pytest.mark.parametrize("chip", TARGETS.values(), ids=TARGETS)
def test_figures_are_those_of_jax(chip):
    info = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip.name), chip.cores)
    assert (chip.generation, chip.sublanes, chip.lanes) == (info.generation, info.num_sublanes, info.num_lanes)
    assert (chip.mxu_size, chip.vmem_bytes) == (info.mxu_column_size, info.vmem_capacity_bytes)
    assert chip.cores == (2 if info.chip_version.supports_megacore else 1)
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


@pytest.mark.parametrize("chip", TARGETS.values(), ids=TARGETS)
def test_the_clock_gives_the_matrix_units_their_peak(chip):
    rows_per_cycle = 2 if chip.generation >= 6 else 1
    per_cycle = 2 * chip.cores * chip.mxu_count * chip.mxu_size**2 * rows_per_cycle
    assert per_cycle * chip.clock_hz == pytest.approx(chip.bf16_flops_per_second, rel=0.005)


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(ValueError, match="unknown target 'v9'; the targets are v4, v5e"):
        get_target("v9")


def test_a_chip_has_the_subset_of_its_generation_unless_it_sets_one():
    v5e, v6e = get_target("v5e"), get_target("v6e")
    assert dataclasses.replace(v5e, generation=6).portable_subset == v6e.portable_subset != v5e.portable_subset
    assert dataclasses.replace(v5e, generation=9).portable_subset == get_target("7x").portable_subset
    assert dataclasses.replace(v5e, subset=v6e.portable_subset).portable_subset == v6e.portable_subset

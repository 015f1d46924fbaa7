"""Against Mosaic's last open passes. benchmarks/portability.py does the same on thousands of kernels."""

import numpy as np
import pytest

import smalti
from smalti.framework import CompileError, Pipeline
from smalti.targets import get_target
from workloads import features, gaps, kernels, probes, reports
from workloads.case import Case
from workloads.generator import case_of, generate
from workloads.judge import Judge
from workloads.portability import kernels_for_xla, outcome_of
from workloads.refused import ERRORS, regrouping

CHIPS = "v5e", "v6e", "v4", "7x", "v5p"
CASES = {
    **dict(list(probes.CASES.items())[::11]),
    **dict(list(gaps.CASES.items())[::23]),
    **reports.CASES,
    **{name: features.CASES[name] for name in ("while_with_vector_and_mask_carries", "bitcast_of_a_squeezed_block")},
    **{f"random-{seed}": lambda seed=seed: case_of(generate(seed).source) for seed in (18, 139, 189, 352, 435, 555)},
}


@pytest.fixture(scope="module")
def judge():
    with Judge() as opened:
        yield opened


@pytest.mark.parametrize(("name", "chip"), [(name, CHIPS[at % len(CHIPS)]) for at, name in enumerate(CASES)])
def test_check_agrees_with_the_judge_who_takes_the_rewrite(name, chip, judge):
    outcome = outcome_of(judge, CASES[name](), chip)
    assert bool(outcome.kinds) == (outcome.stock.status != "taken"), outcome.stock.reason
    assert outcome.legalized.status == "taken", outcome.legalized.reason
    assert not outcome.wrong


@pytest.mark.parametrize("name", [name for name, (_, is_mended, _) in ERRORS.items() if is_mended])
def test_what_is_said_to_be_mended_is(name, judge):
    fn, x = ERRORS[name][2]()
    x = (np.arange(x.size).reshape(x.shape) % 7).astype(x.dtype)
    outcome = outcome_of(judge, Case(fn, (x,), smalti.interpret(fn, lowered=False, compiled=False)), "v6e")
    assert (outcome.stock.status, outcome.legalized.status, outcome.wrong) == ("refused", "taken", "")


@pytest.mark.parametrize("name", ["softmax", "flash_fwd", "rope"])
def test_a_kernel_inside_the_subset_is_untouched(name):
    case, chip = kernels.CASES[name](), get_target("v5e")
    plain, hooked = (list(map(str, kernels_for_xla(case, chip, hook))) for hook in (None, smalti.hook(chip)))
    assert plain == hooked


def test_a_second_run_changes_nothing():
    module, legalize = smalti.lower(*regrouping()).kernels[0].module, Pipeline.parse("legalize-mosaic")
    texts = [str(module), *(legalize.run(module) or str(module) for _ in range(2))]
    assert texts[0] != texts[1] == texts[2]
    assert smalti.check(module).ok


def test_what_cannot_be_rewritten_has_its_line():
    fn, x = ERRORS["a DMA of lanes 3 to 53"][2]()
    with pytest.raises(CompileError, match=r"refused\.py:\d+.*whole tiles.*cannot be rewritten"):
        kernels_for_xla(Case(fn, (x,), None), get_target("v5e"), smalti.hook("v5e"))

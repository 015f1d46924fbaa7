"""Tests the lowering on random kernels, and the generator that makes them."""

import subprocess
import sys

import numpy as np
import pytest

from smalti.targets import TARGETS
from workloads import executor
from workloads.generator import KINDS, case_of, generate, shrink

CHIPS = list(TARGETS)


@pytest.mark.parametrize("seed", range(25))
def test_values(seed):
    source = generate(seed).source
    print(source)
    executor.check(case_of(source), CHIPS[seed % len(CHIPS)])


@pytest.mark.slow
def test_sweep(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.path.parents[1]))
    subprocess.run([sys.executable, "-m", "workloads.generator", "0:5000", "--chip", *CHIPS], check=True)


def test_seeds_repeat_and_reach_every_kind_of_step():
    programs = [generate(seed) for seed in range(300)]
    assert generate(7).source == programs[7].source
    assert {step.kind for program in programs for step in program.all_steps()} >= set(KINDS)


def test_one_wrong_element_is_caught():
    case = case_of(generate(0, dtypes=["i32"]).source)
    results = [np.array(result) for result in case.reference()]
    case.check(results)
    results[-1].flat[-1] ^= 1
    with pytest.raises(AssertionError):
        case.check(results)


def test_shrinking_keeps_only_the_step_at_fault():
    program = next(p for p in map(generate, range(100)) if len(p.steps) > 5 and p.source.count("concatenate") == 1)
    small = shrink(program, lambda source: "concatenate" in source)
    assert len([step for step in small.all_steps() if step.kind != "input"]) == 1
    assert "concatenate" in small.source

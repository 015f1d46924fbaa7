"""Whole programs that know nothing of smalti, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import jax, jax.numpy as jnp
from jax.experimental import pallas as pl

def kernel(x, o):
    o[...] = x[...] / x[:, :1]

x = jnp.full((10, 36), 4.0)
normalize = jax.jit(pl.pallas_call(kernel, x, name="normalize"))
"""

IN_A_THREAD = """
import concurrent.futures
lower = lambda: normalize.trace(x).lower(lowering_platforms=("tpu",)).as_text()
print("needs_layout_passes" in concurrent.futures.ThreadPoolExecutor().submit(lower).result())
"""

REJECTED = """
import pytest
y = jnp.ones((32, 128), "int8")
add = pl.pallas_call(lambda x, o: o.set(x[...] + x[...]), y)

def test_strict():
    with pytest.raises(Exception, match="Only vector<i16> and vector<i32>"):
        add(y)

@pytest.mark.smalti(strict=False)
def test_lenient():
    assert (add(y) == 2).all()
"""

SKIP_DIVISION = """
from smalti.framework import Pass, walk

class SkipDivision(Pass):
    name = "skip-division"

    def run(self, module):
        for op in walk(module):
            if op.name == "arith.divf":
                op.result.replace_all_uses_with(op.operands[0])
"""


def run(folder, program, *command, **variables):
    (folder / "test_program.py").write_text(PRELUDE + program)
    command = [sys.executable, *command, "test_program.py"]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


def test_the_hook_reaches_every_thread_with_a_plugin_and_dumps(tmp_path):
    done = run(
        tmp_path,
        IN_A_THREAD,
        SMALTI_HOOK="v6e",
        SMALTI_PLUGINS=str(Path(__file__).parents[2] / "examples" / "plugin.py"),
        SMALTI_PIPELINE="divide-once,mosaic-pipeline{target=v6e}",
        SMALTI_DUMP_TO="dumps",
    )
    assert done.stdout == "False\n", done.stderr
    (dump,) = tmp_path.glob("dumps/normalize.0/*/0_divide-once.mlir")
    assert "arith.mulf" in dump.read_text()


def test_the_hook_leaves_googles_layout_passes_on(tmp_path):
    done = run(tmp_path, IN_A_THREAD, SMALTI_HOOK="v6e", SMALTI_DUMP_TO="dumps")
    assert done.stdout == "True\n", done.stderr
    assert list(tmp_path.glob("dumps/normalize.0/**/*legalize-mosaic.mlir"))


def test_a_strict_suite_sees_what_a_chip_rejects(tmp_path):
    done = run(tmp_path, REJECTED, "-m", "pytest", "--smalti-interpret=v5e", "--smalti-strict")
    assert "2 passed, 1 warning" in done.stdout, done.stdout + done.stderr
    assert "PortabilityWarning: a v5e's compiler would re" in done.stdout


def test_a_pytest_suite_runs_in_the_executor(tmp_path):
    suite = "def test_values():\n    assert (normalize(x) == 1).all()\n"
    done = run(tmp_path, suite, "-m", "pytest", "--smalti-interpret=v5e")
    assert "1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_a_program_runs_in_the_executor_only_when_asked(tmp_path):
    assert run(tmp_path, "print(normalize(x).sum())", SMALTI_INTERPRET="v4").stdout == "360.0\n"
    assert "Only interpret mode is supported on CPU" in run(tmp_path, "normalize(x)").stderr


@pytest.mark.slow
def test_the_persistent_cache_keeps_the_results_of_two_pipelines_apart(tmp_path):
    (tmp_path / "plugin.py").write_text(SKIP_DIVISION)
    settings = {"JAX_COMPILATION_CACHE_DIR": "cache", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    settings |= {"SMALTI_INTERPRET": "v5e", "SMALTI_COMPILED": "1", "SMALTI_PLUGINS": "plugin.py"}
    for pipeline, expected in [("mosaic-pipeline", "1.0"), ("skip-division,mosaic-pipeline", "4.0")] * 2:
        done = run(tmp_path, "print(normalize(x).max())", SMALTI_PIPELINE=pipeline, **settings)
        assert done.stdout.strip() == expected, done.stderr
    assert list(tmp_path.glob("cache/*"))


FIRST_QUERIES = """
import os, sys, jax, numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.backend import get_backend
X = np.ones((8, 128), "float32")
copy = pl.pallas_call(lambda x, o: o.set(x[...]), X)
for query in sys.argv[1:]:
    if os.fork() == 0:  # JAX has not started, so each child's query is its first.
        print(eval(query), eval(query), flush=True)
        os._exit(0)
    os.wait()
"""
BRANCH = "jax.lax.platform_dependent(tpu=lambda: np.int32(1), default=lambda: np.int32(0))"
TEXT = "'tpu_custom_call' in copy.lower(X).as_text()"
OTHER_QUERIES = {
    "jax.default_backend()": "tpu",
    "jax.devices('tpu')[0].num_cores": 1,
    "jax.local_devices(backend='tpu')[0].platform": "tpu",
    "jax.process_count('tpu')": 1,
    "get_backend('tpu').platform": "tpu",
    "pltpu.get_tpu_info().generation": 6,
    "jax.jit(lambda x: x + pltpu.is_tpu_device())(1)": 2,
    f"jax.jit(lambda: {BRANCH})()": 1,
}


@pytest.mark.parametrize(
    ("variable", "answers"),
    [
        ("SMALTI_INTERPRET", {"pltpu.is_tpu_device()": True, BRANCH: 1, TEXT: True}),
        ("SMALTI_HOOK", {"pltpu.get_tpu_info().generation": 6}),
        pytest.param("SMALTI_INTERPRET", OTHER_QUERIES, marks=pytest.mark.slow),
        pytest.param("SMALTI_HOOK", {"pltpu.is_tpu_device()": False, BRANCH: 0}, marks=pytest.mark.slow),
    ],
)
def test_the_first_query_gets_the_same_answer_as_the_second(variable, answers):
    command = [sys.executable, "-c", FIRST_QUERIES, *answers]
    done = subprocess.run(command, env=os.environ | {variable: "v6e"}, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"{answer} {answer}" for answer in answers.values()], done.stderr


def test_a_variable_that_cannot_take_effect_stops_the_program(tmp_path):
    done = run(tmp_path, "print('carried on')", SMALTI_HOOK="v9")
    assert (done.returncode, done.stdout) == (2, "")
    assert "SMALTI_HOOK cannot take effect: unknown target 'v9'" in done.stderr
    assert "Traceback" not in done.stderr

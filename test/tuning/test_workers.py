"""Long searches use other processes, and get the same results."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import distributed
import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu import flash_attention

import smalti
from smalti.cost import CostWarning
from smalti.targets import get_system
from smalti.tuning import workers
from smalti.tuning.pickling import pickled
from smalti.tuning.trials import CostJob, Problem

HERE = os.getpid()


def job(flag, number, elsewhere):
    """This process stays in job 1 until the other has come down to job 2."""
    if os.getpid() != HERE:
        if number == 2:
            flag.touch()
        return elsewhere(number)
    deadline = time.monotonic() + 120
    while number == 1 and not flag.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    return number, "here"


def failing(number):
    if number == 3:
        raise ValueError("only there")
    return None if number == 4 else number, "there"


@pytest.mark.parametrize(
    ("elsewhere", "there"),
    [(lambda number: (number, "there"), [2, 3, 4, 5]), (lambda number: (number + 1, "there"), []), (failing, [2, 5])],
    ids=["alike", "other settings", "failures"],
)
def test_results_from_elsewhere_count_only_if_they_can_be_trusted(tmp_path, elsewhere, there):
    jobs = [functools.partial(job, tmp_path / "flag", number, elsewhere) for number in range(6)]
    results = list(workers.share(jobs, 2, lambda result: result[0]))
    assert results == [(number, "there" if number in there else "here") for number in range(6)]


def test_short_searches_and_jobs_that_cannot_be_sent_start_no_process(monkeypatch):
    monkeypatch.setattr(workers.loky, "ProcessPoolExecutor", None)
    assert list(workers.share([os.getpid] * 50, None, int)) == [HERE] * 50
    assert list(workers.share([threading.Lock().locked] * 3, 2, int)) == [False] * 3
    monkeypatch.setattr(workers.multiprocessing.current_process(), "daemon", True)
    assert list(workers.share([os.getpid] * 3, 2, int)) == [HERE] * 3


def attention(block_q, block_kv):
    blocks = flash_attention.BlockSizes(block_q=block_q, block_k_major=block_kv, block_k=block_kv, block_b=1)
    return functools.partial(flash_attention.flash_attention, causal=True, block_sizes=blocks)


Q = jax.ShapeDtypeStruct((1, 2, 1024, 128), jnp.bfloat16)


def test_a_library_kernel_costs_the_same_in_another_process():
    cost = CostJob(Problem((Q, Q, Q), get_system("v6e"), None), attention, {"block_q": 256, "block_kv": 512})
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)().seconds)"
    assert float(subprocess.check_output([sys.executable, "-c", script], input=pickled({0: cost})[0])) == cost().seconds


def test_a_users_module_is_sent_as_it_is_and_not_imported_again(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("print('imported')\nSIZE = 1\ndef size(): return SIZE\n")
    monkeypatch.syspath_prepend(tmp_path)
    mine = __import__("mine")
    mine.SIZE = 2
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
    job = pickled({0: mine.size})[0]
    del sys.modules["mine"]
    assert subprocess.check_output([sys.executable, "-c", script], input=job, cwd=tmp_path).split() == [b"2"]


@pytest.mark.parametrize("processes", [1, 2])
def test_make_fn_may_set_what_its_function_reads(processes):
    settings = {}

    def make_fn(block):
        settings["block"] = block
        return lambda *qkv: attention(settings["block"], 128)(*qkv)

    ranking = smalti.tune(make_fn, {"block": [128, 256, 512]}, Q, Q, Q, processes=processes)
    for each in ranking:
        assert each.seconds == smalti.estimate(attention(each.config["block"], 128), Q, Q, Q).seconds
    assert len({each.seconds for each in ranking}) == 3


def test_the_ranking_does_not_depend_on_the_processes():
    space = {"block_q": [128, 512], "block_kv": [128, 384, 1024]}
    alone, shared = (smalti.tune(attention, space, Q, Q, Q, top=1, processes=count) for count in (1, 2))
    assert [(each.config, each.seconds) for each in alone] == [(each.config, each.seconds) for each in shared]
    assert alone.rejected == shared.rejected != []
    with pytest.raises(ValueError, match="processes must be at least 1"):
        smalti.tune(attention, space, Q, Q, Q, processes=0)


def test_a_search_runs_on_a_dask_cluster(monkeypatch):
    space = {"block_q": [128, 512], "block_kv": [128, 1024, 384]}
    alone, here, call = smalti.tune(attention, space, Q, Q, Q, processes=1), [], CostJob.__call__
    monkeypatch.setattr(CostJob, "__call__", lambda trial: here.append(trial.config["block_kv"]) or call(trial))
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        shared = smalti.tune(attention, space, Q, Q, Q, executor=client.get_executor())
    assert [(each.config, each.seconds) for each in shared] == [(each.config, each.seconds) for each in alone]
    assert shared.rejected == alone.rejected and len(shared) == 4
    assert here == [128, 384, 384]  # One to compare with, and those that the kernel rejects.


def test_an_executor_that_cannot_help_is_named_and_one_that_is_stopped_is_left_idle(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with pytest.warns(CostWarning, match="not used, since a function cannot be pickled"):
            assert list(workers.share([threading.Lock().locked] * 3, None, int, pool)) == [False] * 3
        gate, results = threading.Event(), workers.share([(tmp_path / "ran").touch] * 5, None, str, pool)
        pool.submit(gate.wait)
        next(results)
        (tmp_path / "ran").unlink()
        results.close()
        gate.set()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "killed"])
def test_no_worker_outlives_the_search(stop):
    script = """
import functools, os, time
from smalti.tuning import workers
def job(parent, number):
    if os.getpid() != parent:
        print("working", flush=True)
    time.sleep(600 * (number > 0))
list(workers.share([functools.partial(job, os.getpid(), number) for number in range(4)], 2, str))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as search:
        assert search.stdout.readline() == b"working\n"
        search.send_signal(stop)
        search.communicate(timeout=60)  # The pipes close when the last process that holds them has ended.

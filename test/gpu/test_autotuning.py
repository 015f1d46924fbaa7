"""Triton's two hooks: the arguments that they take, and what pruning keeps."""

import copy
import dataclasses
import functools
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from smalti import gpu

BLOCKS = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32}
SIZES = {"M": 512, "N": 256, "K": 1024}


def config(m, n, k, stages=3, warps=4, split_k=1, kind=gpu.Config):
    return kind({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "SPLIT_K": split_k}, num_warps=warps, num_stages=stages)


def prune(configs, dtype="f16", device="a100"):
    return gpu.early_config_prune(configs, {"A": (512, 512)}, dtype=dtype, device=device)


@pytest.mark.parametrize(
    "make",
    [
        lambda shape: np.empty(shape, np.float32),
        lambda shape: jnp.empty(shape, jnp.float32),
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32),
        lambda shape: types.SimpleNamespace(shape=shape, dtype="torch.float32"),
    ],
)
@pytest.mark.parametrize("model", ["default", "classic"])
def test_arrays_give_sizes_and_type(make, model):
    time = functools.partial(gpu.estimate_matmul_time, 4, 3, model=model, **BLOCKS)
    expected = time(**SIZES, dtype="f32")
    assert time(make((512, 1024)), make((1024, 256)), make((512, 256))) == expected
    assert time((512, 1024), (1024, 256), dtype=jnp.float32) == expected
    assert time(**SIZES) < expected


def test_the_tutorials_names_and_other_arguments():
    x = np.empty((1, 1), np.float16)
    tutorial = {"a_ptr": x, "b_ptr": x, "c_ptr": x, "BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32}
    found = gpu.estimate_matmul_time(num_warps=4, num_stages=3, stride_am=1, num_ctas=1, **SIZES, **tutorial)
    assert found == gpu.estimate_matmul_time(4, 3, **SIZES, **BLOCKS)


def test_debug_prints_the_breakdown(capsys):
    gpu.estimate_matmul_time(4, 3, **SIZES, **BLOCKS, debug=True)
    assert "32 CTAs in 1 wave(s)" in capsys.readouterr().out


def test_the_device_is_the_one_that_holds_the_array():
    def held_by(name):
        array = types.SimpleNamespace(dtype="f16", device=types.SimpleNamespace(platform="gpu", device_kind=name))
        return gpu.estimate_matmul_time(4, 3, array, **SIZES, **BLOCKS)

    assert held_by("Tesla T4") == gpu.estimate_matmul_time(4, 3, **SIZES, **BLOCKS, device="t4")
    with pytest.warns(UserWarning, match="no figures for the NVIDIA L4"):
        assert held_by("NVIDIA L4") == held_by("NVIDIA H100 80GB HBM3")


def test_a_device_of_the_users():
    slower = dataclasses.replace(gpu.get_device("h100"), name="throttled", tensor_tflops=989 / 2)
    usual, own = (gpu.matmul_breakdown(4, 3, **SIZES, **BLOCKS, model="classic", device=d) for d in ("h100", slower))
    assert own.compute_ms == pytest.approx(2 * usual.compute_ms)
    with pytest.raises(ValueError, match="sms must be positive"):
        dataclasses.replace(slower, sms=0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"device": "k80"}, ValueError, "unknown GPU 'k80'; pass one of v100"),
        ({"model": "best"}, ValueError, "unknown model 'best'"),
        ({"dtype": "complex64"}, ValueError, "do not know the type"),
        ({"BLOCK_K": 0}, ValueError, "block_k must be an integer of at least 1"),
        ({"M": -1}, ValueError, "m must be an integer of at least 0"),
        ({"BLOCK_N": None}, TypeError, "no BLOCK_N"),
        ({"K": None}, TypeError, "K is needed"),
        ({"K": None, "A": (512, 8), "B": (9, 256)}, ValueError, "cannot multiply"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        gpu.estimate_matmul_time(4, 3, **SIZES | BLOCKS | arguments)


def test_prunes_what_overflows_shared_memory():
    fits, overflows = config(128, 256, 64, stages=3), config(128, 256, 64, stages=4)  # 144 and 192 KiB
    assert prune([fits, overflows]) == [fits]
    assert prune([fits, overflows], device="h100") == [fits, overflows]
    assert prune([fits, overflows], dtype="f32") == []


@pytest.mark.parametrize(("dtype", "kept"), [("f16", 2), ("f32", 2), ("bf16", 2), ("i8", 1), ("f8", 1)])
def test_split_k_needs_atomic_adds(dtype, kept):
    configs = [config(64, 64, 32), config(64, 64, 32, split_k=2)]
    assert prune(configs, dtype) == configs[:kept]


@pytest.mark.parametrize(
    ("blocks", "warps", "stages"),
    [
        ((64, 64, 32), 4, [3, 4]),  # The ideal is 2.3.
        ((64, 64, 32), 2, [2, 3]),  # 1.2
        ((32, 64, 32), 8, [5, 6]),  # 4.7
        ((32, 32, 32), 4, [6, 5]),  # 9.4
    ],
)
def test_keeps_the_two_best_numbers_of_stages(blocks, warps, stages):
    assert [each.num_stages for each in prune([config(*blocks, n, warps) for n in range(2, 7)])] == stages


def test_old_cards_get_two_stages_and_the_callers_configs_stay():
    configs = [config(64, 64, 32, 4), config(64, 64, 32, 3), config(32, 64, 32, 3), config(32, 64, 32, 2)]
    before = copy.deepcopy(configs)
    assert prune(configs, device="v100") == [config(64, 64, 32, 2), config(32, 64, 32, 2)]
    assert configs == before


def test_drops_into_tritons_autotuner():
    triton = pytest.importorskip("triton")

    def matmul(A, B, C, M, N, K, BLOCK_M, BLOCK_N, BLOCK_K, SPLIT_K):
        pass

    blocks = [(16, 16, 16), (128, 128, 64), (256, 256, 256), (32, 32, 32)]
    configs = [config(*each, kind=triton.Config) for each in blocks]
    hooks = {"early_config_prune": gpu.early_config_prune, "perf_model": gpu.estimate_matmul_time, "top_k": 1}
    tuner = triton.autotune(configs, key=["M"], prune_configs_by=hooks)(triton.jit(matmul))
    tuner.nargs = dict.fromkeys("ABC", np.empty((4096, 4096), np.float16)) | dict.fromkeys("MNK", 4096)
    assert tuner.prune_configs({"grid": None, "warmup": False}) == [configs[1]]


def test_imports_no_array_library():
    code = "import sys, smalti.gpu; assert not {'jax', 'jaxlib', 'numpy', 'torch', 'triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

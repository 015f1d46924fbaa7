"""The default model: each effect that it claims, physical limits, and timings that it was not fitted to."""

import csv
import dataclasses
import math
import statistics
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st

from smalti import gpu
from smalti.gpu import Blocking, Matmul, waves

H100 = gpu.get_device("h100")
TILE = Blocking(128, 256, 64, num_warps=8, num_stages=4)


def test_one_more_cta_than_sms_takes_a_second_wave():
    full, over = (waves.predict(Matmul(128 * rows, 256, 1024), TILE, H100) for rows in (132, 133))
    assert (full.waves, over.waves) == (1, 2)
    assert over.compute_ms == pytest.approx(2 * full.compute_ms)


@pytest.mark.parametrize(
    ("blocking", "resident"),
    [
        (TILE, 1),  # 192 KiB of shared memory
        (Blocking(64, 64, 64, num_stages=4), 3),  # 64 KiB
        (Blocking(128, 128, 16, num_stages=2), 2),  # 176 registers for each of 128 threads
    ],
)
def test_occupancy(blocking, resident):
    assert waves.predict(Matmul(8192, 8192, 512), blocking, H100).resident == resident


def test_operands_that_fit_in_l2_come_from_dram_once():
    matmul = Matmul(8192, 2048, 2048)
    once = 2 * (8192 * 2048 + 2048 * 2048 + 8192 * 2048)
    assert waves.predict(matmul, TILE, H100).dram_bytes == once
    # Otherwise each wave of 132 tiles, which covers 16.5 of the 64 rows, reads B.
    again = (64 / 16.5 - 1) * 2 * 2048 * 2048
    assert waves.predict(matmul, TILE, dataclasses.replace(H100, l2_bytes=1 << 20)).dram_bytes == pytest.approx(
        once + again
    )


def test_stages_hide_latency():
    one, two, four = (waves.predict(Matmul(512, 512, 8192), Blocking(64, 64, 32, 4, n), H100) for n in (1, 2, 4))
    assert one.ms > two.ms > four.ms
    assert one.bound == "latency"


def test_a_tiny_product_is_bound_by_its_launch():
    assert waves.predict(Matmul(16, 16, 16), Blocking(16, 16, 16), H100).bound == "launch"


def test_what_cannot_launch_takes_for_ever():
    found = waves.predict(Matmul(512, 512, 512), TILE, gpu.get_device("t4"))
    assert (found.ms, found.bound) == (math.inf, "too much shared memory")


def test_k_is_split_only_for_few_tiles():
    assert gpu.best_blocking(Matmul(64, 64, 1 << 17))[0].split_k > 1
    assert gpu.best_blocking(Matmul(4096, 4096, 4096))[0].split_k == 1


sizes, blocks = st.integers(0, 20000), st.sampled_from([1, 16, 32, 48, 64, 128, 256])
small = st.sampled_from([1, 2, 4, 8])


@hypothesis.given(
    st.builds(Matmul, sizes, sizes, sizes, st.sampled_from(["f64", "f32", "f16", "bf16", "f8", "i8"]), small),
    st.builds(Blocking, blocks, blocks, blocks, small, st.integers(0, 6), small, small),
    st.sampled_from(list(gpu.DEVICES.values())),
)
def test_never_beats_the_roofline(matmul, blocking, device):
    m, n, k = matmul.m, matmul.n, matmul.k
    traffic = matmul.batch * matmul.element_bytes * (m * k + k * n + m * n) * bool(m * n)
    flops = 2 * matmul.batch * m * n * k
    floor = max(flops / device.peak_tflops(matmul.dtype) / 1e9, traffic / device.dram_gbps / 1e6)
    assert waves.predict(matmul, blocking, device).ms >= floor


def test_against_xla_timings():
    """Other kernels than Triton's, and another card: the errors are no worse than docs/gpu.md says."""
    lines = Path(__file__).with_name("xla_matmuls.csv").read_text().splitlines()
    ratios = []
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        m, n, k, batch = (int(row[name]) for name in ("m", "n", "k", "batch"))
        _, found = gpu.best_blocking(Matmul(m, n, k, "bf16", batch), row["device"])
        ratios.append(found.ms / (2 * batch * m * n * k / float(row["tflops"]) / 1e9))
    assert 0.35 < min(ratios) < max(ratios) < 1.8
    assert statistics.median(abs(ratio - 1) for ratio in ratios) < 0.42


def test_f4_is_twice_as_fast_as_f8_only_from_capability_10():
    rates = {
        name: gpu.get_device(name).peak_tflops("f4") / gpu.get_device(name).peak_tflops("f8")
        for name in ("h100", "b200")
    }
    assert rates == {"h100": 1, "b200": 2}


@pytest.mark.parametrize(("name", "mebibytes"), [("NVIDIA H100 80GB HBM3", 81559), ("NVIDIA H200", 143771)])
def test_hopper_has_the_memory_that_its_driver_reports_and_pcie_5(name, mebibytes):
    assert (gpu.get_device(name).dram_bytes, gpu.get_device(name).host_gbps) == (mebibytes << 20, 64)

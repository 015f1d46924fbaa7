"""The classic model against its formula, with the arithmetic written out for each case."""

import pytest

from smalti import gpu

MIB = 2**20


def classic(device, dtype, sizes, blocks, split_k=1, warps=4):
    return gpu.matmul_breakdown(warps, 3, dtype, dtype, dtype, *sizes, *blocks, split_k, device=device, model="classic")


def check(found, compute, load, store):
    assert (found.compute_ms, found.load_ms, found.store_ms) == pytest.approx((compute, load, store))
    assert found.ms == pytest.approx(max(compute, load) + store)


def test_a_grid_that_fills_the_gpu():
    # 32 x 16 CTAs. A and B are 32 MiB each, and are read again 15 and 31 times.
    found = classic("a100", "f16", (4096, 4096, 4096), (128, 256, 32), warps=8)
    check(found, 128 / 312, (64 + 0.2 * 46 * 32) / 2039 + 0.8 * 46 * 32 / (4 * 2039), 32 / (0.6 * 2039))
    assert (found.ctas, found.bound) == (512, "compute")


def test_split_k_adds_ctas_stores_and_zeroing():
    # 4 x 4 x 4 CTAs. A and B are 4 MiB each, and C is 1/8 MiB.
    rate = 3350 * (0.95 + 0.05 * 32 / 76)
    found = classic("h100", "f16", (256, 256, 8192), (64, 64, 32), split_k=4)
    check(found, 1 / (989 * 64 / 132), (8 + 0.2 * 24) / rate + 0.8 * 24 / (4 * rate), (4 / 8 + 1 / 8) / (0.6 * rate))


def test_a_small_grid_of_two_warps_is_raised_to_one_block():
    # 1 x 2 CTAs, and M counts as 64. A is 1/8 MiB and is read twice; B is 1/4 MiB.
    rate = 2039 * 0.95 * 2 / 32
    found = classic("a100", "bf16", (10, 128, 1024), (64, 64, 32), warps=2)
    check(found, (1 / 64) / (312 * 4 / 432), (3 / 8 + 0.2 / 8) / rate + 0.8 / 8 / (4 * rate), (1 / 64) / (0.6 * rate))


@pytest.mark.parametrize(
    ("device", "dtype", "size", "tflops", "rate"),
    [
        ("v100", "f32", 4, 15.7, 900),
        ("v100", "f16", 2, 125, 900),
        ("t4", "f32", 4, 8.1, 320),
        ("t4", "i8", 1, 130, 320),
        ("a100", "f32", 4, 156, 2039),
        ("h200", "f8", 1, 1978, 4800),
        ("b200", "bf16", 2, 2250, 8000),
    ],
)
def test_the_peak_depends_on_the_card_and_the_type(device, dtype, size, tflops, rate):
    # 16 x 16 CTAs. Each matrix has 2^20 elements.
    found = classic(device, dtype, (1024, 1024, 1024), (64, 64, 32))
    check(found, 2 / tflops, size * (2 + 0.2 * 30 + 0.8 * 30 / 4) / rate, size / (0.6 * rate))


def test_edge_blocks_count_as_ctas_but_not_as_work():
    rate, a, b = 900 * 0.95 * 6 / 32, 130 * 50 * 2 / MIB, 100 * 50 * 2 / MIB
    found = classic("v100", "f16", (130, 100, 50), (64, 64, 32))
    compute = 2 * 130 * 100 * 50 / 2**30 / (125 * 6 / 80)
    check(found, compute, (a + b + (0.2 + 0.8 / 4) * (a + 2 * b)) / rate, 130 * 100 * 2 / MIB / (0.6 * rate))

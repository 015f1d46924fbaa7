"""The matmul model that Triton shipped: time = max(compute, load) + store.

It keeps Triton's units, so that it gives the same figures: work in 2^30 flops and traffic in MiB, over decimal rates.
With blocks bm and bn, split-K factor s and element size e, there are c = ceil(M / bm) * ceil(N / bn) * s CTAs. M and N
are then raised to at least one block. In milliseconds:

    compute  (2 * M * N * K / 2^30) / (peak TFLOP/s * min(1, c * min(warps, 4) / (4 * SMs)))
             For f32 before compute capability 8, the peak is that of the CUDA cores.
    load     A is read once for each column of tiles, and B once for each row. The first read and 20% of the others
             take MiB / D, and the rest MiB / (4 * D).
    store    M * N * e * s bytes, and M * N * 2 more if s > 1, take MiB / (0.6 * D).

D is the DRAM bandwidth that c CTAs reach: GB/s * (0.95 * min(1, c / 32) + 0.05 * clamp((c - 32) / 76, 0, 1)).
"""

from smalti.gpu.records import Blocking, Breakdown, Matmul
from smalti.targets.gpus import MIB, Device

_REREAD_FROM_DRAM = 0.2
_L2_SPEEDUP = 4
_STORE_EFFICIENCY = 0.6


def predict(matmul: Matmul, blocking: Blocking, device: Device) -> Breakdown:
    """Predicts a matmul's time as the longer of computing and loading, plus storing."""
    rows, columns = -(-matmul.m // blocking.block_m), -(-matmul.n // blocking.block_n)
    ctas = matmul.batch * rows * columns * blocking.split_k
    if not ctas:
        return Breakdown("classic", 0.0, "launch")
    m, n = max(matmul.m, blocking.block_m), max(matmul.n, blocking.block_n)
    k = matmul.k
    size = matmul.batch * matmul.element_bytes

    busy = min(1, ctas * min(blocking.num_warps, 4) / (4 * device.sms))
    compute = 2 * matmul.batch * m * n * k / 2**30 / (device.peak_tflops(matmul.dtype) * busy)

    rate = device.dram_gbps * (0.95 * min(1, ctas / 32) + 0.05 * min(max((ctas - 32) / 76, 0), 1))
    first_reads = (m + n) * k * size
    rereads = (m * (columns - 1) + n * (rows - 1)) * k * size
    from_dram = first_reads + _REREAD_FROM_DRAM * rereads
    from_l2 = (1 - _REREAD_FROM_DRAM) * rereads
    load = (from_dram + from_l2 / _L2_SPEEDUP) / MIB / rate

    written = m * n * size * blocking.split_k
    if blocking.split_k > 1:  # The output is zeroed first.
        written += 2 * matmul.batch * m * n
    store = written / MIB / (_STORE_EFFICIENCY * rate)
    bound = "compute" if compute >= max(load, store) else "DRAM"
    total = max(compute, load) + store
    return Breakdown("classic", total, bound, compute, load, store, 0, from_dram + written, from_l2, ctas)

"""The matmul model that Triton shipped.

It keeps Triton's units, so that it gives the same figures: work in 2^30 flops and traffic in MiB, over decimal rates.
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

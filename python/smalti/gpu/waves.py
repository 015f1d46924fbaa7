"""The default model: CTAs (thread blocks) run in waves, and the SMs, the L2 and the DRAM work at the same time.

A CTA waits for its first tiles, takes one step for each block of k, and writes its accumulator. The CTAs on one SM
take turns at its tensor cores and its shared memory, and so hide each other's waiting. The model counts:

    Occupancy       Shared memory, registers and warps limit the CTAs on an SM.
    Waves           The busiest SM runs its CTAs in whole waves. An edge tile costs as much as a full one.
    A step of k     The slower of the tensor cores and shared memory, plus a drain at the end of the step.
    Pipeline depth  The latency of a copy is divided by the number of stages.
    L2              The CTAs of a wave share their reads. Later waves reread whatever does not fit in half of L2.
    Launch          A constant. It counts twice with split-K, which zeroes the output first.
"""

import dataclasses
import math

from smalti.gpu.records import Blocking, Breakdown, Matmul
from smalti.targets.gpus import KIB, Device


@dataclasses.dataclass(frozen=True)
class Parameters:
    """The model's constants, fitted on an H100 by benchmarks/calibrate_gpu.py.

    Attributes:
        launch_seconds: The time of an empty kernel.
        drain_bytes: The cost of waiting for the MMAs at the end of each step, as extra bytes along k.
        epilogue_cycles: The cycles that one lane spends on each element of the accumulator, after the last step.
        latency_cycles: The cycles from requesting a tile to having it in shared memory.
    """

    launch_seconds: float
    drain_bytes: float
    epilogue_cycles: float
    latency_cycles: float


FITTED = Parameters(launch_seconds=1.69e-06, drain_bytes=36.2, epilogue_cycles=18.5, latency_cycles=378.0)

# Assumed, since the measurements do not determine them.
_DRAM_EFFICIENCY = 0.9
_L2_USABLE = 0.5
_L2_BYTES_PER_SM_CYCLE = 48
_SHARED_BYTES_PER_SM_CYCLE = 128
_OTHER_REGISTERS = 48
_OVERLAP = 5  # The exponent of the norm in `_overlapped`.
_WARP_LEVEL_SHARE = 0.6  # Of the peak, from capability 9 on, for tiles too small for a warp group's instructions.

_REGISTERS_PER_SM = 65536
_REGISTERS_PER_THREAD = 255
_CTAS_PER_SM = 32
_SCHEDULERS = 4


def predict(matmul: Matmul, blocking: Blocking, device: Device, parameters: Parameters = FITTED) -> Breakdown:
    """Predicts the time of a matmul in one blocking. It is infinite if the kernel cannot launch."""
    if blocking.shared_memory_bytes(matmul.element_bytes) > device.shared_memory_bytes:
        return Breakdown("default", math.inf, "too much shared memory")
    if blocking.num_warps > 32:
        return Breakdown("default", math.inf, "too many warps")
    rows, columns = -(-matmul.m // blocking.block_m), -(-matmul.n // blocking.block_n)
    ctas = matmul.batch * rows * columns * blocking.split_k
    steps = -(-matmul.k // (blocking.block_k * blocking.split_k))
    ctas_per_sm = -(-ctas // device.sms)
    resident = max(1, min(_occupancy(matmul, blocking, device), ctas_per_sm))

    full, rest = divmod(ctas_per_sm, resident)
    wave, sm_bound = _wave(matmul, blocking, device, parameters, steps, resident)
    compute = full * wave
    if rest:
        compute += _wave(matmul, blocking, device, parameters, steps, rest)[0]

    # Loads that lie beyond the edge of a matrix are masked, and move nothing.
    loaded = matmul.batch * (matmul.m * columns + matmul.n * rows) * matmul.k * matmul.element_bytes
    read = _dram_reads(matmul, blocking, device, rows, columns, resident * device.sms)
    output = matmul.m * matmul.n * matmul.element_bytes if matmul.output_bytes is None else matmul.output_bytes
    written = matmul.batch * output
    # Partial sums meet in L2, each read and written, on an output that another launch has zeroed.
    summed = written * 2 * blocking.split_k if blocking.split_k > 1 else written
    launch = parameters.launch_seconds * (2 if blocking.split_k > 1 else 1)
    if blocking.split_k > 1 and written > _L2_USABLE * device.l2_bytes:
        written *= 3

    dram_rate = device.dram_gbps * 1e9 * _DRAM_EFFICIENCY
    l2_rate = max(1, min(ctas, device.sms)) * _L2_BYTES_PER_SM_CYCLE * device.clock_ghz * 1e9
    times = {sm_bound: compute, "DRAM": (read + written) / dram_rate, "L2": (loaded + summed) / l2_rate}
    bound = max(times, key=times.__getitem__)
    return Breakdown(
        "default",
        ms=(launch + _overlapped(compute, max(times["DRAM"], times["L2"]))) * 1e3,
        bound=bound if times[bound] > launch else "launch",
        compute_ms=compute * 1e3,
        load_ms=max(read / dram_rate, loaded / l2_rate) * 1e3,
        store_ms=max(written / dram_rate, summed / l2_rate) * 1e3,
        launch_ms=launch * 1e3,
        dram_bytes=read + written,
        l2_bytes=loaded + summed,
        ctas=ctas,
        resident=resident,
        waves=-(-ctas_per_sm // resident),
    )


def _by_warp_groups(matmul: Matmul, blocking: Blocking, device: Device) -> bool:
    """Returns whether groups of four warps multiply together, straight from shared memory."""
    fits = blocking.block_m >= 64 and blocking.num_warps % 4 == 0
    return fits and device.capability[0] in (9, 10) and _on_tensor_cores(matmul, device) and matmul.dtype != "f64"


def _on_tensor_cores(matmul: Matmul, device: Device) -> bool:
    return matmul.tensor_cores and (device.capability >= (8, 0) or matmul.dtype in ("f16", "i8"))


def _registers(matmul: Matmul, blocking: Blocking, device: Device) -> int:
    """Returns the registers that one thread needs."""
    words = blocking.block_m * blocking.block_n * (2 if matmul.dtype == "f64" else 1)
    if device.capability < (8, 0):
        words += _tile_bytes(matmul, blocking) // 4
    return -(-words // (32 * blocking.num_warps)) + _OTHER_REGISTERS


def _register_limit(blocking: Blocking) -> int:
    return min(_REGISTERS_PER_THREAD, _REGISTERS_PER_SM // (32 * blocking.num_warps))


def _occupancy(matmul: Matmul, blocking: Blocking, device: Device) -> int:
    """Returns how many CTAs fit on one SM at once."""
    reserved = KIB if device.capability >= (8, 0) else 0
    shared = blocking.shared_memory_bytes(matmul.element_bytes)
    registers = min(_registers(matmul, blocking, device), _register_limit(blocking))
    return min(
        (device.shared_memory_bytes + reserved) // (shared + reserved),
        _REGISTERS_PER_SM // (32 * blocking.num_warps * registers),
        device.warps_per_sm // blocking.num_warps,
        _CTAS_PER_SM,
    )


def _wave(
    matmul: Matmul, blocking: Blocking, device: Device, parameters: Parameters, steps: int, ctas: int
) -> tuple[float, str]:
    """Returns the seconds that one SM takes to run `ctas` CTAs at once, and what bounds that."""
    clock = device.clock_ghz * 1e9
    area = blocking.block_m * blocking.block_n
    slow = device.peak_tflops("f64") if matmul.dtype == "f64" else device.simd_tflops
    peak = device.peak_tflops(matmul.dtype) if _on_tensor_cores(matmul, device) else slow
    if device.capability[0] in (9, 10) and peak > slow and not _by_warp_groups(matmul, blocking, device):
        peak *= _WARP_LEVEL_SHARE
    schedulers = min(1, ctas * blocking.num_warps / _SCHEDULERS)
    multiplying = 2 * area * blocking.block_k / (peak * 1e12 / device.sms * schedulers)
    sharing = _shared_traffic(matmul, blocking, device) / _SHARED_BYTES_PER_SM_CYCLE / clock
    step = max(multiplying, sharing) * (1 + parameters.drain_bytes / (blocking.block_k * matmul.element_bytes))
    epilogue = area * parameters.epilogue_cycles / (32 * _SCHEDULERS * schedulers) / clock

    # A buffer is requested, filled and used in turn. Before capability 8 tiles pass through registers, one at a time.
    buffers = min(blocking.num_stages, math.inf if device.capability >= (8, 0) else 2)
    filling = _tile_bytes(matmul, blocking) / _L2_BYTES_PER_SM_CYCLE
    latency = (parameters.latency_cycles + filling) / clock
    waiting_step = _overlapped(step, (latency + step) / buffers) if buffers > 1 else latency + step
    alone = latency + steps * waiting_step + epilogue
    together = ctas * (steps * step + epilogue)
    busiest = "compute" if multiplying >= sharing else "shared memory"
    return max(alone, together), "latency" if alone > 1.5 * together else busiest


def _overlapped(*times: float) -> float:
    """Combines concurrent times: about the longest, but more if they are similar, since they then interfere."""
    return float(sum(time**_OVERLAP for time in times) ** (1 / _OVERLAP))


def _tile_bytes(matmul: Matmul, blocking: Blocking) -> int:
    return int((blocking.block_m + blocking.block_n) * blocking.block_k * matmul.element_bytes)


def _shared_traffic(matmul: Matmul, blocking: Blocking, device: Device) -> float:
    """Returns the shared memory traffic of one step, in bytes.

    The step's tiles are written once, and read by each patch of the output that needs them.
    """
    m, n = blocking.block_m, blocking.block_n
    height: float
    if _by_warp_groups(matmul, blocking, device):
        height = min(m, 128) if device.capability[0] == 10 else 64
        groups_across = 1 if device.capability[0] == 10 else max(1, blocking.num_warps // 4 * 64 // m)
        width = min(256, n / groups_across)
    else:
        side = 2 ** (max(m * n // blocking.num_warps, 1).bit_length() // 2)
        height = min(m, max(side, m / blocking.num_warps))
        width = min(n, m * n / blocking.num_warps / height)
    elements = (m + n + m * n * (1 / height + 1 / width)) * blocking.block_k
    # An accumulator that outgrows the registers is read and written in the same memory, unless it has one of its own.
    spilled = max(0, _registers(matmul, blocking, device) - _register_limit(blocking)) * 32 * blocking.num_warps * 4
    return elements * matmul.element_bytes + (0 if device.capability[0] == 10 else 8 * spilled)


def _dram_reads(matmul: Matmul, blocking: Blocking, device: Device, rows: int, columns: int, wave: int) -> float:
    """Returns the bytes read from DRAM, where a wave has `wave` CTAs.

    The CTAs of a wave share their reads. A later wave reads again whatever did not fit in L2.
    """
    a, b = (size * matmul.k * matmul.element_bytes for size in (matmul.m, matmul.n))
    if not rows * columns:
        return 0
    tiles = max(1, wave // blocking.split_k)
    room = _L2_USABLE * device.l2_bytes
    height = min(rows, max(min(blocking.group_m, tiles), tiles / columns))
    width = min(columns, max(1, tiles / height))
    a_times = 1 if a * height / rows <= room else columns / width
    b_times = 1 if b <= room else rows / height
    return matmul.batch * (a * a_times + b * b_times)

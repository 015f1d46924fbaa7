"""How fast a TPU or a GPU does the work of ops outside kernels."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping

from smalti import gpu
from smalti.cost import Tensor
from smalti.cost.records import Peaks
from smalti.gpu import waves
from smalti.targets import System, Target
from smalti_passes.cost_annotate.program.counts import Product


@dataclasses.dataclass(frozen=True)
class Parameters:
    """What is fitted to timings of programs on TPUs. All chips share them.

    Attributes:
        launch_seconds: What each fusion takes besides its work.
        hbm_efficiency, vector_efficiency: The share of their peak rates that HBM and the vector unit sustain.
        matrix_efficiency, shared_efficiency: The same for matrix units, and for those of devices that share a package.
        overlap: The p of the p-norm that combines a fusion's units. At 1 they take turns.
        tile_bytes: The VMEM that a product of bf16 takes for each element of a tile of its result, if its operands are
            computed as it goes, or other arrays pass through with it.
        collective_seconds: What each collective takes to start.
        shared_collective_seconds: The same on a chip whose devices share its links.
        network_efficiency: The share of the data-centre network's rate that a collective reaches.
        network_hop_seconds: What each step from one slice to the next takes besides.
    """

    launch_seconds: float
    hbm_efficiency: float
    vector_efficiency: float
    matrix_efficiency: float
    shared_efficiency: float
    overlap: float
    tile_bytes: float
    collective_seconds: float
    shared_collective_seconds: float
    network_efficiency: float
    network_hop_seconds: float


FITTED = Parameters(
    launch_seconds=1.67e-06,
    hbm_efficiency=0.875,
    vector_efficiency=0.246,
    matrix_efficiency=0.943,
    shared_efficiency=0.829,
    overlap=3.51,
    tile_bytes=40.1,
    collective_seconds=2.56e-06,
    shared_collective_seconds=1.08e-05,
    network_efficiency=0.333,
    network_hop_seconds=4.03e-05,
)
"""By `benchmarks/calibrate_programs.py`."""

REREADING = "rereading"
"""HBM's time for what a product reads again. It slows a fusion, but like `bytes_accessed` no bound shows it."""

# Assumed, since no timing tells them.
_ROW_CYCLES = 16
_BARE_TILE_BYTES = 6  # A sum in f32, and the result in bf16.
_RAMP_SHARE = _SHUFFLE_SHARE = 0.5
_SPECIAL_FUNCTION_UNITS = 16
_GPU_DRAM_EFFICIENCY, _GPU_ATTENTION_EFFICIENCY, _GPU_SHUFFLES = 0.9, 0.6, 4


@dataclasses.dataclass(frozen=True)
class Machine:
    """Rates are those that are sustained, for one second.

    Attributes:
        ramp_seconds: The most that a product waits for its first tiles and its last results.
    """

    system: System
    peaks: Peaks
    hbm_rate: float
    matrix_rate: float
    vector_rate: float
    transcendental_rate: float
    shuffle_rate: float
    row_seconds: float
    launch_seconds: float
    ramp_seconds: float
    overlap: float
    collective_seconds: float
    network_efficiency: float
    network_hop_seconds: float
    tile_side: float = math.inf
    fused_tile_side: float = math.inf

    @property
    def chip(self) -> Target | None:
        """None for a GPU."""
        return self.system.chip if isinstance(self.system.chip, Target) else None

    def product(self, product: Product, operand_bytes: tuple[float, float], is_bare: bool) -> Mapping[str, float]:
        """How long it keeps each unit busy, apart from reading its operands once.

        An element takes `operand_bytes`. A product `is_bare` if its fusion needs VMEM for nothing else.
        """
        chip = self.system.chip
        if not isinstance(chip, Target):
            bound, seconds = _gpu_product(chip, product, operand_bytes)
            if bound != "DRAM":
                return {bound: seconds}
            sizes = product.m * product.k, product.k * product.n, product.m * product.n
            once = product.batch * sum(map(operator.mul, sizes, (*operand_bytes, max(operand_bytes))))
            # A convolution reads less than this product would, so its matrix units may be the bound after all.
            _, computing = _gpu_product(dataclasses.replace(chip, dram_gbps=math.inf), product, operand_bytes)
            return {"HBM": max(seconds - once / self.hbm_rate, 0), "matrix": computing}
        unit, seconds = _tpu_product(chip, product)
        m, n, widening = product.m, product.n, max(sum(operand_bytes) / 4, 1)
        side = (self.tile_side if is_bare else self.fused_tile_side) / math.sqrt(widening)
        # The result is cut into tiles, and each reads its rows of the one operand and its columns of the other.
        height = min(m, max(side, side * side / max(n, 1)))
        width = min(n, side * side / max(height, 1))
        again = (
            m * (n / max(width, 1) - 1) * operand_bytes[0] + n * (m / max(height, 1) - 1) * operand_bytes[1]
        ) * product.k
        fits = min(m * operand_bytes[0], n * operand_bytes[1]) * product.k <= chip.scoped_vmem_bytes / 2
        rate = (
            self.matrix_rate / chip.bf16_flops_per_second
            if unit == "matrix"
            else self.vector_rate / chip.vector_ops_per_second
        )
        return {unit: seconds / rate, REREADING: 0 if fits else product.batch * again / self.hbm_rate}

    def seconds(self, busy: Mapping[str, float], is_cold: bool) -> float:
        """Of a fusion whose units are busy for so long. A product `is_cold` if nothing has fetched its first tiles."""
        matrix, memory = busy.get("matrix", 0.0), busy.get("HBM", 0.0) + busy.get(REREADING, 0.0)
        vector, most = max(busy.get("vector", 0.0), busy.get("transcendental", 0.0)), max([memory, *busy.values()])
        if most and self.overlap < math.inf:
            most *= sum((part / most) ** self.overlap for part in (matrix, memory, vector)) ** (1 / self.overlap)
        return self.launch_seconds + most + is_cold * min(matrix, memory, self.ramp_seconds)


def machine_for(system: System, parameters: Parameters = FITTED) -> Machine:
    chip = system.chip
    if not isinstance(chip, Target):
        peaks = Peaks.of(chip)
        return Machine(
            system,
            peaks,
            hbm_rate=peaks.bytes_per_second * _GPU_DRAM_EFFICIENCY,
            matrix_rate=peaks.flops_per_second * _GPU_ATTENTION_EFFICIENCY,
            vector_rate=chip.simd_tflops * 1e12 / 2,
            transcendental_rate=chip.sms * _SPECIAL_FUNCTION_UNITS * chip.clock_ghz * 1e9,
            shuffle_rate=chip.simd_tflops * 1e12 / 2 * _GPU_SHUFFLES,
            row_seconds=0,
            launch_seconds=waves.FITTED.launch_seconds,
            ramp_seconds=0,
            overlap=math.inf,
            collective_seconds=parameters.collective_seconds,
            network_efficiency=1,
            network_hop_seconds=parameters.collective_seconds,
        )
    hbm_rate = chip.hbm_bytes_per_second * chip.hbm_rating * parameters.hbm_efficiency
    vector_rate = chip.vector_ops_per_second * parameters.vector_efficiency
    efficiency = parameters.shared_efficiency if chip.devices_per_chip > 1 else parameters.matrix_efficiency
    return Machine(
        system,
        Peaks.of(chip),
        hbm_rate=hbm_rate,
        matrix_rate=chip.bf16_flops_per_second * efficiency,
        vector_rate=vector_rate,
        transcendental_rate=chip.transcendentals_per_second,
        shuffle_rate=chip.vector_ops_per_second * _SHUFFLE_SHARE,
        row_seconds=_ROW_CYCLES / chip.clock_hz / chip.cores,
        launch_seconds=parameters.launch_seconds,
        ramp_seconds=_RAMP_SHARE * chip.scoped_vmem_bytes / hbm_rate,
        overlap=parameters.overlap,
        collective_seconds=parameters.shared_collective_seconds
        if chip.devices_per_chip > 1
        else parameters.collective_seconds,
        network_efficiency=parameters.network_efficiency,
        network_hop_seconds=parameters.network_hop_seconds,
        tile_side=math.sqrt(chip.scoped_vmem_bytes / _BARE_TILE_BYTES),
        fused_tile_side=math.sqrt(chip.scoped_vmem_bytes / parameters.tile_bytes),
    )


@functools.lru_cache(1 << 10)
def _tpu_product(chip: Target, product: Product) -> tuple[str, float]:
    """At peak rates. One operand is cut into tiles, which take time to push. The other's rows stream through them."""

    def padded(size: int, multiple: int) -> int:
        return -(-size // multiple) * multiple

    def streaming(rows: int, columns: int) -> int:
        return max(padded(rows, chip.sublanes), chip.mxu_size // 2) * padded(columns, chip.mxu_size)

    m, k, n, kind = product.m, product.k, product.n, product.dtype.removeprefix("u")
    narrow = {"i4": chip.int4_flops_per_second, "i8": chip.int8_flops_per_second, "f8": chip.fp8_flops_per_second}
    rate = max(narrow.get(kind[:2], 0), chip.bf16_flops_per_second)
    # Wide integers are multiplied byte by byte, but for the products that would only overflow.
    passes = {"i16": 4, "i32": 10, "i64": 36}.get(kind, product.passes)
    on_matrix = 2 * product.batch * passes * padded(k, chip.mxu_size) * min(streaming(m, n), streaming(n, m)) / rate
    on_vector = 2 * product.batch * m * k * n / chip.vector_ops_per_second
    return ("matrix", on_matrix) if on_matrix <= on_vector else ("vector", on_vector)


@functools.lru_cache(1 << 10)
def _gpu_product(device: gpu.Device, product: Product, operand_bytes: tuple[float, float]) -> tuple[str, float]:
    """In its best blocking. The launch is the fusion's. Operands that are stored narrower arrive that much sooner."""
    if min(product.m, product.n, product.k) <= 1:
        return "vector", 2 * product.batch * product.m * product.k * product.n / (device.simd_tflops * 1e12)
    bits = max(Tensor((), product.dtype).bitwidth, 8)
    kind = "bf" if product.dtype == "bf16" else "i" if product.dtype[0] in "iu" and bits <= 32 else "f"
    is_f32 = bits >= 32 and not product.dtype.startswith("tf")
    tensor_cores = not (is_f32 and product.passes > 3) and (kind != "i" or bits <= 8)  # Up to "high", f32 is TF32.
    matmul = gpu.Matmul(product.m, product.n, product.k, f"{kind}{bits}", product.batch, tensor_cores)
    stored = (product.m * operand_bytes[0] + product.n * operand_bytes[1]) / (product.m + product.n) * 8 / bits
    _, best = gpu.best_blocking(matmul, dataclasses.replace(device, dram_gbps=device.dram_gbps / min(stored or 1, 1)))
    seconds = (best.ms / 1e3 - waves.FITTED.launch_seconds) * (1 if is_f32 else product.passes)
    return "matrix" if best.bound != "DRAM" else "DRAM", seconds

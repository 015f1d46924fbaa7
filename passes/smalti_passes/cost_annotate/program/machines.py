"""The rates at which a TPU or a GPU runs the ops outside kernels, and the time that a matmul takes.

- A fusion on a TPU takes a launch, plus a p-norm of HBM's time and the core's, itself one of its units' times.
- A fusion on a GPU takes a launch, plus the time of its busiest unit. Its matmul is timed by `smalti.gpu`.
- A matmul is padded to the matrix unit's tiles. Precision "high" takes 3 passes, "highest" 6, and int32 10.
- Operands that are too large for VMEM are read again for each tile of the result.
- A matmul with very few rows or columns runs on the vector unit if that is faster.
- A gather or a scatter addresses one row after another.
"""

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
from smalti.targets.constants import Constants
from smalti_passes.cost_annotate.program.array_layout import round_up
from smalti_passes.cost_annotate.program.counts import MatmulShape

LAUNCH = "launch"
"""The bound under which XLA's time to launch fusions counts."""
REREADING = "rereading"
"""The HBM time of the operands that a matmul reads more than once. It slows a fusion, but no bound reports it."""


@dataclasses.dataclass(frozen=True)
class MachineRates:
    """The sustained rates of one device, per second, and its fixed delays.

    Attributes:
        row_seconds: The time to address one row of a gather or a scatter.
        iteration_seconds: The least that an iteration of a loop takes.
        ramp_seconds: The longest that a matmul waits for its first tiles and its last results.
        dma_seconds: What a fusion waits for its first read of HBM, and again for its last write.
        vmem_rate, transpose_rate: The bytes that the core loads or stores, and that it turns from lanes to sublanes.
        spare_vmem_bytes: The VMEM that fusions leave free.
        tile_side, fused_tile_side: The side of the largest square result tile that fits in VMEM, for a matmul that
            reads its operands as they are, and for one that computes them.
    """

    system: System
    peaks: Peaks
    constants: Constants
    hbm_rate: float
    matrix_rate: float
    vector_rate: float
    transcendental_rate: float
    shuffle_rate: float
    row_seconds: float
    launch_seconds: float
    iteration_seconds: float
    ramp_seconds: float
    overlap: float
    collective_seconds: float
    network_efficiency: float
    network_hop_seconds: float
    issue_overlap: float = math.inf
    dma_seconds: float = 0.0
    vmem_rate: float = math.inf
    transpose_rate: float = math.inf
    spare_vmem_bytes: int = 0
    tile_side: float = math.inf
    fused_tile_side: float = math.inf

    @property
    def chip(self) -> Target | None:
        """The TPU, or None for a GPU."""
        return self.system.chip if isinstance(self.system.chip, Target) else None

    def hbm_seconds(self, moved: int, array_bytes: int) -> float:
        """Returns the time to read or write `moved` bytes of an array."""
        smallness = self.constants.large_array_bytes / max(array_bytes, 1)
        largeness = 1 / (1 + smallness**self.constants.large_array_exponent)
        return moved / self.hbm_rate * (1 + largeness * (self.constants.large_array_slowdown - 1))

    def matmul(self, matmul: MatmulShape, operand_bytes: tuple[float, float], is_bare: bool) -> Mapping[str, float]:
        """Returns how long a matmul keeps each unit busy, apart from reading its operands once.

        Args:
            operand_bytes: The bytes in HBM of one element of each operand.
            is_bare: Whether it reads its operands unchanged.
        """
        chip = self.system.chip
        if not isinstance(chip, Target):
            bound, seconds = _gpu_matmul(chip, matmul, operand_bytes)
            if bound != "DRAM":
                return {bound: seconds}
            sizes = matmul.m * matmul.k, matmul.k * matmul.n, matmul.m * matmul.n
            once = matmul.batch * sum(map(operator.mul, sizes, (*operand_bytes, max(operand_bytes))))
            # A convolution reads less than this matmul would, so its matrix units may be the bound after all.
            _, computing = _gpu_matmul(dataclasses.replace(chip, dram_gbps=math.inf), matmul, operand_bytes)
            return {"HBM": max(seconds - once / self.hbm_rate, 0), "matrix": computing}
        m, n = matmul.m, matmul.n
        widening = max(sum(operand_bytes) / 4, 1)
        side = (self.tile_side if is_bare else self.fused_tile_side) / math.sqrt(widening)
        # The result is cut into tiles, and each reads its rows of the one operand and its columns of the other.
        height = min(m, max(side, side * side / max(n, 1)))
        width = min(n, side * side / max(height, 1))
        again = (
            m * (n / max(width, 1) - 1) * operand_bytes[0] + n * (m / max(height, 1) - 1) * operand_bytes[1]
        ) * matmul.k
        smaller = min(m * operand_bytes[0], n * operand_bytes[1]) * matmul.k
        fits = smaller <= chip.scoped_vmem_bytes * self.constants.whole_operand_share
        rereading = 0 if fits else matmul.batch * again / self.hbm_rate
        on_matrix = self.matrix_seconds(matmul)
        on_vector = self.summing_seconds(2 * matmul.batch * m * matmul.k * n)
        return {"matrix" if on_matrix <= on_vector else "vector": min(on_matrix, on_vector), REREADING: rereading}

    def matrix_seconds(self, matmul: MatmulShape) -> float:
        """Returns the time of a matmul on a TPU's MXUs."""
        return _padded_flops(self.system.chip, matmul) / self.matrix_rate

    def summing_seconds(self, flops: float) -> float:
        """Returns the time of a matmul on a TPU's vector unit, as a multiplication and a reduction."""
        return flops * self.constants.reduction_slowdown / self.vector_rate

    def launch(self, dmas: int) -> float:
        """Returns the fixed time of a fusion. `dmas` is 2 if it both reads and writes HBM, and 1 if it does either."""
        return self.launch_seconds + dmas * self.dma_seconds

    def seconds(self, busy: Mapping[str, float], dmas: int = 2, prefetched: float = 0.0) -> float:
        """Returns the time of a fusion from that of its units. `prefetched` is the HBM time that has gone before it."""
        matrix = busy.get("matrix", 0.0)
        memory = max(busy.get("HBM", 0.0) - prefetched, 0.0) + busy.get(REREADING, 0.0)
        vector = max(busy.get("vector", 0.0), busy.get("transcendental", 0.0))
        overlapped = _norm(_norm(matrix, vector, self.issue_overlap), memory, self.overlap)
        return self.launch(dmas) + overlapped + min(matrix, memory, self.ramp_seconds)


def _norm(first: float, second: float, p: float) -> float:
    """Returns the p-norm of two times, which is their sum if p is 1 and the longer if p is infinite."""
    longer, shorter = max(first, second), min(first, second)
    return longer * (1 + (shorter / longer) ** p) ** (1 / p) if shorter else longer


def machine_for(system: System) -> MachineRates:
    """Returns the rates of one device of the system."""
    chip = system.chip
    if not isinstance(chip, Target):
        peaks, constants = Peaks.of(chip), Constants()
        return MachineRates(
            system,
            peaks,
            constants,
            hbm_rate=peaks.bytes_per_second * constants.gpu_dram_efficiency,
            matrix_rate=peaks.flops_per_second * constants.gpu_attention_efficiency,
            vector_rate=chip.simd_tflops * 1e12 / 2,
            transcendental_rate=chip.sms * constants.gpu_special_function_units * chip.clock_ghz * 1e9,
            shuffle_rate=chip.simd_tflops * 1e12 / 2 * constants.gpu_shuffles,
            row_seconds=0,
            launch_seconds=waves.FITTED.launch_seconds,
            iteration_seconds=waves.FITTED.launch_seconds,
            ramp_seconds=0,
            overlap=math.inf,
            collective_seconds=constants.collective_seconds,
            network_efficiency=1,
            network_hop_seconds=constants.collective_seconds,
        )
    constants, is_shared = chip.constants, chip.devices_per_chip > 1
    hbm_rate = chip.hbm_bytes_per_second * chip.hbm_rating * constants.hbm_efficiency
    efficiency = constants.shared_efficiency if is_shared else constants.matrix_efficiency
    vreg_rate = chip.vreg_bytes * chip.clock_hz * chip.cores
    return MachineRates(
        system,
        Peaks.of(chip),
        constants,
        hbm_rate=hbm_rate,
        matrix_rate=chip.bf16_flops_per_second * efficiency,
        vector_rate=chip.vector_ops_per_second * constants.vector_efficiency,
        transcendental_rate=chip.transcendentals_per_second,
        shuffle_rate=chip.vector_ops_per_second * constants.shuffle_efficiency,
        row_seconds=constants.gather_row_cycles / chip.clock_hz / chip.cores,
        launch_seconds=constants.launch_seconds,
        iteration_seconds=constants.iteration_seconds,
        ramp_seconds=constants.ramp_share * chip.scoped_vmem_bytes / hbm_rate,
        overlap=constants.overlap,
        collective_seconds=constants.shared_collective_seconds if is_shared else constants.collective_seconds,
        network_efficiency=constants.network_efficiency,
        network_hop_seconds=constants.network_hop_seconds,
        issue_overlap=constants.issue_overlap,
        dma_seconds=constants.fusion_dma_seconds,
        vmem_rate=vreg_rate * (chip.slots.load + chip.slots.store) * constants.vector_efficiency,
        transpose_rate=vreg_rate * chip.slots.cross_lane / chip.cross_lane_cycles * constants.transpose_efficiency,
        spare_vmem_bytes=chip.vmem_bytes - chip.vmem_limit(None),
        tile_side=math.sqrt(chip.vmem_limit(None) / constants.bare_tile_bytes),
        fused_tile_side=math.sqrt(chip.vmem_limit(None) / constants.tile_bytes),
    )


@functools.lru_cache(1 << 10)
def _padded_flops(chip: Target, matmul: MatmulShape) -> float:
    """Returns the bf16 flops that would keep the MXUs as busy as this matmul does.

    One operand is cut into tiles, which take time to push into the MXU. The rows of the other stream through them.
    """

    least_rows = chip.mxu_size * chip.constants.weight_push_share

    def streaming(rows: int, columns: int) -> float:
        return max(round_up(rows, chip.sublanes), least_rows) * round_up(columns, chip.mxu_size)

    m, k, n, kind = matmul.m, matmul.k, matmul.n, matmul.dtype.removeprefix("u")
    narrow = {"i4": chip.int4_flops_per_second, "i8": chip.int8_flops_per_second, "f8": chip.fp8_flops_per_second}
    rate = max(narrow.get(kind[:2], 0), chip.bf16_flops_per_second)
    # Wide integers are multiplied byte by byte, without the partial products that would only overflow.
    passes = {"i16": 4, "i32": 10, "i64": 36}.get(kind, matmul.passes)
    flops = 2 * matmul.batch * passes * round_up(k, chip.mxu_size) * min(streaming(m, n), streaming(n, m))
    return flops * chip.bf16_flops_per_second / rate


@functools.lru_cache(1 << 10)
def _gpu_matmul(device: gpu.Device, matmul: MatmulShape, operand_bytes: tuple[float, float]) -> tuple[str, float]:
    """Returns the bound and the time of a matmul on a GPU, with its best blocking and without the launch.

    Operands that are stored in a narrower type load proportionally faster.
    """
    if min(matmul.m, matmul.n, matmul.k) <= 1:
        return "vector", 2 * matmul.batch * matmul.m * matmul.k * matmul.n / (device.simd_tflops * 1e12)
    if matmul.is_scaled and device.capability < (10, 0):
        matmul = dataclasses.replace(matmul, dtype="bf16")  # XLA applies the scales first.
    bits = 4 if matmul.dtype.startswith("f4") else max(Tensor((), matmul.dtype).bitwidth, 8)
    if matmul.dtype == "bf16":
        kind = "bf"
    elif matmul.dtype[0] in "iu" and bits <= 32:
        kind = "i"
    else:
        kind = "f"
    is_f32 = bits >= 32 and not matmul.dtype.startswith("tf")
    tensor_cores = not (is_f32 and matmul.passes > 3) and (kind != "i" or bits <= 8)  # Up to "high", f32 is TF32.
    problem = gpu.Matmul(matmul.m, matmul.n, matmul.k, f"{kind}{bits}", matmul.batch, tensor_cores)
    stored = (matmul.m * operand_bytes[0] + matmul.n * operand_bytes[1]) / (matmul.m + matmul.n) * 8 / bits
    _, best = gpu.best_blocking(problem, dataclasses.replace(device, dram_gbps=device.dram_gbps / min(stored or 1, 1)))
    seconds = (best.ms / 1e3 - waves.FITTED.launch_seconds) * (1 if is_f32 else matmul.passes)
    return "matrix" if best.bound != "DRAM" else "DRAM", seconds

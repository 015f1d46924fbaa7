"""The rates at which a TPU or a GPU runs the ops outside kernels, and the time that a matmul takes.

- A fusion on a TPU takes a launch, plus the p-norm of the times of the matrix unit, the vector unit and HBM.
- A fusion on a GPU takes a launch, plus the time of its busiest unit. Its matmul is timed by `smalti.gpu`.
- A matmul is padded to the matrix unit's tiles. Precision "high" takes 3 passes, "highest" 6, and int32 10.
- Operands that are too large for VMEM are read again for each tile of the result.
- A sort, a top-k or a cumulative sum moves elements at half the vector unit's peak rate.
- A gather or a scatter takes 16 cycles for each row, one row after another.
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
from smalti_passes.cost_annotate.program.counts import MatmulShape


@dataclasses.dataclass(frozen=True)
class ProgramParameters:
    """The parameters that are fitted to timings of programs on TPUs. All chips share them.

    Attributes:
        launch_seconds: The time to launch one fusion.
        hbm_efficiency, vector_efficiency: The share of their peak rates that HBM and the vector unit (VPU) sustain.
        matrix_efficiency, shared_efficiency: The same for the matrix units (MXUs), on a chip with one device and with
            two.
        overlap: The p of the p-norm that combines the times of a fusion's units. At 1 they do not overlap at all.
        tile_bytes: The VMEM that a bf16 matmul takes for each element of a result tile, if other ops are fused with it.
        collective_seconds: The time to start one collective.
        shared_collective_seconds: The same on a chip whose devices share its links.
        network_efficiency: The share of the data-centre network's rate that a collective reaches.
        network_hop_seconds: The latency of each hop from one slice to the next.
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


FITTED = ProgramParameters(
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
"""The result of `benchmarks/calibrate_programs.py`."""

LAUNCH = "launch"
"""The bound under which XLA's time to launch fusions counts."""
REREADING = "rereading"
"""The HBM time of the operands that a matmul reads more than once. It slows a fusion, but no bound reports it."""

# These are assumed, since the published timings do not determine them.
_ROW_CYCLES = 16
_BARE_TILE_BYTES = 6  # A sum in f32, and the result in bf16.
_RAMP_SHARE = _SHUFFLE_SHARE = 0.5
_SPECIAL_FUNCTION_UNITS = 16
_GPU_DRAM_EFFICIENCY, _GPU_ATTENTION_EFFICIENCY, _GPU_SHUFFLES = 0.9, 0.6, 4


@dataclasses.dataclass(frozen=True)
class MachineRates:
    """The sustained rates of one device, per second, and its fixed delays.

    Attributes:
        row_seconds: The time to address one row of a gather or a scatter.
        ramp_seconds: The longest that a matmul waits for its first tiles and its last results.
        tile_side, fused_tile_side: The side of the largest square result tile that fits in VMEM, for a matmul by itself
            and for one with other ops fused in.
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
        """The TPU, or None for a GPU."""
        return self.system.chip if isinstance(self.system.chip, Target) else None

    def matmul(self, matmul: MatmulShape, operand_bytes: tuple[float, float], is_bare: bool) -> Mapping[str, float]:
        """Returns how long a matmul keeps each unit busy, apart from reading its operands once.

        Args:
            operand_bytes: The bytes in HBM of one element of each operand.
            is_bare: Whether its fusion needs VMEM for nothing else.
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
        unit, seconds = _tpu_matmul(chip, matmul)
        m, n = matmul.m, matmul.n
        widening = max(sum(operand_bytes) / 4, 1)
        side = (self.tile_side if is_bare else self.fused_tile_side) / math.sqrt(widening)
        # The result is cut into tiles, and each reads its rows of the one operand and its columns of the other.
        height = min(m, max(side, side * side / max(n, 1)))
        width = min(n, side * side / max(height, 1))
        again = (
            m * (n / max(width, 1) - 1) * operand_bytes[0] + n * (m / max(height, 1) - 1) * operand_bytes[1]
        ) * matmul.k
        fits = min(m * operand_bytes[0], n * operand_bytes[1]) * matmul.k <= chip.scoped_vmem_bytes / 2
        rate = (
            self.matrix_rate / chip.bf16_flops_per_second
            if unit == "matrix"
            else self.vector_rate / chip.vector_ops_per_second
        )
        return {unit: seconds / rate, REREADING: 0 if fits else matmul.batch * again / self.hbm_rate}

    def seconds(self, busy: Mapping[str, float], is_cold: bool) -> float:
        """Returns the time of a fusion from that of its units. `is_cold` is for a matmul with nothing prefetched."""
        matrix = busy.get("matrix", 0.0)
        memory = busy.get("HBM", 0.0) + busy.get(REREADING, 0.0)
        vector = max(busy.get("vector", 0.0), busy.get("transcendental", 0.0))
        most = max([memory, *busy.values()])
        if most and self.overlap < math.inf:
            most *= sum((part / most) ** self.overlap for part in (matrix, memory, vector)) ** (1 / self.overlap)
        ramp = min(matrix, memory, self.ramp_seconds) if is_cold else 0.0
        return self.launch_seconds + most + ramp


def machine_for(system: System, parameters: ProgramParameters = FITTED) -> MachineRates:
    """Returns the rates of one device of the system."""
    chip = system.chip
    if not isinstance(chip, Target):
        peaks = Peaks.of(chip)
        return MachineRates(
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
    return MachineRates(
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
def _tpu_matmul(chip: Target, matmul: MatmulShape) -> tuple[str, float]:
    """Returns the faster unit for a matmul on a TPU, and its time there at peak rates.

    One operand is cut into tiles, which take time to push into the MXU. The rows of the other stream through them.
    """

    def padded(size: int, multiple: int) -> int:
        return -(-size // multiple) * multiple

    def streaming(rows: int, columns: int) -> int:
        return max(padded(rows, chip.sublanes), chip.mxu_size // 2) * padded(columns, chip.mxu_size)

    m, k, n, kind = matmul.m, matmul.k, matmul.n, matmul.dtype.removeprefix("u")
    narrow = {"i4": chip.int4_flops_per_second, "i8": chip.int8_flops_per_second, "f8": chip.fp8_flops_per_second}
    rate = max(narrow.get(kind[:2], 0), chip.bf16_flops_per_second)
    # Wide integers are multiplied byte by byte, without the partial products that would only overflow.
    passes = {"i16": 4, "i32": 10, "i64": 36}.get(kind, matmul.passes)
    on_matrix = 2 * matmul.batch * passes * padded(k, chip.mxu_size) * min(streaming(m, n), streaming(n, m)) / rate
    on_vector = 2 * matmul.batch * m * k * n / chip.vector_ops_per_second
    return ("matrix", on_matrix) if on_matrix <= on_vector else ("vector", on_vector)


@functools.lru_cache(1 << 10)
def _gpu_matmul(device: gpu.Device, matmul: MatmulShape, operand_bytes: tuple[float, float]) -> tuple[str, float]:
    """Returns the bound and the time of a matmul on a GPU, with its best blocking and without the launch.

    Operands that are stored in a narrower type load proportionally faster.
    """
    if min(matmul.m, matmul.n, matmul.k) <= 1:
        return "vector", 2 * matmul.batch * matmul.m * matmul.k * matmul.n / (device.simd_tflops * 1e12)
    bits = max(Tensor((), matmul.dtype).bitwidth, 8)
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

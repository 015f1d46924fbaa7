"""How fast a TPU or a GPU does the work of ops outside kernels. Rates are the peak ones, but for a GPU's products."""

import dataclasses
import functools
from collections.abc import Callable

from smalti import gpu
from smalti.cost import Tensor
from smalti.cost.records import Peaks
from smalti.gpu import waves
from smalti.targets import TARGETS, Target
from smalti_passes.cost_annotate.program.counts import Product

_SPECIAL_FUNCTION_UNITS = 16
_GPU_HOP_SECONDS = 1e-6


@dataclasses.dataclass(frozen=True)
class Machine:
    """Rates are for one second. `product` gives how long a matrix product keeps each resource busy."""

    name: str
    hbm_bytes: float
    hbm_rate: float
    matrix_rate: float
    vector_rate: float
    transcendental_rate: float
    link_rate: float
    hop_seconds: float
    product: Callable[[Product], dict[str, float]]
    launch_seconds: float = 0
    chip: Target | None = None
    """None for a GPU."""

    @property
    def peaks(self) -> Peaks:
        return Peaks(self.matrix_rate, self.hbm_rate, self.hbm_bytes)


def machine_for(target: str | Target | gpu.Device) -> Machine:
    if isinstance(target, str):
        target = TARGETS[target] if target in TARGETS else _gpu_named(target)
    if not isinstance(target, Target):
        return _gpu(target)
    return Machine(
        target.name,
        target.hbm_bytes,
        target.hbm_bytes_per_second,
        target.bf16_flops_per_second,
        target.vector_ops_per_second,
        target.transcendentals_per_second,
        target.ici_bytes_per_second,
        target.ici_hop_seconds,
        functools.partial(_tpu_product, target),
        chip=target,
    )


def _gpu_named(name: str) -> gpu.Device:
    try:
        return gpu.get_device(name)
    except ValueError:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join([*TARGETS, *gpu.DEVICES])}") from None


def _tpu_product(chip: Target, product: Product) -> dict[str, float]:
    """One operand is cut into tiles, and the other's rows stream through each. A tile takes a while to push in."""

    def padded(size: int, multiple: int) -> int:
        return -(-size // multiple) * multiple

    def streaming(rows: int, columns: int) -> int:
        return max(padded(rows, chip.sublanes), chip.mxu_size // 2) * padded(columns, chip.mxu_size)

    m, k, n = product.m, product.k, product.n
    narrow = {"i4": chip.int4_flops_per_second, "i8": chip.int8_flops_per_second, "f8": chip.fp8_flops_per_second}
    rate = max(narrow.get(product.dtype.removeprefix("u")[:2], 0), chip.bf16_flops_per_second)
    volume = padded(k, chip.mxu_size) * min(streaming(m, n), streaming(n, m))
    on_matrix = 2 * product.batch * product.passes * volume / rate
    on_vector = 2 * product.batch * m * k * n / chip.vector_ops_per_second
    return {"matrix": on_matrix} if on_matrix <= on_vector else {"vector": on_vector}


def _gpu(device: gpu.Device) -> Machine:
    return Machine(
        device.name,
        device.dram_bytes,
        device.dram_gbps * 1e9,
        device.tensor_tflops * 1e12,
        device.simd_tflops * 1e12 / 2,
        device.sms * _SPECIAL_FUNCTION_UNITS * device.clock_ghz * 1e9,
        device.link_gbps * 1e9 / 2,  # A ring's two directions share what the GPU can send.
        _GPU_HOP_SECONDS,
        functools.partial(_gpu_product, device),
        launch_seconds=waves.FITTED.launch_seconds,
    )


def _gpu_product(device: gpu.Device, product: Product) -> dict[str, float]:
    """In its best blocking. The launch is the fusion's, and so is the first read of each operand."""
    bits = Tensor((), product.dtype).bitwidth
    kind = "bf" if product.dtype == "bf16" else "i" if product.dtype[0] in "iu" and bits <= 32 else "f"
    exact = product.passes > 1 and bits >= 32 and not product.dtype.startswith("tf")
    tensor_cores = not exact and (kind != "i" or bits <= 8)
    matmul = gpu.Matmul(product.m, product.n, product.k, f"{kind}{max(bits, 8)}", product.batch, tensor_cores)
    _, best = gpu.best_blocking(matmul, device)
    seconds = (best.ms / 1e3 - waves.FITTED.launch_seconds) * (1 if exact else product.passes)
    on_vector = 2 * product.batch * product.m * product.k * product.n / (device.simd_tflops * 1e12)
    if min(product.m, product.n, product.k) == 1:
        return {"vector": on_vector}
    return {"matrix" if best.bound != "DRAM" else "HBM": seconds}

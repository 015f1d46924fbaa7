"""The GPUs that the models know. docs/gpu.md gives the source of each figure."""

import dataclasses
import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_DOUBLINGS = {"i8": [(7, 5)], "f8": [(8, 9)], "f4": [(8, 9), (10, 0)]}
"""The compute capabilities at which the rate of a narrow type doubles, from that of 16-bit floats."""


@dataclasses.dataclass(frozen=True)
class Device:
    """One GPU, at its boost clock. Rates are dense, in 10^12 flops and 10^9 bytes a second.

    Attributes:
        capability: CUDA's compute capability.
        tensor_tflops: The tensor cores on 16-bit floats.
        simd_tflops: The CUDA cores on f32, with a multiply-add as two.
        dram_bytes: The memory that the driver reports.
        shared_memory_bytes: The most that one CTA can have.
        f64_tflops: By default half of `simd_tflops`.
        link_gbps: To the switch that joins the GPUs of a node, in one direction.
        node_devices, network_gbps: How many share that switch, and each one's rate to other nodes.
        host_gbps: To the host's memory, in one direction.
        is_timed: Whether the models are fitted to timings of this GPU.
    """

    name: str
    capability: tuple[int, int]
    sms: int
    clock_ghz: float
    tensor_tflops: float
    simd_tflops: float
    dram_gbps: float
    l2_bytes: int
    shared_memory_bytes: int
    dram_bytes: float = float("inf")
    f64_tflops: float | None = None
    link_gbps: float = 16
    warps_per_sm: int = 64
    node_devices: int = 8
    network_gbps: float = 50
    host_gbps: float = 32
    is_timed: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and name != "is_timed" and not value > 0:
                raise ValueError(f"{self.name}: {name} must be positive, not {value}")
        if not isinstance(self.capability, tuple) or len(self.capability) != 2:
            raise ValueError(f"{self.name}: the capability is a pair such as (8, 0), not {self.capability!r}")

    def peak_tflops(self, dtype: str) -> float:
        """Returns the peak rate of a matmul. From capability 8 on, f32 goes through the tensor cores as TF32."""
        if dtype == "f64":
            return self.f64_tflops or self.simd_tflops / 2
        if dtype in ("f32", "i32"):
            return self.tensor_tflops / 2 if self.capability >= (8, 0) else self.simd_tflops
        return self.tensor_tflops * 2 ** sum(self.capability >= since for since in _DOUBLINGS.get(dtype, ()))


_HOPPER = (9, 0), 132, 1.98, 989, 67
DEVICES = {
    device.name: device
    for device in (
        Device("v100", (7, 0), 80, 1.53, 125, 15.7, 900, 6 * MIB, 96 * KIB, 32 * GIB, None, 150, host_gbps=16),
        Device("t4", (7, 5), 40, 1.59, 65, 8.1, 320, 4 * MIB, 64 * KIB, 15 * GIB, 0.254, 16, 32, host_gbps=16),
        Device("a100", (8, 0), 108, 1.41, 312, 19.5, 2039, 40 * MIB, 163 * KIB, 80 * GIB, 19.5, 300),
        Device("h100", *_HOPPER, 3350, 50 * MIB, 227 * KIB, 81559 * MIB, 67, 450, host_gbps=64, is_timed=True),
        Device("h200", *_HOPPER, 4800, 50 * MIB, 227 * KIB, 143771 * MIB, 67, 450, host_gbps=64),
        Device(
            "b200", (10, 0), 148, 1.965, 2250, 74, 8000, 126 * MIB, 227 * KIB, 183359 * MIB, None, 900, host_gbps=64
        ),
    )
}
"""By name."""
DEFAULT_DEVICE = "h100"


def get_device(device: str | Device = DEFAULT_DEVICE) -> Device:
    """Returns the GPU with this name, which can be the driver's: "NVIDIA A100-SXM4-80GB" is the a100."""
    if isinstance(device, Device):
        return device
    words = re.findall(r"[a-z0-9]+", device.lower()) if isinstance(device, str) else []
    found = next((DEVICES[word] for word in words if word in DEVICES), None)
    if found is None:
        raise ValueError(f"unknown GPU {device!r}; pass one of {', '.join(DEVICES)}, or a smalti.gpu.Device")
    if other := [word for word in words if word != found.name and not _describes(word, found)]:
        known = f"the {found.name} is the model with {found.dram_bytes / GIB:.0f} GiB, and SXM where there is one"
        raise ValueError(f"unknown GPU {device!r}: {known}, and not the {' '.join(other)}; pass a smalti.gpu.Device")
    return found


def _describes(word: str, device: Device) -> bool:
    """Returns whether a word of a driver's name for a GPU fits this device."""
    if size := re.fullmatch(r"(\d+)gb", word):
        return abs(int(size[1]) * 1e9 / device.dram_bytes - 1) < 0.1
    return bool(re.fullmatch(r"nvidia|tesla|sxm\d*|hbm\d\w*", word))

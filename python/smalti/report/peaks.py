"""A target's peak rates, and how near a cost comes to them."""

import dataclasses

from smalti import gpu
from smalti.cost import Cost
from smalti.targets import TARGETS


@dataclasses.dataclass(frozen=True)
class Peaks:
    flops_per_second: float
    """On 16-bit matrices."""
    bytes_per_second: float
    hbm_bytes: float

    def flops_share(self, cost: Cost) -> float:
        return cost.flops / (self.flops_per_second * cost.seconds) if cost.seconds else 0.0

    def bandwidth_share(self, cost: Cost) -> float:
        return cost.bytes_accessed / (self.bytes_per_second * cost.seconds) if cost.seconds else 0.0


def peaks_of(target: str) -> Peaks:
    if chip := TARGETS.get(target):
        return Peaks(chip.bf16_flops_per_second, chip.hbm_bytes_per_second, chip.hbm_bytes)
    device = gpu.get_device(target)
    return Peaks(device.tensor_tflops * 1e12, device.dram_gbps * 1e9, device.dram_bytes)

"""The peak rates that an estimate is measured against."""

from smalti import gpu
from smalti.cost.records import Estimate, Peaks
from smalti.targets import TARGETS


def peaks_for(estimate: Estimate) -> Peaks:
    """An estimate that was stored without them goes by its target's name."""
    if estimate.peaks.flops_per_second:
        return estimate.peaks
    if chip := TARGETS.get(estimate.target):
        return Peaks.of(chip)
    device = gpu.get_device(estimate.target)
    return Peaks(device.tensor_tflops * 1e12, device.dram_gbps * 1e9, device.dram_bytes)

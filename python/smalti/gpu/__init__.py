"""Analytic models of a tiled matmul on NVIDIA GPUs. They need neither torch, Triton, JAX nor a GPU."""

from smalti.gpu.autotuning import early_config_prune, estimate_matmul_time, matmul_breakdown
from smalti.gpu.records import Blocking, Breakdown, Config, Matmul
from smalti.gpu.selection import best_blocking
from smalti.targets.gpus import DEFAULT_DEVICE, DEVICES, Device, get_device

__all__ = [
    "DEFAULT_DEVICE",
    "DEVICES",
    "Blocking",
    "Breakdown",
    "Config",
    "Device",
    "Matmul",
    "best_blocking",
    "early_config_prune",
    "estimate_matmul_time",
    "get_device",
    "matmul_breakdown",
]

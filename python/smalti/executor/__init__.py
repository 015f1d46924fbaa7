"""Runs Mosaic kernels without a TPU, from any stage of the pipeline. Importing this does not import JAX."""

from smalti.executor.errors import ExecutorWarning, KernelError, Unsupported
from smalti.executor.meanings import EFFECTS, MEANINGS
from smalti.executor.signatures import kernel_signature
from smalti.executor.verifying import VerifyExecution

__all__ = [
    "EFFECTS",
    "MEANINGS",
    "ExecutorWarning",
    "KernelError",
    "Unsupported",
    "VerifyExecution",
    "kernel_signature",
]

"""Runs Mosaic kernels without a TPU, from any stage of the pipeline. Importing this does not import JAX.

A run has three steps. `program.py` decodes the IR into plain Python. `kernel.py` binds it to the arrays of its call,
and `analysis.py` proves what needs no check. A machine then runs it: `eager.py` on NumPy, `compiled/` as a JAX program,
or `checked/` on NumPy with every check. All three apply the same op semantics, from `semantics/`.
"""

from smalti.executor import semantics  # noqa: F401
from smalti.executor.errors import ExecutorWarning, KernelError, Unsupported
from smalti.executor.signatures import kernel_signature
from smalti.executor.tables import EFFECTS, MEANINGS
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

"""What each op does, written once for every mode of the executor."""

from smalti.executor.meanings import arithmetic, control, matmuls, memory, random, vectors, vregs  # noqa: F401
from smalti.executor.meanings.table import EFFECTS, MEANINGS

__all__ = ["EFFECTS", "MEANINGS"]

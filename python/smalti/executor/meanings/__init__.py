"""What each op does, written once for every mode of the executor."""

from smalti.executor.meanings import arithmetic, control, memory, products, random, vectors, vregs  # noqa: F401
from smalti.executor.meanings.table import EFFECTS, MEANINGS

__all__ = ["EFFECTS", "MEANINGS"]

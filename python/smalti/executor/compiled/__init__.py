"""Defines the compiled mode, which traces a kernel as an ordinary JAX program. Importing this imports JAX."""

from smalti.executor.compiled.arrays import JAX
from smalti.executor.compiled.running import run_compiled

__all__ = ["JAX", "run_compiled"]

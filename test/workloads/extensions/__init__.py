"""Compares each extension to Pallas with plain JAX, over its parameters, types and edge values.

PYTHONPATH=test python -m workloads.extensions --pipeline legalize-mosaic
"""

from workloads.extensions import arithmetic, indexing, movement, refs  # noqa: F401
from workloads.extensions.sweeping import CASES

__all__ = ["CASES"]

"""Cost records, and reading them from annotated IR. Importing this package does not import JAX."""

from smalti.cost.annotations import (
    read_cost,
    read_estimate,
    read_kernel_cost,
    write_cost,
    write_estimate,
    write_kernel_cost,
)
from smalti.cost.records import BOUNDS, Buffer, Cost, Estimate, KernelCost, LineCost, Unknown

__all__ = [
    "BOUNDS",
    "Buffer",
    "Cost",
    "Estimate",
    "KernelCost",
    "LineCost",
    "Unknown",
    "read_cost",
    "read_estimate",
    "read_kernel_cost",
    "write_cost",
    "write_estimate",
    "write_kernel_cost",
]

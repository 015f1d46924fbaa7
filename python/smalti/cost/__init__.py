"""Cost records, and reading them from annotated IR. JAX is imported only for the functions that lower a program."""

import importlib
from typing import TYPE_CHECKING, Any

from smalti.cost.annotations import (
    read_cost,
    read_estimate,
    read_kernel_cost,
    write_cost,
    write_estimate,
    write_kernel_cost,
)
from smalti.cost.records import (
    BOUNDS,
    Advice,
    Buffer,
    Cost,
    CostWarning,
    Estimate,
    KernelCost,
    LineCost,
    Live,
    Peaks,
    RooflineResult,
    Span,
    Timeline,
    Unknown,
)
from smalti.cost.rules import COST_RULES, OpInfo, Tensor

if TYPE_CHECKING:
    from smalti.frontend.estimate import estimate, estimate_cost
    from smalti.frontend.roofline import roofline, roofline_and_grad

__all__ = [
    "BOUNDS",
    "COST_RULES",
    "Advice",
    "Buffer",
    "Cost",
    "CostWarning",
    "Estimate",
    "KernelCost",
    "LineCost",
    "Live",
    "OpInfo",
    "Peaks",
    "RooflineResult",
    "Span",
    "Tensor",
    "Timeline",
    "Unknown",
    "estimate",
    "estimate_cost",
    "read_cost",
    "read_estimate",
    "read_kernel_cost",
    "roofline",
    "roofline_and_grad",
    "write_cost",
    "write_estimate",
    "write_kernel_cost",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "roofline" if name.startswith("roofline") else "estimate"
    return getattr(importlib.import_module(f"smalti.frontend.{home}"), name)

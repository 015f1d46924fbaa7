"""Cost records, and functions that read them from annotated IR. Only `estimate` and the like import JAX."""

from collections.abc import Callable
from typing import Any

from smalti.cost import lazy_names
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
    PHASES,
    Advice,
    Buffer,
    Collective,
    Cost,
    CostWarning,
    Estimate,
    InstructionCost,
    KernelCost,
    LineCost,
    Live,
    Peaks,
    RooflineResult,
    Unknown,
)
from smalti.cost.rules import COST_RULES, OpInfo, Tensor
from smalti.cost.timelines import Span, Timeline

__all__ = [
    "BOUNDS",
    "COST_RULES",
    "PHASES",
    "Advice",
    "Buffer",
    "Collective",
    "Cost",
    "CostWarning",
    "Estimate",
    "InstructionCost",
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


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in lazy_names.FRONT_END:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return lazy_names.resolve(name)

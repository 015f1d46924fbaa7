"""A kernel's function: which one of a module it is, its grid, and what each of its arguments is."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import check_kernel
from smalti.framework.kernels import KERNEL_ATTRIBUTES
from smalti.framework.values import case_of


class BlockSpec(NamedTuple):
    """How the kernel sees an input or an output.

    Attributes:
        is_blocked: Whether it sees a block of the array in each step, and not the whole.
        index_map: The function that gives the block's index. None if that is always zero.
        padding: Where the index map gives elements and not blocks, the padding before and after each axis.
        is_synchronous: Whether it has one buffer, so that the kernel waits while a block is copied.
        is_revisited: Whether an output's blocks are read back.
    """

    is_blocked: bool = False
    index_map: ir.Operation | None = None
    padding: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    is_synchronous: bool = False
    is_revisited: bool = False


class Kernel:
    """Its arguments are its indices in the grid, its scalar prefetch, its inputs and outputs, and its scratch.

    Attributes:
        grid: None for each axis whose size is an operand of the call.
        semantics: Of each axis, such as "parallel" or "arbitrary".
        prefetched, blocked, scratch: The positions of those arguments.
        block_specs: One for each input and output.
    """

    def __init__(self, function: ir.Operation) -> None:
        """Raises PassError if the function's attributes do not fit its arguments."""
        counts, attributes = check_kernel(function), function.attributes
        self.function, self.name, self.grid = function, str(attributes["sym_name"].value), counts.grid
        given = [case_of(kind) for kind in attributes.get("dimension_semantics", ())]
        self.semantics = (*given, *["arbitrary"] * len(self.grid))[: len(self.grid)]
        self.blocked = range(counts.total)[counts.windows]
        self.prefetched = range(len(self.grid), counts.windows.start)
        self.scratch = range(counts.windows.stop, counts.total)
        self.functions = functions_of(function.parent)
        params = attributes.get("window_params")
        self.block_specs = (
            [_window(own, self.functions) for own in params] if params else [BlockSpec()] * len(self.blocked)
        )

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.grid) if size is None]


def _window(params: ir.DictAttr, functions: Mapping[str, ir.Operation]) -> BlockSpec:
    given = {entry.name: entry.attr for entry in params}
    index_map, padding = given.get("transform_indices"), None
    if "window_kind" in given:
        lists = re.findall(r"\[([^]]*)\]", str(given["window_kind"]))
        low, high = (tuple(map(int, re.findall(r"-?\d+", sizes))) for sizes in lists)
        padding = low, high
    return BlockSpec(
        "window_bounds" in given,
        functions[index_map.value] if isinstance(index_map, ir.FlatSymbolRefAttr) else None,
        padding,
        case_of(given.get("pipeline_mode", "")) == "synchronous",
        case_of(given.get("revisit_mode", "")) == "any",
    )


def functions_of(module: ir.Operation) -> dict[str, ir.Operation]:
    """Those that have a body, by name."""
    ops = (op.operation for op in module.regions[0].blocks[0])
    return {op.attributes["sym_name"].value: op for op in ops if op.name == "func.func" and len(op.regions[0].blocks)}


def location_of(module: ir.Operation) -> ir.Location:
    """Returns where the kernel is in the user's source: its first function's location."""
    return next((function.location for function in functions_of(module).values()), module.location)


def kernels_of(module: ir.Operation) -> list[ir.Operation]:
    """The functions that have a kernel's attributes, or else those that take a memref."""
    functions = functions_of(module).values()
    marked = [op for op in functions if any(mark in op.attributes for mark in KERNEL_ATTRIBUTES)]
    return marked or [op for op in functions if "memref" in str(op.attributes["function_type"])]


def kernel_of(module: ir.Operation) -> ir.Operation | None:
    """The function that is most like a kernel, for a module that should hold one. The back end goes by the core."""
    kernels = kernels_of(module)

    def unlikeness(op: ir.Operation) -> tuple[bool, ...]:
        has_results = bool(ir.FunctionType(op.attributes["function_type"].value).results)
        return "tpu.core_type" not in op.attributes, op not in kernels, has_results

    return min(functions_of(module).values(), key=unlikeness, default=None)

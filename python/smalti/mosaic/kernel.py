"""Finds a module's kernel, and reads its grid and what each of its arguments is."""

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
    """A kernel's function, with its grid.

    Its arguments are its indices in the grid, its scalar prefetch, its inputs and outputs, and its scratch.

    Attributes:
        grid: The size of each axis, or None where that is an operand of the call.
        semantics: The kind of each axis, such as "parallel" or "arbitrary".
        prefetched, blocked, scratch: The positions of those arguments.
        block_specs: One for each input and output.
    """

    def __init__(self, function: ir.Operation) -> None:
        """Raises PassError if the function's attributes do not fit its arguments."""
        counts = check_kernel(function)
        attributes = function.attributes
        self.function = function
        self.name = str(attributes["sym_name"].value)
        self.grid = counts.grid
        given = [case_of(kind) for kind in attributes.get("dimension_semantics", ())]
        self.semantics = (*given, *["arbitrary"] * len(self.grid))[: len(self.grid)]
        self.blocked = range(counts.total)[counts.windows]
        self.prefetched = range(len(self.grid), counts.windows.start)
        self.scratch = range(counts.windows.stop, counts.total)
        self.functions = functions_of(function.parent)
        params = attributes.get("window_params")
        self.block_specs = (
            [_block_spec(own, self.functions) for own in params] if params else [BlockSpec()] * len(self.blocked)
        )

    @property
    def dynamic_axes(self) -> list[int]:
        """The axes of the grid whose sizes are operands of the call."""
        return [axis for axis, size in enumerate(self.grid) if size is None]


def _block_spec(params: ir.DictAttr, functions: Mapping[str, ir.Operation]) -> BlockSpec:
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
    """Returns the module's functions that have a body, by name."""
    ops = (op.operation for op in module.regions[0].blocks[0])
    return {op.attributes["sym_name"].value: op for op in ops if op.name == "func.func" and len(op.regions[0].blocks)}


def location_of(module: ir.Operation) -> ir.Location:
    """Returns where the kernel is in the user's source: its first function's location."""
    return next((function.location for function in functions_of(module).values()), module.location)


def kernels_of(module: ir.Operation) -> list[ir.Operation]:
    """Returns the functions that have a kernel's attributes, or else those that take a memref."""
    functions = functions_of(module).values()
    marked = [op for op in functions if any(mark in op.attributes for mark in KERNEL_ATTRIBUTES)]
    return marked or [op for op in functions if "memref" in str(op.attributes["function_type"])]


def kernel_of(module: ir.Operation) -> ir.Operation | None:
    """Returns the function that is most like a kernel. As in Google's compiler, one that names its core wins."""
    kernels = kernels_of(module)

    def rank(op: ir.Operation) -> tuple[bool, ...]:
        has_results = bool(ir.FunctionType(op.attributes["function_type"].value).results)
        return "tpu.core_type" not in op.attributes, op not in kernels, has_results

    return min(functions_of(module).values(), key=rank, default=None)

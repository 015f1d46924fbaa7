"""Describes a kernel together with its call, and the outcome of rewriting it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from smalti.layout import LOWERED
from smalti.mosaic import Graph, Trait, ops_with_any
from smalti.mosaic.analysis import StepValues, written_buffers
from smalti.mosaic.analysis.effects import alias_class
from smalti.mosaic.call_site import CallSite, Shape
from smalti.mosaic.custom_call import is_sparse_core
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.kernel import BlockSpec, Kernel, kernels_of
from smalti.mosaic.refs import VIEWS
from smalti.targets import Target

ACCESSES = ops_with_any(Trait.LOAD, Trait.STORE)
_MOST_VISITS = 1 << 22
_RADIX = 1_000_003
"""Odd, so that no index is lost when a number overflows."""


class NotApplicable(Exception):
    """Raised by a rewrite that cannot be proved safe, or that finds nothing to change. The message says why."""

    def __init__(self, culprit: ir.Operation, reason: str) -> None:
        super().__init__(reason)
        self.location = culprit.location


@dataclasses.dataclass(frozen=True, eq=False)
class BlockedRef:
    """An input or an output of a kernel.

    Attributes:
        number: Its position in `window_params`.
        position: Its index among the call's operands for an input, and among the call's results for an output.
        array: The shape of the whole array, if that is known.
        index_map: The graph of its index map, if it has one.
        block_bytes: The size of one block, with its padding.
    """

    number: int
    argument: Value
    spec: BlockSpec
    is_output: bool
    position: int
    array: Shape | None
    index_map: Graph | None
    grid: tuple[int | None, ...]
    block_bytes: int

    @property
    def name(self) -> str:
        return f"{'output' if self.is_output else 'input'} {self.position}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.argument.type.shape

    @property
    def is_copied(self) -> bool:
        """Whether the grid's pipeline copies it. Otherwise the kernel gets the array itself."""
        return self.argument.type.space in ("vmem", "smem")

    @property
    def indices(self) -> list[Value]:
        """What the index map returns."""
        return self.index_map.body.ops[-1].operands if self.index_map else []

    @functools.cached_property
    def steps(self) -> StepValues:
        """The index map's values in each step."""
        assert self.index_map
        return StepValues(self.index_map, self.grid)

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        """The axes of the grid along which the block can move."""
        return frozenset[int]().union(*(self.steps.axes(index) for index in self.indices))

    @functools.cached_property
    def visits(self) -> np.ndarray | None:
        """For each step in order, a number that stands for its block's index. None if that is not known."""
        grid, number = [size or 0 for size in self.grid], np.zeros((), np.int64)
        if not 0 < math.prod(grid) <= _MOST_VISITS:
            return None
        for index in self.indices:
            if (table := self.steps[index]) is None:
                return None
            number = number * _RADIX + table
        return np.broadcast_to(number, grid).ravel()


class CalledKernel:
    """A kernel's module, with its call and its chip. It describes the IR as it was when this object was made.

    Raises NotApplicable for a kernel that no rewrite can handle.
    """

    def __init__(self, module: ir.Operation, site: CallSite, chip: Target) -> None:
        functions = kernels_of(module)
        if len(functions) != 1 or is_sparse_core(module):
            raise NotApplicable(module, "the module does not hold exactly one kernel, for a TensorCore")
        self.module, self.site, self.chip = module, site, chip
        self.function = functions[0]
        if LOWERED in self.function.attributes or "#tpu.tiled" in str(self.function.attributes["function_type"]):
            raise NotApplicable(self.function, "its layouts are already chosen")
        if any(None in shape for shape in (*(site.operands or ()), *(site.results or ()))):
            raise NotApplicable(self.function, "its arrays have symbolic shapes")
        self.kernel = Kernel(self.function)
        self.grid = self.kernel.grid

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.function)

    @functools.cached_property
    def written(self) -> set[Value]:
        """The buffers that the kernel can change. If it writes to a ref that is chosen at run time, all of them."""
        written = written_buffers(self.graph)
        is_chosen = any(alias_class(buffer) is None for buffer in written)
        return written | {one for one in self.graph.body.arguments if one.type.space} if is_chosen else written

    @functools.cached_property
    def refs(self) -> list[BlockedRef]:
        """The inputs and outputs. Without the call's shapes, the outputs start at the first ref that is written."""
        kernel, site = self.kernel, self.site
        arguments = [self.graph.body.arguments[position] for position in kernel.blocked]
        skipped = len(kernel.dynamic_axes) + len(kernel.prefetched)
        if site.operands is None or site.results is None:
            inputs = next((at for at, one in enumerate(arguments) if one in self.written), len(arguments))
            arrays: Sequence[Shape | None] = [None] * len(arguments)
        else:
            inputs, arrays = len(site.operands) - skipped, (*site.operands[skipped:], *site.results)
        if len(arrays) != len(arguments):
            raise NotApplicable(
                self.function, f"it has {len(arguments)} inputs and outputs, and its call {len(arrays)}"
            )
        maps = [spec.index_map for spec in kernel.block_specs if spec.index_map]
        graphs = {function: Graph(function) for function in maps}
        return [
            BlockedRef(
                number,
                argument,
                spec,
                number >= inputs,
                number - inputs if number >= inputs else skipped + number,
                array,
                graphs[spec.index_map] if spec.index_map else None,
                self.grid,
                argument.type.stored_bytes(self.chip),
            )
            for number, (argument, spec, array) in enumerate(zip(arguments, kernel.block_specs, arrays, strict=True))
        ]

    @property
    def is_split(self) -> bool:
        """Whether the chip's cores divide the first axis between them."""
        return self.chip.cores > 1 and self.kernel.semantics[:1] == ("parallel",) and self.grid[0] != 1

    @property
    def index_maps(self) -> list[Graph]:
        """The graph of each index map, once."""
        return list(dict.fromkeys(ref.index_map for ref in self.refs if ref.index_map))

    @property
    def scratch(self) -> list[Value]:
        return [self.graph.body.arguments[position] for position in self.kernel.scratch]

    def alias_of(self, ref: BlockedRef) -> BlockedRef | None:
        """Returns the output that shares an input's array, or the input that shares an output's."""
        own, other = (1, 0) if ref.is_output else (0, 1)
        positions = [pair[other] for pair in self.site.aliases if pair[own] == ref.position]
        return next((one for one in self.refs if one.is_output != ref.is_output and one.position in positions), None)

    def copy(self) -> "CalledKernel":
        return CalledKernel(self.module.clone(ip=False).operation, self.site, self.chip)

    def edited(self) -> "CalledKernel":
        """Finishes an edit, and returns the description of the kernel as it is now."""
        arguments = self.function.regions[0].blocks[0].arguments
        signature = ir.FunctionType.get([argument.type for argument in arguments], [])
        self.function.attributes["function_type"] = ir.TypeAttr.get(signature)
        return CalledKernel(self.module, self.site, self.chip)


class Rewrite(NamedTuple):
    """A rewritten copy of a kernel.

    Attributes:
        change: What was done, as in "reordered the grid's axes to (1, 0)".
        recipe: How to make the same change in the Pallas source.
        location: Where in that source.
    """

    kernel: CalledKernel
    change: str
    recipe: str
    location: ir.Location


def users_of(memref: Value) -> list[Op]:
    """Returns the ops other than views that take the memref or a view of it."""
    users = (user for user, _ in memref.uses)
    return [op for user in users for op in (users_of(user.result) if user.name in VIEWS else [user])]


def listed(names: Sequence[str]) -> str:
    """Returns "a, b and c"."""
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"

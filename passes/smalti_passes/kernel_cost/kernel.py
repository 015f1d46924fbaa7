"""A Mosaic kernel's signature: its grid, and what each argument is."""

import dataclasses
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.framework import PassError, check_kernel, walk
from smalti.framework.kernels import functions_of, kernel_of
from smalti_passes.kernel_cost.shapes import buffer_of

# For each op that writes to memory, which operand it writes to.
WRITES = {
    "tpu.vector_store": 1,
    "tpu.vector_store_idx": 1,
    "tpu.store": 1,
    "tpu.strided_store": 1,
    "tpu.shuffled_store": 1,
    "vector.store": 1,
    "memref.store": 1,
}


@dataclasses.dataclass(frozen=True)
class Window:
    """An input or an output, of which the kernel sees one block in each step.

    Attributes:
        position: Among the call's operands for an input, and among its results for an output.
        index_map: None where the block is the whole array.
        array_shape: None where only the kernel is known, and not its call.
        element_indexed: Whether the index map gives elements and not blocks.
        synchronous: Whether it has one buffer, so that the kernel waits while a block is copied.
    """

    argument: ir.BlockArgument
    is_output: bool
    position: int
    index_map: ir.Operation | None
    array_shape: tuple[int, ...] | None
    element_indexed: bool
    synchronous: bool


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`bounds` has None for each axis whose size is an operand of the call."""

    function: ir.Operation
    bounds: tuple[int | None, ...]
    parallel: tuple[bool, ...]
    prefetched: tuple[ir.BlockArgument, ...]
    windows: tuple[Window, ...]
    scratch: tuple[ir.BlockArgument, ...]

    @property
    def name(self) -> str:
        return str(self.function.attributes["sym_name"].value)

    @property
    def body(self) -> ir.Block:
        return self.function.regions[0].blocks[0]

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, bound in enumerate(self.bounds) if bound is None]


def dma_ends(dma: ir.Operation) -> tuple[ir.Value, ir.Value]:
    """The source and the target of a `tpu.enqueue_dma`."""
    return dma.opview.source, dma.opview.target


def read_kernel(
    module: ir.Operation, operand_types: Sequence[ir.Type] | None, result_types: Sequence[ir.Type] | None
) -> Kernel:
    """Without the call's types, a window counts as an output if the kernel writes to it."""
    if (function := kernel_of(module)) is None:
        raise PassError(module, "the module has no function to cost")
    counts = check_kernel(function)
    attributes, arguments = function.attributes, list(function.regions[0].blocks[0].arguments)
    bounds, refs = counts.grid, arguments[counts.windows]
    semantics = list(attributes.get("dimension_semantics", ()))
    parallel = tuple(axis < len(semantics) and "parallel" in str(semantics[axis]) for axis in range(len(bounds)))
    params = list(attributes.get("window_params", [{}] * len(refs)))

    skipped = bounds.count(None) + counts.prefetched
    written = _written_buffers(function) if operand_types is None else set()
    functions, windows = functions_of(module), list[Window]()
    for index, (argument, entry) in enumerate(zip(refs, params, strict=True)):
        is_output = argument in written if operand_types is None else skipped + index >= len(operand_types)
        position = sum(window.is_output for window in windows) if is_output else skipped + index
        types = result_types if is_output else operand_types
        index_map = entry["transform_indices"] if "transform_indices" in entry else None  # noqa: SIM401
        name = index_map.value if isinstance(index_map, ir.FlatSymbolRefAttr) else None
        if isinstance(argument.type, ir.MemRefType):
            window = Window(
                argument,
                is_output,
                position,
                index_map=functions[name] if name else None,
                array_shape=tuple(types[position].shape) if types and position < len(types) else None,
                element_indexed="window_kind" in entry,
                synchronous="pipeline_mode" in entry and "synchronous" in str(entry["pipeline_mode"]),
            )
            windows.append(window)
    prefetched = tuple(arguments[len(bounds) : counts.windows.start])
    return Kernel(function, bounds, parallel, prefetched, tuple(windows), tuple(arguments[counts.windows.stop :]))


def _written_buffers(function: ir.Operation) -> set[ir.Value]:
    written = set()
    for op in walk(function):
        if op.name in WRITES:
            written.add(buffer_of(op.operands[WRITES[op.name]]))
        elif op.name == "tpu.enqueue_dma":
            written.add(buffer_of(dma_ends(op)[1]))
    return written

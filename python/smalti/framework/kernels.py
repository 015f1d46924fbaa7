"""Checks the arguments and attributes of a kernel's function, which MLIR's verifier does not."""

from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework.diagnostics import PassError

KERNEL_ATTRIBUTES = {
    "iteration_bounds": (ir.DenseI64ArrayAttr, "an array<i64: ...>"),
    "dimension_semantics": (ir.ArrayAttr, "a list"),
    "scalar_prefetch": (ir.IntegerAttr, "an integer"),
    "scratch_operands": (ir.IntegerAttr, "an integer"),
    "window_params": (ir.ArrayAttr, "a list of dictionaries"),
}


class Arguments(NamedTuple):
    """Counts a kernel's arguments: its grid indices, scalar prefetch, inputs and outputs, and scratch, in that order.

    `grid` has None for each axis whose size is an operand of the call.
    """

    grid: tuple[int | None, ...]
    prefetched: int
    scratch: int
    total: int

    @property
    def windows(self) -> slice:
        """The positions of the inputs and outputs, each of which has an entry in `window_params`."""
        return slice(len(self.grid) + self.prefetched, self.total - self.scratch)


def arguments_of(function: ir.Operation) -> Arguments:
    """Counts a kernel's arguments. Raises PassError if its attributes are malformed, or count more than it has."""
    attributes = function.attributes
    for name, (kind, description) in KERNEL_ATTRIBUTES.items():
        if name in attributes and not isinstance(attributes[name], kind):
            raise PassError(function, f"{name} must be {description}")
    grid = tuple(
        None if ir.ShapedType.is_dynamic_size(size) else size for size in attributes.get("iteration_bounds", ())
    )
    prefetched, scratch = (
        attributes[name].value if name in attributes else 0 for name in ("scalar_prefetch", "scratch_operands")
    )
    if min(prefetched, scratch, *filter(None, grid)) < 0:
        raise PassError(function, "iteration_bounds, scalar_prefetch and scratch_operands cannot be negative")
    found = Arguments(grid, prefetched, scratch, len(attributes["function_type"].value.inputs))
    if found.windows.start > found.windows.stop:
        raise PassError(function, "the kernel has too few arguments for its grid, scalar prefetch and scratch")
    return found


def check_kernel(function: ir.Operation) -> Arguments:
    """Counts a kernel's arguments, and raises PassError unless its grid and `window_params` fit their types."""
    counts = arguments_of(function)
    attributes = function.attributes
    arguments = attributes["function_type"].value.inputs
    rank = len(counts.grid)
    if not all(isinstance(argument, ir.IntegerType | ir.IndexType) for argument in arguments[:rank]):
        raise PassError(function, f"the kernel's first {rank} arguments must be its indices in the grid")
    for argument in arguments:
        if isinstance(argument, ir.RankedTensorType | ir.UnrankedTensorType | ir.UnrankedMemRefType):
            raise PassError(function, f"a kernel takes its arrays as ranked memrefs, not as a {argument}")
        if isinstance(argument, ir.MemRefType) and not argument.has_static_shape and "vmem" in str(argument):
            raise PassError(function, f"a block in VMEM needs a static shape, and {argument} has none")
    if "window_params" in attributes:
        specs = list(attributes["window_params"])
        refs = arguments[counts.windows]
        if len(specs) != len(refs):
            raise PassError(function, f"window_params has {len(specs)} entries for {len(refs)} inputs and outputs")
        for spec, argument in zip(specs, refs, strict=True):
            _check_block_spec(function, spec, argument)
    return counts


def _is_always_zero(index_map: ir.Attribute) -> bool:
    """Returns whether an index map is a constant 0, as Pallas writes it for `core_map`'s operands in VMEM or SMEM."""
    return isinstance(index_map, ir.AffineMapAttr) and all(str(result) == "0" for result in index_map.value.results)


def _check_block_spec(function: ir.Operation, spec: ir.Attribute, argument: ir.Type) -> None:
    if not isinstance(spec, ir.DictAttr) or not isinstance(argument, ir.MemRefType):
        raise PassError(function, "each of window_params must be a dictionary, and be for a memref")
    if "window_bounds" in spec:
        bounds = spec["window_bounds"]
        if not isinstance(bounds, ir.DenseI64ArrayAttr) or len(bounds) != argument.rank or min(bounds, default=1) == 0:
            raise PassError(function, f"window_bounds = {bounds} is not the shape of a block for {argument}")
    if "transform_indices" in spec and not _is_always_zero(spec["transform_indices"]):
        name = spec["transform_indices"]
        symbols = ir.SymbolTable(function.parent)
        known = isinstance(name, ir.FlatSymbolRefAttr) and name.value in symbols
        if not known or not any(len(region.blocks) for region in symbols[name.value].regions):
            raise PassError(function, f"the index map {name} is not in the module")

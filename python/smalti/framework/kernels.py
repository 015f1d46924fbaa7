"""What MLIR's verifier leaves unchecked in a kernel's function."""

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
    """A kernel takes its indices in the grid, its scalar prefetch, its inputs and outputs, and its scratch.

    `grid` has None for each axis whose size is an operand of the call.
    """

    grid: tuple[int | None, ...]
    prefetched: int
    scratch: int
    total: int

    @property
    def windows(self) -> slice:
        """The inputs and outputs."""
        return slice(len(self.grid) + self.prefetched, self.total - self.scratch)


def arguments_of(function: ir.Operation) -> Arguments:
    """Raises PassError if the function's attributes are malformed, or count more arguments than it has."""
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
    """Raises PassError unless the grid, the operand counts and the windows, where given, fit the arguments."""
    attributes, counts = function.attributes, arguments_of(function)
    arguments, bounds = attributes["function_type"].value.inputs, counts.grid
    if not all(isinstance(argument, ir.IntegerType | ir.IndexType) for argument in arguments[: len(bounds)]):
        raise PassError(function, f"the kernel's first {len(bounds)} arguments must be its indices in the grid")
    for argument in arguments:
        if isinstance(argument, ir.RankedTensorType | ir.UnrankedTensorType | ir.UnrankedMemRefType):
            raise PassError(function, f"a kernel takes its arrays as ranked memrefs, not as a {argument}")
        if isinstance(argument, ir.MemRefType) and not argument.has_static_shape and "vmem" in str(argument):
            raise PassError(function, f"a block in VMEM needs a static shape, and {argument} has none")
    if "window_params" in attributes:
        windows, refs = list(attributes["window_params"]), arguments[counts.windows]
        if len(windows) != len(refs):
            raise PassError(function, f"window_params has {len(windows)} entries for {len(refs)} inputs and outputs")
        for window, argument in zip(windows, refs, strict=True):
            _check_window(function, window, argument)
    return counts


def _is_always_zero(index_map: ir.Attribute) -> bool:
    """That is how Pallas spells the window of an operand of `core_map` in VMEM or SMEM."""
    return isinstance(index_map, ir.AffineMapAttr) and all(str(result) == "0" for result in index_map.value.results)


def _check_window(function: ir.Operation, window: ir.Attribute, argument: ir.Type) -> None:
    if not isinstance(window, ir.DictAttr) or not isinstance(argument, ir.MemRefType):
        raise PassError(function, "each of window_params must be a dictionary, and be for a memref")
    if "window_bounds" in window:
        bounds = window["window_bounds"]
        if not isinstance(bounds, ir.DenseI64ArrayAttr) or len(bounds) != argument.rank or min(bounds, default=1) == 0:
            raise PassError(function, f"window_bounds = {bounds} is not the shape of a window for {argument}")
    if "transform_indices" in window and not _is_always_zero(window["transform_indices"]):
        name, symbols = window["transform_indices"], ir.SymbolTable(function.parent)
        known = isinstance(name, ir.FlatSymbolRefAttr) and name.value in symbols
        if not known or not any(len(region.blocks) for region in symbols[name.value].regions):
            raise PassError(function, f"the index map {name} is not in the module")

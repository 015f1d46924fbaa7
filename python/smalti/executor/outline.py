"""What a kernel's module says of it, before the arrays of its call are known."""

from typing import Any

from jaxlib.mlir import ir

from smalti.executor.errors import Unsupported
from smalti.executor.program import DYNAMIC, Decoder, Op
from smalti.framework import CompileError, PassError, check_kernel
from smalti.framework.kernels import functions_of, kernels_of


def _only_entry(module: ir.Operation) -> ir.Operation:
    entries = kernels_of(module)
    entries = [op for op in entries if op.attributes["sym_name"].value == "main"] or entries
    if len(entries) != 1:
        raise Unsupported(module.location, f"the module has {len(entries)} kernels, and only one can be executed")
    return entries[0]


class Outline:
    """A kernel's function, decoded, and what its attributes say about its arguments."""

    def __init__(self, module: ir.Operation, entry: ir.Operation | None = None) -> None:
        entry, self._functions = entry or _only_entry(module), functions_of(module)
        self.entry = entry
        try:
            counts = check_kernel(entry)
        except PassError as error:
            raise CompileError([error.diagnostic]) from None
        self.decoder = Decoder(self._functions)
        self.function = function = self.decoder.op(entry)
        self.body = function.blocks[0]
        self.grid = tuple(DYNAMIC if bound is None else bound for bound in counts.grid)
        self.refs = self.body.arguments[len(self.grid) :]
        self.types = [self.decoder.types[ref] for ref in self.refs]
        if any(type.space is None for type in self.types):
            raise Unsupported(function.location, "a kernel's arguments must be its indices in the grid, then memrefs")
        self.prefetched, self.operand_count = counts.prefetched, len(self.refs) - counts.scratch
        given = function.get("window_params") or [{}] * (self.operand_count - self.prefetched)
        self.window_params: list[dict[str, Any]] = [*[{}] * self.prefetched, *given]

    def index_map(self, number: int) -> Op | None:
        """The function, unless the block's index is always zero."""
        given = self.window_params[number].get("transform_indices")
        if isinstance(given, str):
            function = self.decoder.op(self._functions[given])
            block, arguments = function.blocks[0], len(self.grid) + self.prefetched
            if len(block.arguments) != arguments or len(block.yields) != len(self.types[number].shape):
                raise Unsupported(function.location, f"@{given} does not map the grid to the indices of a block")
            return function
        return None

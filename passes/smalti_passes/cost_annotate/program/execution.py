"""Supplies what a run of a program needs beyond constant folding: its arguments, its kernels, and the remaining ops."""

import functools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from smalti.cost.runs import CompiledModule, RunInputs
from smalti.framework import PassError, walk
from smalti.mosaic.call_site import CallSite
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.kernel.recording import RecordedCall, Recorder
from smalti_passes.cost_annotate.program.count_rules import CONSTANTS
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.folding import Array, NoValue, dtype_of, evaluate
from smalti_passes.cost_annotate.program.graph import HloNode, HloValue
from smalti_passes.cost_annotate.program.kernels import Kernels

MAX_BYTES = 8 << 30
"""The most that a run may hold. It keeps every value, since a later cost may depend on it."""


class Execution:
    """One run of a program. `names` has its arguments in order."""

    def __init__(
        self, inputs: RunInputs, names: Mapping[HloValue, str], devices: int, kernels: Kernels, assumptions: Assumptions
    ) -> None:
        self._inputs, self._names, self._devices = inputs, names, devices
        self._kernels, self._assumptions = kernels, assumptions
        self._positions = {value: position for position, value in enumerate(names)}
        self._compiled = functools.cache(self._compile)
        self._recorder = functools.cache(self._make_recorder)
        self._calls: dict[Hashable, dict[int, RecordedCall]] = {}
        self._seeded: list[HloValue] = []
        self._held = 0

    def argument(self, value: HloValue) -> Array:
        """Returns the user's array for an argument of the program, or else seeded values."""
        from smalti.executor.seeding import seeded_array  # The executor is slow to import.

        if (position := self._positions.get(value)) is None:
            raise NoValue
        dtype = dtype_of(value.type)
        if position in self._inputs.arrays:
            return np.asarray(self._inputs.arrays[position]).astype(dtype, copy=False)
        self._hold(value.type.bytes, f"the argument {self._names[value]}", ir.Location.unknown())
        self._seeded.append(value)
        return seeded_array(value.type.shape, dtype, np.random.default_rng(position))

    def evaluate(self, node: HloNode, operands: Sequence[Array]) -> list[Array]:
        """Returns the results of an op, from XLA if it has no folding rule, or raises `NoValue`."""
        if node.name != "stablehlo.broadcast_in_dim":
            self._hold(sum(result.type.bytes for result in node.results), f"'{node.name}'", node.location)
        try:
            return evaluate(node, operands)
        except NoValue:
            if node.counts.kind is FusionKind.LITERAL and not node.operands and node.name not in CONSTANTS:
                return [np.zeros(result.type.shape, dtype_of(result.type)) for result in node.results]  # A new buffer.
            if (compiled := self._compiled(node.op)) is None:
                self._assumptions.note(f"'{node.name}' cannot be run, so what depends on it is unknown", node.op)
                raise
        return compiled(operands)

    def peers(self, kernel: HloNode, device: int) -> list[int]:
        """Returns the devices that must run a kernel together with this one."""
        return list(range(self._devices)) if self._runnable(kernel).needs_all_devices else [device]

    def run_kernel(self, node: HloNode, device: int, operands: dict[int, Sequence[Array]]) -> tuple[RecordedCall, bool]:
        """Runs a kernel once for its peers. Returns what it gave on `device`, and whether others can get otherwise."""
        from smalti.executor import KernelError

        recorder = self._runnable(node)
        differs = recorder.needs_all_devices or recorder.knows_its_device
        key = node, *(operands if differs else ()), *(id(array) for own in operands.values() for array in own)
        if key not in self._calls:
            self._hold(len(operands) * sum(result.type.bytes for result in node.results), "the kernel", node.location)
            try:
                self._calls[key] = recorder.run(operands, self._devices)
            except KernelError as error:
                message = f"the kernel failed in the run{self._seeding(', in which ')}"
                raise PassError(node.location, f"{message}\n{error}") from None
        calls = self._calls[key]
        return calls[device] if differs else next(iter(calls.values())), differs

    def finish(self) -> None:
        """Notes what the costs have come from."""
        if self._seeded:
            self._assumptions.note(self._seeding("the costs are those of a run in which "))

    def _seeding(self, lead: str) -> str:
        """Says which arguments have had seeded values. Integers are named, since tables need real ones."""
        from smalti.executor.seeding import INTEGERS

        if tables := [self._names[value] for value in self._seeded if value.type.dtype.startswith(("i", "u"))]:
            return f"{lead}{', '.join(tables)} had seeded integers below {INTEGERS} in place of real ones"
        return f"{lead}the arguments that are shapes had seeded values" if self._seeded else ""

    def _hold(self, size: int, what: str, where: ir.Location) -> None:
        self._held += size
        if self._held > MAX_BYTES:
            message = f"with {what}, the run is past its limit of {MAX_BYTES >> 30} GiB; run it at smaller sizes"
            raise PassError(where, message)

    def _compile(self, op: ir.Operation) -> CompiledModule | None:
        is_pure = op.name.startswith(("stablehlo.", "chlo.")) and op.name != "stablehlo.custom_call"
        return self._inputs.compile(_as_module(op)) if is_pure else None

    def _runnable(self, node: HloNode) -> Recorder:
        if (recorder := self._recorder(node)) is None:
            raise NoValue
        return recorder

    def _make_recorder(self, node: HloNode) -> Recorder | None:
        from smalti.executor import Unsupported

        reason = "it is for a TPU"
        if found := self._kernels.read(node):
            kernel, read, options = found
            operands, results = (
                [(dtype_of(value.type), value.type.shape) for value in values]
                for values in (node.operands, node.results)
            )
            try:
                return Recorder(read.graph, operands, results, CallSite.of(kernel).aliases, options.chip)
            except Unsupported as error:
                reason = error.diagnostics[0].message
        self._assumptions.note(f"the kernel cannot be run, so what depends on it is unknown: {reason}", node.op)
        return None


def _as_module(op: ir.Operation) -> str:
    """Returns a module whose `main` is a copy of the op, for one device."""
    module = ir.Module.create(ir.Location.unknown())
    types = [[value.type for value in values] for values in (op.operands, op.results)]
    with ir.Location.unknown():
        main = func.FuncOp("main", (types[0], types[1]), ip=ir.InsertionPoint(module.body))
        with ir.InsertionPoint(main.add_entry_block()):
            constants = {use: use.owner.operation.clone().result for use in _captured(op)}
            copy = op.clone().operation
            func.ReturnOp(list(copy.results))
    replacements = dict(zip(op.operands, main.arguments, strict=True)) | constants
    for inner in walk(copy):
        for position, operand in enumerate(inner.operands):
            inner.operands[position] = replacements.get(operand, operand)
    for name in [name for name in copy.attributes if name.startswith(("sdy.", "mhlo.sharding", "smalti."))]:
        del copy.attributes[name]
    return str(module.operation.get_asm(assume_verified=True))


def _captured(op: ir.Operation) -> list[ir.Value]:
    """Returns the constants from outside an op that its regions use."""
    inside = [inner for inner in walk(op) if inner != op]
    used = dict.fromkeys(operand for inner in inside for operand in inner.operands if isinstance(operand, ir.OpResult))
    return [value for value in used if value.owner.operation not in inside]

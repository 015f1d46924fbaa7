"""Carries out the `probes` of `smalti.interpret`.

While JAX traces a kernel, each probed statement is followed by a marker op on the frame's variables, which is how they
keep their names, shapes and types. A kernel with markers runs twice: as it was written, to capture the variables and
their undefined elements; and then on NumPy without the markers, for its results and its faults.
"""

import contextlib
import dataclasses
import functools
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxlib.mlir import ir

from smalti.compat.extensions.markers import can_mark, is_tracing, is_tracing_kernel, mark
from smalti.compat.interception import KernelCall, current
from smalti.executor.arrays import NUMPY, Array
from smalti.executor.checked.outputs import CheckedMachine
from smalti.executor.devices import Outcome
from smalti.executor.errors import ExecutorWarning, KernelError
from smalti.executor.inspection import read_operand, run_to_markers
from smalti.executor.kernel import Runnable
from smalti.executor.program import DecodedKernel, DecodedOp
from smalti.executor.watch import Watch
from smalti.framework import Pipeline, new_context, walk
from smalti.frontend.captures import Capture, Probe
from smalti.frontend.interpreter import Interpreter
from smalti.frontend.statements import StatementWatch, watching
from smalti.mosaic.custom_call import copy_module

__all__ = ["Probe", "ProbingInterpreter"]

_CONSTANTS = numbers.Number, np.generic, np.ndarray, str


@dataclasses.dataclass(frozen=True)
class _MarkedArray:
    """Stands for a marker's operand, with its type in JAX. A size or a type that only the executor knows is None."""

    position: int
    shape: tuple[int, ...] | None
    dtype: np.dtype | None

    def read(self, machine: CheckedMachine, op: DecodedOp) -> tuple[np.ndarray, np.ndarray]:
        """Returns the array and its undefined elements. Mosaic keeps squeezed axes, and has no unsigned types."""
        data, undefined = read_operand(machine, op, self.position)
        if self.dtype == np.bool_:
            data = data != 0
        elif self.dtype is not None:
            data = NUMPY.from_bits(NUMPY.to_bits(data), self.dtype)
        shape = data.shape if self.shape is None else self.shape
        return np.asarray(data).reshape(shape), undefined.reshape(shape)


class _Marker(NamedTuple):
    """One trace of a probed statement. The leaves of its variables are constants and `_MarkedArray`s."""

    probe: Probe
    file: str
    variables: dict[str, Any]

    def visit(self, machine: CheckedMachine, op: DecodedOp) -> None:
        step, device = tuple(map(int, machine.point)), int(machine.device)
        if not self.probe.wants(step, device):
            return
        values, undefined = {}, {}
        for name, variable in self.variables.items():
            leaves, tree = jax.tree.flatten(variable)
            pairs = [
                x.read(machine, op) if isinstance(x, _MarkedArray) else (x, np.zeros(np.shape(x), bool)) for x in leaves
            ]
            values[name], undefined[name] = map(tree.unflatten, zip(*pairs, strict=True))
        self.probe.record(Capture(values, undefined, self.file, self.probe.line, step, device, int(machine.core)))


@dataclasses.dataclass(frozen=True)
class ProbingInterpreter(Interpreter):
    """An interpreter that also fills in the captures of `probes`."""

    probes: tuple[Probe, ...] = ()
    identity: object = dataclasses.field(default_factory=object)
    """Keeps JAX from giving it the cached traces of another, whose markers it does not know."""
    markers: dict[str, _Marker] = dataclasses.field(default_factory=dict, compare=False)
    """By the tags of their ops."""
    marked_kernel: Runnable | None = None
    """While it lowers a kernel that had markers, that kernel with them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(isinstance(probe, Probe) for probe in self.probes):
            raise TypeError("each of `probes` must be a smalti.Probe, such as smalti.Probe('kernel.py:12')")

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        """Adds the markers to what is traced, and afterwards warns of each probe that caught nothing."""
        counts = {probe: len(probe.captures) for probe in self.probes}
        with watching([StatementWatch(each.is_in, each.line, functools.partial(self._mark, each)) for each in counts]):
            yield
        marked = {marker.probe for marker in self.markers.values()}
        for probe, count in counts.items():
            if probe not in marked:
                warnings.warn(f"{probe} is on no statement that a kernel runs", ExecutorWarning, stacklevel=4)
            elif len(probe.captures) == count and not probe.when and not is_tracing():
                warnings.warn(f"{probe} was never reached", ExecutorWarning, stacklevel=4)

    def _mark(self, probe: Probe, file: str, local_variables: dict[str, object]) -> None:
        """Puts a marker on a function's variables, if the function is part of a kernel."""
        if current() != self or not is_tracing_kernel():
            return
        operands: list[object] = []

        def stand_in(x: Any) -> object:
            if not can_mark(x):
                return x if isinstance(x, _CONSTANTS) else None
            operands.append(x)
            shape = tuple(x.shape) if all(isinstance(size, int) for size in x.shape) else None
            return _MarkedArray(len(operands) - 1, shape, x.dtype if isinstance(x.dtype, np.dtype) else None)

        variables = {}
        for name, variable in local_variables.items():
            if probe.names is None or name in probe.names:
                described = _map_containers(stand_in, variable)
                if jax.tree.leaves(described):
                    variables[name] = described
        if missing := [name for name in probe.names or () if name not in variables]:
            raise ValueError(f"{probe} finds no array, ref or number called {missing[0]!r}")
        tag = f"smalti.probe {len(self.markers)}"
        self.markers[tag] = _Marker(probe, file, variables)
        mark(tag, operands)

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        ops = [op for op in walk(call.module) if getattr(op.attributes.get("tag"), "value", None) in self.markers]
        if not ops:
            return super().lower_kernel(call)
        module = copy_module(call.module, new_context())
        guards = f"insert-guards{{bounds-checks={str(not call.config.disable_bounds_checks).lower()}}}"
        Pipeline.parse(guards).for_target(self.target).run(module, verify_each=False)
        decoded = DecodedKernel(module.operation)
        kernel = Runnable(decoded, self._signature(call), self._numerics)
        kernel.mark_masked_loads(decoded)
        for op in ops:
            op.erase()
        return Interpreter.lower_kernel(dataclasses.replace(self, compiled=False, marked_kernel=kernel), call)

    def _run(
        self, stages: Sequence[Runnable], watch: Watch, operands: dict[int, Sequence[Array]], devices: int
    ) -> Outcome:
        stopped = None
        if kernel := self.marked_kernel:
            ops = (op for part in kernel.parts for op in part.body.walk())
            visits = {op: self.markers[op["tag"]].visit for op in ops if op.get("tag") in self.markers}
            try:
                run_to_markers(kernel, visits, operands, devices, watch)
            except KernelError as error:
                stopped = error
        outcome = super()._run(stages, watch, operands, devices)  # This raises a fault that it finds too.
        if stopped:
            warnings.warn(f"the probes captured nothing after this fault:\n{stopped}", ExecutorWarning, stacklevel=1)
        return outcome


def _map_containers(function: Callable[[Any], object], x: object) -> object:
    """Applies a function to each item of nested lists, tuples and dicts. It does not open JAX's other pytrees."""
    if isinstance(x, dict) and all(isinstance(key, str) for key in x):
        return {key: _map_containers(function, item) for key, item in x.items()}
    if isinstance(x, list | tuple):
        items = [_map_containers(function, item) for item in x]
        return items if isinstance(x, list) else getattr(x, "_make", tuple)(items)
    return function(x)

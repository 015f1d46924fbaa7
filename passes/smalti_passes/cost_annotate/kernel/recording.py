"""Runs a kernel in the executor, and records the scalars that the evaluator cannot compute.

Those are the scalars that enter from outside scalar arithmetic: from memory, from a vector, or from the device. The
evaluator replays them, in order within each grid step, and computes everything else as it always does.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from smalti.mosaic.graph import Graph, Op
from smalti_passes.cost_annotate.kernel.scalars import Scalar

if TYPE_CHECKING:
    from smalti.executor.kernel import Signature

RecordedStep = Mapping[Op, Sequence[Scalar]]
"""The result of each run of each op, in one grid step."""
Recording = Mapping[tuple[int, ...], RecordedStep]
"""The steps of one call on one device, by their grid points."""


class RecordedCall(NamedTuple):
    """What one call of a kernel gave on one device."""

    results: list[np.ndarray]
    recording: Recording


def is_recorded(op: Op) -> bool:
    """Returns whether an op gives a scalar that does not follow from other scalars."""
    if op.regions or len(op.results) != 1 or op.name == "arith.constant":
        return False
    takes_only_scalars = all(value.shape is None and not value.type.space for value in op.operands)
    return op.result.shape is None and not op.result.type.space and not (op.operands and takes_only_scalars)


class Recorder:
    """A kernel that is ready to run in the executor.

    Raises:
        smalti.executor.Unsupported: If the executor cannot run it.
    """

    def __init__(self, graph: Graph, signature: "Signature") -> None:
        # The executor is slow to import, and most estimates never need it.
        from smalti.executor.kernel import Runnable
        from smalti.executor.program import DecodedKernel, Numerics

        decoded = DecodedKernel(graph.function.parent, graph.function)
        self._kernel = Runnable(decoded, signature, Numerics.CHIP)
        recorded = {op.ir: op for op in graph.ops if is_recorded(op)}
        self._ops = {own: recorded[op.ir] for own, op in decoded.decoder.ops.items() if op.ir in recorded}

    @property
    def needs_all_devices(self) -> bool:
        """Whether the devices communicate, so that they must run together."""
        return self._kernel.has_remote_ops

    def run(self, operands: dict[int, Sequence[np.ndarray]], devices: int) -> dict[int, RecordedCall]:
        """Runs the kernel on the devices that have `operands`, of `devices` in all. Raises `KernelError` at a fault."""
        from smalti.executor.devices import Cluster
        from smalti.executor.eager import EagerMachine
        from smalti.executor.probes import with_probes
        from smalti.executor.program import DecodedOp, is_float

        steps: dict[int, dict[tuple[int, ...], dict[Op, list[Scalar]]]] = {device: {} for device in operands}

        def record(machine: EagerMachine, op: DecodedOp) -> None:
            step = steps[int(machine.device)].setdefault(tuple(map(int, machine.point)), collections.defaultdict(list))
            value = np.asarray(machine.values[op.results[0]])
            step[self._ops[op]].append(float(value) if is_float(value.dtype) else value.item())

        make = with_probes(EagerMachine, dict.fromkeys(self._ops, record))
        with Cluster(self._kernel, operands, make, devices, prints=False) as cluster:
            results = cluster.run().results
        return {device: RecordedCall(own, steps[device]) for device, own in zip(operands, results, strict=True)}

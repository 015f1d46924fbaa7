"""Runs a kernel in the executor, and records the scalars that the evaluator cannot compute.

Those are the scalars that enter from outside scalar arithmetic: from memory, from a vector, or from the device. The
evaluator replays them, in order within each grid step, and computes everything else as it always does.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smalti.framework import PassError
from smalti.mosaic.graph import Graph, Op
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.scalars import Scalar

RecordedStep = Mapping[Op, Sequence[Scalar]]
"""The result of each run of each op, in one grid step."""
Recording = Mapping[tuple[int, ...], RecordedStep]
"""The steps of one call on one device, by their grid points."""
ArraySpec = tuple[np.dtype, tuple[int, ...]]
"""An array's element type and shape."""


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
    """A kernel that is ready to run in the executor. Seeded indices may be out of bounds, so accesses are clipped.

    Raises:
        smalti.executor.Unsupported: If the executor cannot run it.
    """

    def __init__(
        self,
        graph: Graph,
        operands: Sequence[ArraySpec],
        results: Sequence[ArraySpec],
        aliases: Sequence[tuple[int, int]],
        chip: Target,
    ) -> None:
        # The executor is slow to import, and most estimates never need it.
        from smalti.executor.kernel import Runnable, Signature
        from smalti.executor.program import ArrayType, DecodedKernel, Numerics

        types = [[ArrayType(*spec) for spec in specs] for specs in (operands, results)]
        signature = Signature(types[0], types[1], aliases, chip.cores, checks_bounds=False, sublanes=chip.sublanes)
        decoded = DecodedKernel(graph.function.parent, graph.function)
        self._kernel = Runnable(decoded, signature, Numerics.CHIP)
        recorded = {op.ir: op for op in graph.ops if is_recorded(op)}
        self._ops = {own: recorded[op.ir] for own, op in decoded.decoder.ops.items() if op.ir in recorded}
        self.knows_its_device = any(op.name == "tpu.device_id" for op in graph.ops)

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


def run_alone(graph: Graph, chip: Target) -> tuple[dict[int, np.ndarray], Recording]:
    """Runs a kernel that has no call, on arrays that just hold its blocks. Returns its operands and the recording."""
    from smalti.executor import KernelError
    from smalti.executor.seeding import seeded_array
    from smalti.executor.signatures import guess_signature

    signature, leading = guess_signature(graph.function.parent, graph.function, lambda t: np.zeros(t.shape, t.dtype))
    inputs, outputs = ([(own.dtype, own.shape) for own in types] for types in (signature.operands, signature.results))
    random = np.random.default_rng(0)
    operands = [*leading, *(seeded_array(shape, dtype, random) for dtype, shape in inputs[len(leading) :])]
    try:
        call = Recorder(graph, inputs, outputs, (), chip).run({0: operands}, 1)[0]
    except KernelError as error:
        raise PassError(graph.function, f"the kernel failed in the run, on seeded inputs\n{error}") from None
    return dict(enumerate(operands)), call.recording

"""Costs a program's `tpu_custom_call`s. Each kernel is read once, and costed once for each set of operand values."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from smalti.cost import KernelCost
from smalti.mosaic.call_site import CallSite
from smalti.mosaic.cores import SparseOptions
from smalti.mosaic.custom_call import StoredKernel, kernel_in
from smalti.targets.flags import with_flags
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.kernel.recording import Recording
from smalti_passes.cost_annotate.kernel.surroundings import Surroundings
from smalti_passes.cost_annotate.options import KernelOptions, ReadKernel
from smalti_passes.cost_annotate.program.compiled import VMEM, space_of
from smalti_passes.cost_annotate.program.graph import HloNode, HloValue
from smalti_passes.cost_annotate.program.kernel_links import links_of
from smalti_passes.cost_annotate.program.network import Network


@dataclasses.dataclass(eq=False)
class _Body:
    """A kernel, with what has been computed for it so far."""

    kernel: StoredKernel
    read: ReadKernel | None = None
    needs_a_run: bool = False
    costs: dict[tuple[int, ...], dict[Hashable, KernelCost]] = dataclasses.field(default_factory=dict)
    """Keyed by the indices of the operands that the cost depended on, and then by any recording and their values."""


class Kernels:
    """A cache of the costs of kernel calls. `options` is None for a GPU."""

    def __init__(self, options: KernelOptions | None, assumptions: Assumptions, network: Network) -> None:
        self._options = options
        self._assumptions = assumptions
        self._links = functools.cache(functools.partial(links_of, network))
        self._bodies: dict[Hashable, _Body] = {}

    def read(self, node: HloNode) -> tuple[StoredKernel, ReadKernel, KernelOptions] | None:
        """Returns a call's kernel as it is stored and as it is costed, or None if the target is no TPU."""
        body = self._body(node)
        if self._options is None:
            return None
        if body.read is None:
            is_tiled = bool(SparseOptions.of(body.kernel.config).tc_tiling)
            body.read = self._options.read(body.kernel.module.operation, CallSite.of(body.kernel), is_tiled)
        return body.kernel, body.read, self._options

    def needs_a_run(self, node: HloNode, operand: Callable[[int], np.ndarray | None]) -> bool:
        """Returns whether a kernel must be executed for its cost. Once one call must, all its calls are."""
        body = self._body(node)
        if not body.needs_a_run and (found := self.read(node)):
            _, read, options = found
            body.needs_a_run = options.needs_a_run(read, operand, node.op)
        return body.needs_a_run

    def cost(
        self, node: HloNode, operand: Callable[[int], np.ndarray | None], recording: Recording | None = None
    ) -> KernelCost | None:
        """Returns the cost of one call, or None if the target is no TPU.

        `operand` returns the value of the operand at an index, or None if that is unknown.
        """
        if (found := self.read(node)) is None:
            return None
        kernel, read, options = found
        surroundings = Surroundings(
            links=self._links(tuple((node.site.mesh or {}).items()), options.chip),
            operands_in_vmem=_in_vmem(node.operands),
            results_in_vmem=_in_vmem(node.results),
            checks_bounds=not kernel.config["custom_call_config"].get("disable_bounds_checks"),
        )
        known, run = self._body(node).costs, (surroundings, _digest_of_run(recording))
        for indices, costs in known.items():
            if (key := (run, *(_digest(operand(index)) for index in indices))) in costs:
                return costs[key]
        asked: dict[int, np.ndarray | None] = {}
        limit = with_flags(options.chip, kernel.flags).vmem_limit(kernel.vmem_limit_bytes)
        annotate = options.annotator(read, vmem_limit_bytes=limit, surroundings=surroundings, annotate_ops=False)
        cost = annotate(
            name=kernel.name,
            contents=lambda index: asked.setdefault(index, operand(index)),
            operand_types=[value.type for value in node.op.operands],
            result_types=[value.type for value in node.op.results],
            trips=self._assumptions.trips,
            recording=recording,
            annotate_function=False,
        )
        known.setdefault(tuple(asked), {})[run, *map(_digest, asked.values())] = cost
        return cost

    def _body(self, node: HloNode) -> _Body:
        types = (value.type for value in (*node.operands, *node.results))
        key = *map(node.attribute, ("backend_config", "kernel_name", "output_operand_aliases")), *types
        if key not in self._bodies:
            self._bodies[key] = _Body(kernel_in(node.op))
        return self._bodies[key]


def _in_vmem(values: Sequence[HloValue]) -> frozenset[int]:
    return frozenset(position for position, value in enumerate(values) if space_of(value) == VMEM)


def _digest(array: np.ndarray | None) -> bytes | None:
    return None if array is None else array.tobytes()


def _digest_of_run(recording: Recording | None) -> Hashable:
    if recording is None:
        return None
    return tuple((point, op, *results) for point, step in recording.items() for op, results in step.items())

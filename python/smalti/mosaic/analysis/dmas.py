"""Which wait ends which DMA, and so which DMAs can be in flight at an op."""

from jaxlib.mlir import ir

from smalti.framework import analysis
from smalti.mosaic.analysis.effects import may_alias
from smalti.mosaic.graph import Graph, Op, Scope, Value
from smalti.mosaic.ops import DMA, WAITS
from smalti.mosaic.refs import VIEWS, buffer_of, copied_refs


class Dmas:
    """Finds the DMAs that can be in flight at each op of a function.

    A semaphore only counts bytes, so a wait can return on those of another DMA. A DMA is thus known to have ended only
    where every DMA on its semaphore has been waited for:

        a.start()
        b.start()      # On the same semaphore.
        a.wait()
        x[...] = 0     # Both can be in flight.
        b.wait()
        y[...] = 0     # Neither can.

    That takes a wait for each DMA later in its own block. On a semaphore with any other use, DMAs can be in flight
    anywhere. This covers those that are remote, or that end in a later loop iteration, grid step or kernel. The
    elements of an array of semaphores count as one.

    Attributes:
        waits: The wait for each local DMA that has one in its own block.
    """

    def __init__(self, graph: Graph) -> None:
        self.waits: dict[Op, Op] = {}
        self._copies = [op for op in graph.ops if op.name in (DMA, *WAITS)]
        self._uses = [
            (op, buffer_of(value))
            for op in graph.ops
            for value in op.operands
            if value.type.is_semaphore and op.name not in VIEWS
        ]
        started: dict[tuple[Scope, Value | None, Value | None], list[Op]] = {}
        for op in filter(_is_local, self._copies):
            alike = started.setdefault((op.scope, op.operand("target_semaphore"), op.operand("target")), [])
            if op.name == DMA:
                alike.append(op)
            elif alike:
                self.waits[alike.pop(0)] = op
        self._starts = {wait: dma for dma, wait in self.waits.items()}

    @classmethod
    def of(cls, graph: Graph) -> "Dmas":
        """Returns the analysis from the running pipeline's cache."""
        return analysis(_analyse, graph.function, graph)

    def in_flight(self, op: Op, memref: Value) -> list[Op]:
        """Returns the DMAs that can be reading or writing the memref's buffer while the op runs.

        A wait with no DMA of its own stands for a DMA that starts elsewhere, perhaps on another device.
        """
        copies = (copy for copy in self._copies if copy not in self._starts)
        near = (copy for copy in copies if any(may_alias(end, memref) for end in copied_refs(copy)))
        return [copy for copy in near if not self._is_idle(copy.operand("target_semaphore"), op)]

    def _is_idle(self, semaphore: Value | None, op: Op) -> bool:
        if semaphore is None:
            return False
        users = (user for user, used in self._uses if user not in self._starts and may_alias(used, semaphore))
        return all(user in self.waits and not user.order < op.order < self.waits[user].order for user in users)


def _analyse(_: ir.Operation, graph: Graph) -> Dmas:
    return Dmas(graph)


def _is_local(op: Op) -> bool:
    """Only a remote DMA has a second semaphore, and a wait for that one ends no more than the reading."""
    waits_for_source = op.has("wait_target") and op.text("wait_target") == "false"
    semaphores = sum(value.type.is_semaphore for value in op.operands)
    return semaphores == 1 and not (waits_for_source or op.operand("device") or op.operand("core"))

"""A plugin that uses the analyses and edits the graph: store-to-load forwarding within each block."""

from smalti.framework import Pass, count
from smalti.mosaic import Graph, Trait, ops_with
from smalti.mosaic.analysis import Dmas, EqualValues, Ranges, is_plain_access, may_alias, may_overlap, writes


class ForwardStores(Pass):
    """Replaces a load by the value that was last stored to the same place."""

    name = "forward-stores"
    anchor = "func.func"
    preserves = (Graph,)  # Its edits keep the graph up to date.

    def run(self, func):
        graph = self.analysis(Graph, func)
        ranges, dmas, equal = Ranges.of(graph), Dmas.of(graph), EqualValues.of(graph)

        def place(access, data):
            return equal[access.ref], *(equal[index] for index in access.indices), data.type.text

        for scope in graph.scopes:
            stores = {}  # By place, the stores whose values are still in memory.
            for op in scope.ops:
                stores = {key: store for key, store in stores.items() if not overwrites(op, store, ranges)}
                if not is_plain_access(op):
                    continue
                if op.name in ops_with(Trait.STORE):
                    stores[place(op, op.stored)] = op
                elif (store := stores.get(place(op, op.result))) and not dmas.is_busy(op, op.ref):
                    graph.replace(op, store.stored)
                    count("loads")


def overwrites(op, store, ranges):
    """Returns whether the op, or any op inside it, can change what the store wrote."""
    if op.name in ops_with(Trait.STORE):
        return may_overlap(op, store, ranges)
    waits_for_others = any(inner.name == "tpu.sem_wait" for inner in op.walk())  # Another core can have written it.
    return waits_for_others or any(may_alias(ref, store.ref) for ref in writes(op))

"""HBM as XLA assigns it. Arguments and results have their room for the whole run, and temporaries come and go."""

import collections
import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from smalti_passes.cost_annotate.program.fusion import Fused
from smalti_passes.cost_annotate.program.graph import Block, Node, Value
from smalti_passes.cost_annotate.program.ordering import Order


class Usage(NamedTuple):
    """Of one run of a block.

    Attributes:
        levels: What is taken during each event.
        reserved: The room of its arguments and results.
        live: What is held at the peak, also in the loops that are running then.
    """

    peak: int
    levels: list[int]
    reserved: int
    live: list[Value]


def usage_of(
    block: Block, fused: Fused, order: Order, inner: Mapping[Block, Usage], held: Collection[Value] = ()
) -> Usage:
    """A temporary can use the room of a result that is not made yet, or of a donated argument that is done with.

    `held` are the arguments that the caller keeps, and `inner` has the regions of its loops and branches.
    """
    events, end = order.events, len(order.events)
    last = {value: at for at, event in enumerate(events) if event.closes for value in event.step.fusion.reads}
    last |= dict.fromkeys([*fused.results, *held], end)
    returned, arguments = set(fused.results), set(block.arguments)
    donated = collections.Counter(value.bytes for value in arguments if last.get(value) != end)
    made = collections.Counter(value.bytes for value in fused.results if value in held or value not in arguments)
    reserved = sum(value.bytes for value in arguments) + sum(size * count for size, count in (made - donated).items())
    room = max([*donated, *made], default=0)
    # Changes, by event, to what is in its own room, to the temporaries that fit in another's, and to the larger ones.
    changes, lives = [[0] * (end + 2) for _ in range(3)], {value: [0, last.get(value, -1)] for value in arguments}
    for at, event in enumerate(events):
        fusion = event.step.fusion
        if event.opens:
            reusable = (*fusion.overwrites, *fusion.streamed)
            dying = {value: None for value in reusable if last.get(value) == at and value in lives} if reusable else {}
            for value in fusion.writes:
                lives[value] = [at, max(last.get(value, at), at)]
                if dying and (old := next((old for old in dying if old.bytes == value.bytes), None)):
                    del dying[old]
                    lives[old][1] = at - 1
    for value, (first, final) in lives.items():
        kind = changes[0 if value in returned or value in arguments else 1 if value.bytes <= room else 2]
        kind[first] += value.bytes
        kind[final + 1] -= value.bytes
    placed, small, large = (itertools.accumulate(kind) for kind in changes)
    levels = [
        own + max(reserved - own, fitting) + rest for own, fitting, rest in zip(placed, small, large, strict=True)
    ][:end]
    within: dict[int, Usage] = {}
    for at, event in enumerate(events):
        if event.step.fusion.root.regions and (found := _largest(event.step.fusion.root, inner)):
            within[at] = found
            levels[at] += found.peak - found.reserved
    peak = max(levels, default=reserved)
    at = levels.index(peak) if levels else 0
    live = [value for value, (first, final) in lives.items() if first <= at <= final]
    return Usage(
        peak, levels, reserved, live + (_temporaries(events[at].step.fusion.root, within[at]) if at in within else [])
    )


def _largest(node: Node, inner: Mapping[Block, Usage]) -> Usage | None:
    return max(
        (inner[region] for region in node.regions if region in inner),
        key=lambda one: one.peak - one.reserved,
        default=None,
    )


def _temporaries(node: Node, usage: Usage) -> list[Value]:
    """What a loop carries, or a branch returns, is counted as the op's results."""
    own = {value for region in node.regions for value in (*region.results, *region.arguments)}
    carried = collections.Counter(value.bytes for value in node.results)
    found = []
    for value in sorted(usage.live, key=lambda value: value not in own):
        is_carried = carried[value.bytes] > 0 and (value in own or bool(value.node and value.node.counts.overwrites))
        carried[value.bytes] -= is_carried
        found += [value] * (not is_carried)
    return found

"""Predicts the HBM in use over time, by following XLA's buffer assignment.

Arguments and results have their buffers for the whole run. A temporary can borrow the buffer of a result that is not
yet computed, or of a donated argument after its last use.
"""

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from smalti_passes.cost_annotate.program.fusion import Fused
from smalti_passes.cost_annotate.program.graph import HloBlock, HloNode, HloValue
from smalti_passes.cost_annotate.program.ordering import BlockSchedule, CoreEvent


class HbmUsage(NamedTuple):
    """The HBM that one run of a block uses, in bytes.

    Attributes:
        levels: The bytes in use during each event.
        reserved: The bytes of its arguments and results.
        live: The arrays in HBM at the peak, with those of the loops that are running then.
    """

    peak: int
    levels: list[int]
    reserved: int
    live: list[HloValue]


def usage_of(
    block: HloBlock,
    fused: Fused,
    order: BlockSchedule,
    inner: Mapping[HloBlock, HbmUsage],
    held: Collection[HloValue] = (),
) -> HbmUsage:
    """Returns the HBM use of a block that runs in the given order.

    Args:
        inner: The use of the regions of its loops and branches.
        held: The arguments that the caller keeps.
    """
    events = order.events
    end = len(events)
    last_use = {value: at for at, event in enumerate(events) if event.closes for value in event.step.fusion.reads}
    last_use |= dict.fromkeys([*fused.results, *held], end)
    returned, arguments = set(fused.results), set(block.arguments)
    donated = collections.Counter(value.bytes for value in arguments if last_use.get(value) != end)
    made = collections.Counter(value.bytes for value in fused.results if value in held or value not in arguments)
    reserved = sum(value.bytes for value in arguments) + sum(size * count for size, count in (made - donated).items())
    largest_lent = max([*donated, *made], default=0)

    # How the bytes change at each event: of arguments and results, of temporaries that can borrow, and of the rest.
    fixed, small, large = ([0] * (end + 2) for _ in range(3))
    lives = _live_ranges(events, block.arguments, last_use)
    for value, (first, final) in lives.items():
        if value in returned or value in arguments:
            changes = fixed
        elif value.bytes <= largest_lent:
            changes = small
        else:
            changes = large
        changes[first] += value.bytes
        changes[final + 1] -= value.bytes
    totals = zip(*map(itertools.accumulate, (fixed, small, large)), strict=True)
    levels = [own + max(reserved - own, borrowing) + rest for own, borrowing, rest in totals][:end]

    within: dict[int, HbmUsage] = {}
    for at, event in enumerate(events):
        if event.step.fusion.root.regions and (found := _largest(event.step.fusion.root, inner)):
            within[at] = found
            levels[at] += found.peak - found.reserved
    peak = max(levels, default=reserved)
    at = levels.index(peak) if levels else 0
    live = [value for value, (first, final) in lives.items() if first <= at <= final]
    if at in within:
        live += _temporaries(events[at].step.fusion.root, within[at])
    return HbmUsage(peak, levels, reserved, live)


def _live_ranges(
    events: Sequence[CoreEvent], arguments: Collection[HloValue], last_use: Mapping[HloValue, int]
) -> dict[HloValue, list[int]]:
    """Returns the first and last event at which each buffer is live. A result can take over a dying operand's."""
    lives = {value: [0, last_use.get(value, -1)] for value in arguments}
    for at, event in enumerate(events):
        if not event.opens:
            continue
        fusion = event.step.fusion
        reusable = (*fusion.overwrites, *fusion.streamed)
        dying = {value: None for value in reusable if last_use.get(value) == at and value in lives}
        for value in fusion.writes:
            lives[value] = [at, max(last_use.get(value, at), at)]
            if dying and (old := next((old for old in dying if old.bytes == value.bytes), None)):
                del dying[old]
                lives[old][1] = at - 1
    return lives


def _largest(node: HloNode, inner: Mapping[HloBlock, HbmUsage]) -> HbmUsage | None:
    """Returns the use of the op's region that needs the most for temporaries."""
    return max(
        (inner[region] for region in node.regions if region in inner),
        key=lambda one: one.peak - one.reserved,
        default=None,
    )


def _temporaries(node: HloNode, usage: HbmUsage) -> list[HloValue]:
    """Returns what is live inside a loop or a branch, without the arrays that count as the op's results."""
    own = {value for region in node.regions for value in (*region.results, *region.arguments)}
    carried = collections.Counter(value.bytes for value in node.results)
    found = []
    for value in sorted(usage.live, key=lambda value: value not in own):
        is_carried = carried[value.bytes] > 0 and (value in own or bool(value.node and value.node.counts.overwrites))
        if is_carried:
            carried[value.bytes] -= 1
        else:
            found.append(value)
    return found

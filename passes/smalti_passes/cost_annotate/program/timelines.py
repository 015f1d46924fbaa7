"""What the core and the links do when, in the program and in one trip of each of its dearest loops."""

from collections.abc import Iterator

from smalti.cost import Timeline
from smalti.cost.wording import place, plural
from smalti_passes.cost_annotate.program.charges import Step
from smalti_passes.cost_annotate.program.counts import Kind
from smalti_passes.cost_annotate.program.graph import WHILE, Block, Node
from smalti_passes.cost_annotate.program.places import Places
from smalti_passes.cost_annotate.program.timing import Timing
from smalti_passes.cost_annotate.spans import CORE, STALL, Draft, spans_of

_MOST_TIMELINES = 8


def timelines_of(timing: Timing, places: Places) -> tuple[Timeline, ...]:
    found = list(_blocks(timing, places, timing.program.main, "the program", 0.0, 0))
    dearest = sorted(found, key=lambda each: -timing.orders[each[0]].seconds * timing.tally[each[0]])[:_MOST_TIMELINES]
    return tuple(
        Timeline(
            name=name,
            runs=timing.tally[block],
            start=start,
            seconds=timing.orders[block].seconds,
            spans=spans_of(list(_drafts(timing, places, block, below))),
        )
        for block, name, start, below in found
        if block is timing.program.main or (block, name, start, below) in dearest
    )


def _blocks(
    timing: Timing, places: Places, block: Block, name: str, start: float, below: int
) -> Iterator[tuple[Block, str, float, int]]:
    """Each with its name, when it first starts, and the bytes that are held outside it."""
    yield block, name, start, below
    for event, level in zip(timing.orders[block].events, timing.usages[block].levels, strict=True):
        if (node := event.step.fusion.root).steers:
            usages = [timing.usages[region] for region in node.regions]
            outside = below + level - max(usage.peak - usage.reserved for usage in usages)
            name = f"{'a trip of the loop' if node.name == WHILE else 'a branch'} at {place(*places(node)[:2])}"
            for region, usage in zip(node.regions, usages, strict=True):
                if region in timing.orders and timing.orders[region].seconds:
                    yield from _blocks(timing, places, region, name, start + event.start, outside - usage.reserved)


def _drafts(timing: Timing, places: Places, block: Block, below: int) -> Iterator[Draft]:
    order = timing.orders[block]
    for event, level in zip(order.events, timing.usages[block].levels, strict=True):
        node = _leading(event.step)
        name, where = _name(timing, node, block), places(node)
        if event.stall:
            yield Draft(CORE, f"wait for {name}", STALL, event.start - event.stall, event.stall, *where, below + level)
        if event.seconds:
            yield Draft(CORE, name, event.step.bound, event.start, event.seconds, *where, below + level)
    for step, start in order.transfers:
        node, bound = step.fusion.root, next(iter(step.charges[0].unit_seconds))
        for resource in step.resources:
            yield Draft(resource, _name(timing, node, block), bound, start, step.transfer_seconds, *places(node))


def _leading(step: Step) -> Node:
    """The op that a fusion is known by."""
    if Kind.PRODUCT in step.fusion.kinds:
        return next(node for node in step.fusion.nodes if node.counts.kind is Kind.PRODUCT)
    return step.fusion.root


def _name(timing: Timing, node: Node, block: Block) -> str:
    if node.name == WHILE:
        return f"loop of {plural(round(timing.tally[node.regions[1]] / timing.tally[block]), 'trip')}"
    if transfer := node.counts.transfer:
        return describe(node) if transfer.axes else f"copy {transfer.kind}"
    if node.name.endswith("custom_call"):
        return str(getattr(node.attribute("kernel_name"), "value", node.name))
    return node.name.rpartition(".")[2]


def describe(collective: Node) -> str:
    return f"{collective.name.rpartition('.')[2]} over {', '.join(collective.counts.transfer.axes)}"

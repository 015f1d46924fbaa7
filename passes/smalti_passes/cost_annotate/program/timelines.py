"""Builds the timelines of the core and the links: for the program, and for one iteration of its slowest loops."""

from collections.abc import Iterator

from smalti.cost import Timeline
from smalti.cost.wording import place, plural
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.fusion_costs import ProgramStep
from smalti_passes.cost_annotate.program.graph import WHILE, HloBlock, HloNode
from smalti_passes.cost_annotate.program.sources import OpSources
from smalti_passes.cost_annotate.program.timing import ProgramTiming
from smalti_passes.cost_annotate.spans import CORE, STALL, SpanDraft, spans_of

_MOST_TIMELINES = 8


def timelines_of(timing: ProgramTiming, sources: OpSources) -> tuple[Timeline, ...]:
    """Returns the program's timeline, and those of the loops and branches that take the most time."""
    found = list(_blocks(timing, sources, timing.program.main, "the program", 0.0, 0))
    slowest = sorted(found, key=lambda each: -timing.orders[each[0]].seconds * timing.tally[each[0]])[:_MOST_TIMELINES]
    return tuple(
        Timeline(
            name=name,
            runs=timing.tally[block],
            start=start,
            seconds=timing.orders[block].seconds,
            spans=spans_of(list(_drafts(timing, sources, block, below))),
        )
        for block, name, start, below in found
        if block is timing.program.main or (block, name, start, below) in slowest
    )


def _blocks(
    timing: ProgramTiming, sources: OpSources, block: HloBlock, name: str, start: float, below: int
) -> Iterator[tuple[HloBlock, str, float, int]]:
    """Yields each block that runs, with its name, its first start, and the bytes of HBM that are held outside it."""
    yield block, name, start, below
    for event, level in zip(timing.orders[block].events, timing.usages[block].levels, strict=True):
        if (node := event.step.fusion.root).is_control_flow:
            usages = [timing.usages[region] for region in node.regions]
            outside = below + level - max(usage.peak - usage.reserved for usage in usages)
            what = "an iteration of the loop" if node.name == WHILE else "a branch"
            name = f"{what} at {place(*sources(node)[:2])}"
            for region, usage in zip(node.regions, usages, strict=True):
                if region in timing.orders and timing.orders[region].seconds:
                    yield from _blocks(timing, sources, region, name, start + event.start, outside - usage.reserved)


def _drafts(timing: ProgramTiming, sources: OpSources, block: HloBlock, below: int) -> Iterator[SpanDraft]:
    """Yields the spans of one run of a block. `below` is the HBM that is held outside it."""
    order = timing.orders[block]
    for event, level in zip(order.events, timing.usages[block].levels, strict=True):
        node = _leading(event.step)
        name, where = _name(timing, node, block), sources(node)
        if event.stall:
            yield SpanDraft(
                CORE, f"wait for {name}", STALL, event.start - event.stall, event.stall, *where, below + level
            )
        if event.seconds:
            yield SpanDraft(CORE, name, event.step.bound, event.start, event.seconds, *where, below + level)
    for step, start in order.transfers:
        node, bound = step.fusion.root, next((unit for own in step.op_costs for unit in own.unit_seconds), step.bound)
        for resource in step.resources:
            yield SpanDraft(resource, _name(timing, node, block), bound, start, step.transfer_seconds, *sources(node))


def _leading(step: ProgramStep) -> HloNode:
    """Returns the op that a fusion is named after: its matmul, or else its root."""
    if FusionKind.MATMUL in step.fusion.kinds:
        return next(node for node in step.fusion.nodes if node.counts.kind is FusionKind.MATMUL)
    return step.fusion.root


def _name(timing: ProgramTiming, node: HloNode, block: HloBlock) -> str:
    if node.name == WHILE:
        return f"loop of {plural(round(timing.tally[node.regions[1]] / timing.tally[block]), 'iteration')}"
    if transfer := node.counts.transfer:
        return describe(node) if transfer.axes else f"copy {transfer.kind}"
    if node.name.endswith("custom_call"):
        return str(getattr(node.attribute("kernel_name"), "value", node.name))
    return node.name.rpartition(".")[2]


def describe(collective: HloNode) -> str:
    """Returns a collective's name for the user, such as "all_gather over x"."""
    return f"{collective.name.rpartition('.')[2]} over {', '.join(collective.counts.transfer.axes)}"

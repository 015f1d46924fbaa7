"""Peak HBM, from when each buffer is made and last used, with the ops in program order."""

from collections.abc import Callable, Collection

from smalti_passes.cost_annotate.program.fusion import Schedule
from smalti_passes.cost_annotate.program.graph import Block, Value


def peak_bytes(
    block: Block, schedule_of: Callable[[Block], Schedule], kept: Collection[Value] = (), between_ops: bool = False
) -> int:
    """The most that the block's arguments and the buffers that it makes hold at once.

    Args:
        kept: Arguments that the caller still holds.
        between_ops: Measure only after each op, when the operands that it used last are gone, as JAX's roofline does.
    """
    schedule = schedule_of(block)
    end = len(schedule.fusions)
    last_use = {value: step for step, fusion in enumerate(schedule.fusions) for value in fusion.reads}
    last_use |= dict.fromkeys([*schedule.results, *kept], end)
    live = {argument for argument in block.arguments if argument in last_use}
    held = sum(argument.bytes for argument in live)
    peak = held if between_ops else sum(argument.bytes for argument in block.arguments)
    for step, fusion in enumerate(schedule.fusions):
        node = fusion.root
        dying = {value for value in fusion.reads if value in live and last_use[value] == step}
        reused = sum(value.bytes for value in dying.intersection(fusion.overwrites))
        if node.steers:
            inside = max(peak_bytes(region, schedule_of, (), between_ops) for region in node.regions)
            peak = max(peak, held + inside - reused)
        elif not between_ops:
            peak = max(peak, held + sum(result.bytes for result in node.results) - reused)
        made = {result for result in node.results if result in last_use}
        live -= dying
        live |= made
        held += sum(value.bytes for value in made) - sum(value.bytes for value in dying)
        peak = max(peak, held)
    return peak

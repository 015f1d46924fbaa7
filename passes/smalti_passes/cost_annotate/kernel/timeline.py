"""Builds a kernel's timeline: what the units and the DMA engines do in a typical step of the grid."""

from collections.abc import Iterator, Mapping

from smalti.cost import Timeline
from smalti.mosaic.graph import Op
from smalti_passes.cost_annotate.assumptions import line_of
from smalti_passes.cost_annotate.kernel.grid import BlockTraffic
from smalti_passes.cost_annotate.kernel.profile import CallProfile
from smalti_passes.cost_annotate.kernel.straight_line import BusySpan
from smalti_passes.cost_annotate.kernel.timing import KernelTiming
from smalti_passes.cost_annotate.kernel.tracing import Compute, DmaStart, DmaWait
from smalti_passes.cost_annotate.kernel.units import BOUND_OF
from smalti_passes.cost_annotate.spans import CORE, STALL, SpanDraft, spans_of

_BLOCK_COPIES, _STALLS = "block copies", "stalls"
_MOST_SPANS, _MOST_DRAFTS, _ITERATIONS_SHOWN = 400, 20_000, 4


def typical_step(profile: CallProfile, timing: KernelTiming) -> tuple[Timeline, ...]:
    """Returns the timeline of the kind of step that takes the most time in all, or none for an empty grid."""
    if not len(weights := profile.schedule.steps.weights):
        return ()
    kind = int((weights * timing.steps).argmax())
    builder = _TimelineBuilder(profile, timing)
    is_whole = weights.sum() == 1
    builder.block_copies(
        [(entry, entry.exposed) for entry in profile.traffic if is_whole and not entry.operand.is_output]
    )
    if profile.schedule.trace:
        builder.traced_step()
    else:
        builder.step_overhead()
        builder.regions(dict(enumerate(profile.schedule.steps.runs[kind][profile.schedule.scopes].tolist())))
    beside = [(entry, float(entry.started()[profile.schedule.steps.firsts[kind]])) for entry in profile.traffic]
    builder.block_copies([pair for pair in beside if not pair[0].operand.block_spec.is_synchronous], start=0)
    builder.block_copies([pair for pair in beside if pair[0].operand.block_spec.is_synchronous])
    builder.block_copies([(entry, entry.exposed) for entry in profile.traffic if is_whole and entry.operand.is_output])
    name = "the whole call" if is_whole else "a typical step of the grid"
    spans = spans_of(builder.drafts, _MOST_SPANS)
    return (Timeline(name=name, runs=round(weights[kind]), seconds=builder.now, spans=spans),)


class _TimelineBuilder:
    """Appends spans to a timeline. `now` is the time that the core has reached."""

    def __init__(self, profile: CallProfile, timing: KernelTiming) -> None:
        self._profile, self._timing = profile, timing
        self._lines: dict[Op | None, tuple[str, int]] = {None: line_of(profile.static.kernel.function)[:2]}
        self.drafts: list[SpanDraft] = []
        self.now = 0.0

    def _add(self, track: str, name: str, bound: str, start: float, seconds: float, op: Op | None = None) -> None:
        if op and op not in self._lines:
            self._lines[op] = found[:2] if (found := line_of(op.ir)).file else self._lines[None]
        if seconds > 0:
            self.drafts.append(SpanDraft(track, name, bound, start, seconds, *self._lines[op]))

    def step_overhead(self) -> None:
        self._add(CORE, "the step's overhead", "grid overhead", self.now, self._timing.step_seconds)
        self.now += self._timing.step_seconds

    def regions(self, runs: Mapping[int, float]) -> None:
        """Adds straight-line regions, given how often each runs: a few runs in full, and the rest as one span."""
        for number, count in sorted(runs.items()):
            region = self._profile.static.regions[number]
            seconds = float(self._timing.regions[number])
            shown = min(int(count), _ITERATIONS_SHOWN) if len(self.drafts) < _MOST_DRAFTS and region.spans else 0
            length = max((run.start + run.cycles for run in (*region.spans, *region.stalls)), default=1)
            for iteration in range(shown):
                start, scale = self.now + iteration * seconds, seconds / length
                for run in _joined(region.spans):
                    at = start + run.start * scale
                    self._add(run.unit, _name(run.op), BOUND_OF[run.unit], at, run.cycles * scale, run.op)
                for run in region.stalls:
                    at = start + run.start * scale
                    self._add(_STALLS, f"{_name(run.op)} waits", STALL, at, run.cycles * scale, run.op)
            name = "code" if region.spans else "scalar code"
            if shown:
                name = f"{count - shown:,.0f} more iterations"
            self._add(CORE, name, "inner", self.now + shown * seconds, (count - shown) * seconds, region.ops[-1])
            self.now += count * seconds

    def traced_step(self) -> None:
        """Adds the middle step of the trace, for a kernel with DMAs of its own."""
        events = self._profile.schedule.trace
        times, flights, *_ = self._timing.replayed
        starts = [at for at, event in enumerate(events) if isinstance(event, Compute) and not event.runs]
        first, last = [*starts, len(events)][(len(starts) - 1) // 2 :][:2]
        origin, opening = (times[first - 1] if first else 0.0) - self.now, self.now
        for at, event in enumerate(events[:last]):
            start = times[at] - origin
            if isinstance(event, DmaStart):
                copy, end = flights[at].copy, flights[at].end - origin
                start = max(end - copy.seconds, opening)
                self._add(copy.queues[0], "copy", copy.bound, start, end - start, event.op)
            elif at == first:
                self.step_overhead()
            elif at > first and isinstance(event, Compute):
                self.regions(event.runs)
            elif at > first and isinstance(event, DmaWait):
                self._add(_STALLS, "wait for a DMA", STALL, self.now, start - self.now - 1e-15, event.op)
                self.now = start

    def block_copies(self, sizes: list[tuple[BlockTraffic, float]], start: float | None = None) -> None:
        """Adds copies of blocks, one after another from `start` or from now, and the core's waits for them."""
        engines = self._timing.engines
        moving = [pair for pair in sizes if pair[1]]
        time = self.now if start is None else start
        if len({entry.operand.kind for entry, _ in moving}) == 1:  # Otherwise writing hides the latency of reading.
            time += self._profile.schedule.chip.constants.dma_seconds
        for entry, size in sorted(moving, key=lambda pair: not pair[0].operand.is_output):
            seconds = engines.hbm_seconds(size, size * entry.pieces_per_byte)
            self._add(_BLOCK_COPIES, entry.operand.name, "HBM", time, seconds)
            time += seconds
            self._add(_STALLS, f"wait for {entry.operand.name}", STALL, self.now, time - self.now)
            self.now = max(self.now, time)


def _name(op: Op) -> str:
    return op.name.rpartition(".")[2]


def _joined(runs: list[BusySpan]) -> Iterator[BusySpan]:
    """Joins the spans of an op that follow one another on a unit without a gap."""
    open_runs: dict[str, BusySpan] = {}
    for run in runs:
        last = open_runs.get(run.unit)
        if last and last.op is run.op and run.start <= last.start + last.cycles + 1e-6:
            run = last._replace(cycles=last.cycles + run.cycles)
        elif last:
            yield last
        open_runs[run.unit] = run
    yield from open_runs.values()

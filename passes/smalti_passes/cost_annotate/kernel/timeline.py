"""What the units and the engines do in the kind of step that takes most of a kernel's time."""

from collections.abc import Iterator, Mapping

from smalti.cost import Timeline
from smalti.mosaic.graph import Op
from smalti_passes.cost_annotate.assumptions import line_of
from smalti_passes.cost_annotate.kernel.grid import Traffic
from smalti_passes.cost_annotate.kernel.profile import Profile
from smalti_passes.cost_annotate.kernel.stretches import Run
from smalti_passes.cost_annotate.kernel.timing import Timing
from smalti_passes.cost_annotate.kernel.tracing import Computing, Starting, Waiting
from smalti_passes.cost_annotate.kernel.units import BOUND_OF
from smalti_passes.cost_annotate.kernel.waits import TO_OTHERS
from smalti_passes.cost_annotate.spans import CORE, STALL, SpanDraft, spans_of

_WINDOWS, _STALLS = "copies of windows", "stalls"
_MOST_SPANS, _MOST_DRAFTS, _TRIPS_SHOWN = 400, 20_000, 4


def steady_step(profile: Profile, timing: Timing) -> tuple[Timeline, ...]:
    """Nothing, for an empty grid."""
    if not len(weights := profile.schedule.weights):
        return ()
    kind, painter = int((weights * timing.steps).argmax()), _Painter(profile, timing)
    is_whole = weights.sum() == 1
    painter.windows([(entry, entry.exposed) for entry in profile.traffic if is_whole and not entry.operand.is_output])
    if profile.schedule.trace:
        painter.traced_step()
    else:
        painter.bookkeeping()
        painter.stretches(dict(enumerate(profile.schedule.runs[kind][profile.schedule.blocks].tolist())))
    beside = [(entry, float(entry.beside()[profile.firsts[kind]])) for entry in profile.traffic]
    painter.windows([pair for pair in beside if not pair[0].operand.block_spec.is_synchronous], start=0)
    painter.windows([pair for pair in beside if pair[0].operand.block_spec.is_synchronous])
    painter.windows([(entry, entry.exposed) for entry in profile.traffic if is_whole and entry.operand.is_output])
    name = "the whole call" if is_whole else "a steady step of the grid"
    spans = spans_of(painter.drafts, _MOST_SPANS)
    return (Timeline(name=name, runs=round(weights[kind]), seconds=painter.now, spans=spans),)


class _Painter:
    def __init__(self, profile: Profile, timing: Timing) -> None:
        self._profile, self._timing = profile, timing
        self._lines: dict[Op | None, tuple[str, int]] = {None: line_of(profile.statics.kernel.function)[:2]}
        self.drafts: list[SpanDraft] = []
        self.now = 0.0

    def _add(self, track: str, name: str, bound: str, start: float, seconds: float, op: Op | None = None) -> None:
        if op and op not in self._lines:
            self._lines[op] = found[:2] if (found := line_of(op.ir)).file else self._lines[None]
        if seconds > 0:
            self.drafts.append(SpanDraft(track, name, bound, start, seconds, *self._lines[op]))

    def bookkeeping(self) -> None:
        self._add(CORE, "the step's bookkeeping", "grid overhead", self.now, self._timing.step_seconds)
        self.now += self._timing.step_seconds

    def stretches(self, runs: Mapping[int, float]) -> None:
        """The trips of a loop are drawn together: a few in full, and then the rest as one span."""
        for number, count in sorted(runs.items()):
            stretch, seconds = self._profile.statics.stretches[number], float(self._timing.stretches[number])
            shown = min(int(count), _TRIPS_SHOWN) if len(self.drafts) < _MOST_DRAFTS and stretch.runs else 0
            length = max((run.start + run.cycles for run in (*stretch.runs, *stretch.stalls)), default=1)
            for trip in range(shown):
                start, scale = self.now + trip * seconds, seconds / length
                for run in _joined(stretch.runs):
                    self._add(
                        run.unit,
                        _name(run.op),
                        BOUND_OF[run.unit],
                        start + run.start * scale,
                        run.cycles * scale,
                        run.op,
                    )
                for run in stretch.stalls:
                    self._add(
                        _STALLS, f"{_name(run.op)} waits", STALL, start + run.start * scale, run.cycles * scale, run.op
                    )
            name = f"{count - shown:,.0f} more trips" if shown else "code" if stretch.runs else "scalar code"
            self._add(CORE, name, "inner", self.now + shown * seconds, (count - shown) * seconds, stretch.ops[-1])
            self.now += count * seconds

    def traced_step(self) -> None:
        """The middle one of those that were traced."""
        events, (tasks, table, _) = self._profile.schedule.trace, self._timing.played
        starts = [at for at, event in enumerate(events) if isinstance(event, Computing) and not event.runs]
        first, last = [*starts, len(events)][(len(starts) - 1) // 2 :][:2]
        origin, opening = table.starts[first] - self.now, self.now
        for at, event in enumerate(events[:last]):
            start, task = table.starts[at] - origin, tasks[at]
            if isinstance(event, Starting):
                bound, end = "interconnect" if TO_OTHERS in task.resources else "HBM", start + task.duration
                self._add(task.resources[0], "copy", bound, max(start, opening), end - max(start, opening), event.op)
            elif at == first:
                self.bookkeeping()
            elif at > first and isinstance(event, Computing):
                self.stretches(event.runs)
            elif at > first and isinstance(event, Waiting):
                self._add(_STALLS, "wait for a DMA", STALL, self.now, start - self.now - 1e-15, event.op)
                self.now = start

    def windows(self, sizes: list[tuple[Traffic, float]], start: float | None = None) -> None:
        """They move one after another, from `start` or else from now. Writing hides the latency of reading."""
        engines, moving = self._timing.engines, [pair for pair in sizes if pair[1]]
        time = (self.now if start is None else start) + engines.latency * (
            len({entry.operand.kind for entry, _ in moving}) == 1
        )
        for entry, size in sorted(moving, key=lambda pair: not pair[0].operand.is_output):
            seconds = size * (1 + entry.pieces_per_byte * engines.piece_bytes) / engines.hbm_rate
            self._add(_WINDOWS, entry.operand.name, "HBM", time, seconds)
            time += seconds
            self._add(_STALLS, f"wait for {entry.operand.name}", STALL, self.now, time - self.now)
            self.now = max(self.now, time)


def _name(op: Op) -> str:
    return op.name.rpartition(".")[2]


def _joined(runs: list[Run]) -> Iterator[Run]:
    """The runs of an op that follow one another without a gap are one."""
    open_runs: dict[str, Run] = {}
    for run in runs:
        last = open_runs.get(run.unit)
        if last and last.op is run.op and run.start <= last.start + last.cycles + 1e-6:
            run = last._replace(cycles=last.cycles + run.cycles)
        elif last:
            yield last
        open_runs[run.unit] = run
    yield from open_runs.values()

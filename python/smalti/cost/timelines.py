"""Timelines of predicted activity, and their export in the Trace Event Format, which Perfetto opens."""

import dataclasses
from collections.abc import Iterable, Iterator

from smalti.cost.wording import place

Json = dict[str, object]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Span:
    """An interval in which one unit, DMA engine or link is busy.

    Attributes:
        track: The name of that unit, engine or link.
        bound: The busiest resource; "stall" for a wait; or "inner" for a loop, a branch or a kernel.
        start: Seconds from the start of the timeline.
        bytes: The HBM in use during the span. It is set only on the core's track of a program.
    """

    track: str = ""
    name: str = ""
    bound: str = ""
    start: float = 0.0
    seconds: float = 0.0
    file: str = ""
    line: int = 0
    scope: str = ""
    bytes: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timeline:
    """The spans of one run of a program, one iteration of a loop, or one grid step.

    It repeats `runs` times, and `start` is when the first run begins.
    """

    name: str = ""
    runs: int = 1
    start: float = 0.0
    seconds: float = 0.0
    spans: tuple[Span, ...] = ()

    @property
    def tracks(self) -> dict[str, list[Span]]:
        """The spans of each track, sorted by their start."""
        tracks: dict[str, list[Span]] = {span.track: [] for span in self.spans}
        for span in sorted(self.spans, key=lambda span: span.start):
            tracks[span.track].append(span)
        return tracks


def as_trace(timelines: Iterable[tuple[str, Timeline]]) -> Json:
    """Converts titled timelines to a trace. Each timeline becomes a process, and each of its tracks a thread."""
    events: list[Json] = []
    for process, (title, timeline) in enumerate(timelines, 1):
        events += _events(process, title, timeline)
    return {"displayTimeUnit": "ns", "traceEvents": events}


def _events(process: int, title: str, timeline: Timeline) -> Iterator[Json]:
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}
    for number, (track, spans) in enumerate(timeline.tracks.items()):
        ids = {"pid": process, "tid": 1000 * process + number}
        yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": track}}
        end = 0
        for span in spans:
            # Perfetto counts nanoseconds, and drops a slice that starts before the last one ends.
            start = max(end, round((timeline.start + span.start) * 1e9))
            end = max(start, round((timeline.start + span.start + span.seconds) * 1e9))
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            details = {
                "file": span.file,
                "line": span.line,
                "source": place(span.file, span.line),
                "scope": span.scope,
                "runs": timeline.runs,
            }
            yield {"ph": "X", "name": span.name, "cat": span.bound, **ids, **times, "args": details}
            if span.bytes:
                yield {"ph": "C", "name": "HBM", "pid": process, "ts": start / 1e3, "args": {"bytes": span.bytes}}

"""Timelines in the Trace Event Format, which Perfetto and Chrome's tracing open."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from smalti.cost import wording
from smalti.cost.records import Estimate, Timeline

Event = dict[str, Any]


def as_trace(estimates: Sequence[Estimate]) -> dict[str, Any]:
    """Each timeline is a process, and each of its tracks a thread."""
    named = ((f"{each.target}: {name}", one) for each in estimates for name, one in _timelines(each))
    events = (_events(number, *pair) for number, pair in enumerate(named, 1))
    return {"displayTimeUnit": "ns", "traceEvents": list(itertools.chain.from_iterable(events))}


def _timelines(estimate: Estimate) -> Iterator[tuple[str, Timeline]]:
    yield from ((timeline.name, timeline) for timeline in estimate.timelines)
    yield from ((f"{kernel.name}, {one.name}", one) for kernel in estimate.kernels for one in kernel.timelines)


def _events(process: int, name: str, timeline: Timeline) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
    for number, (track, spans) in enumerate(timeline.tracks.items()):
        ids = {"pid": process, "tid": 1000 * process + number}
        yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": track}}
        end = 0
        for span in spans:
            # Perfetto counts nanoseconds, and drops a slice that starts before the last one ends.
            start = max(end, round((timeline.start + span.start) * 1e9))
            end = max(start, round((timeline.start + span.start + span.seconds) * 1e9))
            times, facts = {"ts": start / 1e3, "dur": (end - start) / 1e3}, {"file": span.file, "line": span.line}
            facts |= {"source": wording.place(span.file, span.line), "scope": span.scope, "runs": timeline.runs}
            yield {"ph": "X", "name": span.name, "cat": span.bound, **ids, **times, "args": facts}
            if span.bytes:
                yield {"ph": "C", "name": "HBM", "pid": process, "ts": start / 1e3, "args": {"bytes": span.bytes}}

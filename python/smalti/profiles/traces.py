"""Reads a .trace.json, which is in Chrome's trace event format."""

import collections
import json
from typing import Any

from smalti.profiles.records import (
    MODULES_LINE,
    OPS_LINE,
    DeviceEvents,
    ProfileError,
    RecordedEvent,
    TimeSpan,
    device_span,
    first_tpu,
)

_PROFILERS_EVENT_LIMIT = 1_000_000

_Json = dict[str, Any]


def read_trace(data: bytes) -> DeviceEvents:
    """Returns the events of the first TPU in a trace."""
    try:
        trace = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ProfileError(f"it is cut short, or is not JSON ({error})") from None
    try:
        return _first_device(trace if isinstance(trace, list) else trace["traceEvents"])
    except ProfileError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
        reason = f"a field {error} is missing" if isinstance(error, KeyError) else error
        raise ProfileError(f"it is not a trace that jax.profiler wrote ({reason})") from None


def _first_device(events: list[_Json]) -> DeviceEvents:
    processes: dict[str, int] = {}
    threads: dict[tuple[int, str], int] = {}
    spans = collections.defaultdict[tuple[int, int | None], list[_Json]](list)
    for event in events:
        if event.get("ph") == "X":
            spans[event["pid"], event["tid"]].append(event)
        elif event.get("name") == "process_name":
            processes[event["args"]["name"]] = event["pid"]
        elif event.get("name") == "thread_name":
            threads[event["pid"], event["args"]["name"]] = event["tid"]

    def line(process: str, name: str) -> list[_Json]:
        return spans[processes[process], threads.get((processes[process], name))]

    device = first_tpu({process: bool(line(process, OPS_LINE)) for process in processes})
    ops, modules = (list(map(_event, line(device, name))) for name in (OPS_LINE, MODULES_LINE))
    notes = []
    if len(events) >= _PROFILERS_EVENT_LIMIT:
        notes.append(f"the profiler cuts a trace at {_PROFILERS_EVENT_LIMIT:,} events; its .xplane.pb has them all")
    return DeviceEvents(device, ops, modules, notes=tuple(notes))


def _event(event: _Json) -> RecordedEvent:
    details = event.get("args", {})
    span = TimeSpan(round(float(event["ts"]) * 1e6), round(float(event.get("dur", 0)) * 1e6))
    return RecordedEvent(str(event["name"]), span, device_span(details), details)

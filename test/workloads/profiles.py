"""Writes small profiles in both of the profiler's formats, from one description."""

import gzip
import json
from typing import NamedTuple

from jax.profiler import ProfileData
from jaxlib import _hlo


class Run(NamedTuple):
    """One event. `text` is a module's name or an op's line of HLO, and times are in microseconds."""

    text: str
    start: float
    duration: float
    details: dict = {}  # noqa: RUF012
    on_device: tuple[float, float] | None = None


def back_to_back(runs, start=0.0):
    """Returns events for `(text, duration)` or `(text, duration, details)`, each after the one before."""
    events = []
    for text, duration, *details in runs:
        events.append(Run(text, start, duration, *details))
        start += duration
    return events


def _device_stats(run):
    times = zip(("device_offset_ps", "device_duration_ps"), run.on_device or (), strict=False)
    return {name: round(time * 1e6) for name, time in times}


def write_trace(path, devices):
    """Writes a .trace.json.gz. `devices` maps the name of each device to its lines, and each line to its events."""
    events = []
    for pid, (device, lines) in enumerate(devices.items()):
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": device}})
        for tid, (line, runs) in enumerate(lines.items()):
            events.append({"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": line}})
            for run in runs:
                name, is_op, _ = run.text.partition(" = ")
                args = {key: str(value) for key, value in (run.details | _device_stats(run)).items()}
                args |= {"long_name": run.text} if is_op else {}
                place = {"pid": pid, "tid": tid, "ts": run.start, "dur": run.duration}
                events.append({"ph": "X", **place, "name": name.lstrip("%"), "args": args})
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": [*events, {}]}).encode(), 1))
    return path


def write_xplane(path, devices, kind="TPU v6 Lite", hlo=None):
    """Writes a .xplane.pb. `hlo` maps the names of modules to their text."""
    planes = [_plane(device, lines, {"device_type_string": kind}) for device, lines in devices.items()]
    protos = [Run(name, 0, 0, {"Hlo Proto": _hlo_proto(text)}) for name, text in (hlo or {}).items()]
    planes.append(_plane("/host:metadata", {"": protos}, {}))
    path.write_bytes(ProfileData.text_proto_to_serialized_xspace("\n".join(planes)))
    return path


def _hlo_proto(text):
    module = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    size = len(module)
    return bytes([10, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + module


def _plane(name, lines, own_stats):
    stat_ids, event_ids, parts = {}, {}, [f'name: "{name}"']

    def stats(values):
        words = []
        for key, value in values.items():
            if isinstance(value, bytes):
                value = 'bytes_value: "' + "".join(f"\\{byte:03o}" for byte in value) + '"'
            else:
                value = f"int64_value: {value}" if isinstance(value, int) else f"str_value: {json.dumps(value)}"
            words.append(f"stats {{ metadata_id: {stat_ids.setdefault(key, len(stat_ids) + 1)} {value} }}")
        return " ".join(words)

    for line, runs in lines.items():
        events = []
        for run in runs:
            if run.text not in event_ids:
                number = event_ids[run.text] = len(event_ids) + 1
                metadata = f"id: {number} name: {json.dumps(run.text)} {stats(run.details)}"
                parts.append(f"event_metadata {{ key: {number} value {{ {metadata} }} }}")
            times = f"offset_ps: {round(run.start * 1e6)} duration_ps: {round(run.duration * 1e6)}"
            events.append(f"events {{ metadata_id: {event_ids[run.text]} {times} {stats(_device_stats(run))} }}")
        parts.append(f'lines {{ name: "{line}" {" ".join(events)} }}')
    parts.append(stats(own_stats))
    parts += [f'stat_metadata {{ key: {at} value {{ id: {at} name: "{key}" }} }}' for key, at in stat_ids.items()]
    return f"planes {{ {' '.join(parts)} }}"

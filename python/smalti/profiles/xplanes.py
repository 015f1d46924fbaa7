"""Reads a .xplane.pb.

`jax.profiler.ProfileData` gives the events. It hides what all events of one op share, such as their source line, and
the HLO modules. Those are read from the protocol buffer itself, by the field numbers of XLA's `xplane.proto`.
"""

import collections
import re
import warnings
from collections.abc import Iterator

import jax.profiler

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

_SPACE_PLANES = 1
_PLANE_NAME, _PLANE_EVENT_METADATA, _PLANE_STAT_METADATA = 2, 4, 5
_MAP_KEY, _MAP_VALUE = 1, 2
_METADATA_NAME, _METADATA_STATS = 2, 5
_STAT_ID, _STAT_UNSIGNED, _STAT_SIGNED, _STAT_STRING, _STAT_BYTES, _STAT_REFERENCE = 1, 3, 4, 5, 6, 7
_HLO_MODULE = 1

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_DAMAGED = "it is cut short or damaged, or is no profile"

_Details = dict[str, object]


def read_xplane(data: bytes) -> DeviceEvents:
    """Returns the events of the first TPU in a serialized `XSpace`."""
    raw_planes = {plane.text(_PLANE_NAME): plane for plane in _Message(memoryview(data)).messages(_SPACE_PLANES)}
    try:
        space = jax.profiler.ProfileData.from_serialized_xspace(data)
    except RuntimeError:
        raise ProfileError(_DAMAGED) from None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)  # jaxlib's own.
        planes = {plane.name: plane for plane in space.planes}
        has_ops = {name: next(_line(plane, OPS_LINE), None) is not None for name, plane in planes.items()}
        name = first_tpu(has_ops)
        details = dict(_event_metadata(raw_planes[name]))
        ops, modules = (
            [_event(event, details) for event in _line(planes[name], line)] for line in (OPS_LINE, MODULES_LINE)
        )
        kind = dict(planes[name].stats).get("device_type_string")
    stored = _event_metadata(raw_planes["/host:metadata"]) if "/host:metadata" in raw_planes else ()
    protos = {
        module: bytes(_Message(proto).data(_HLO_MODULE))
        for module, stats in stored
        if isinstance(proto := stats.get("Hlo Proto"), memoryview)
    }
    return DeviceEvents(name, ops, modules, kind, protos)


def _line(plane: jax.profiler.ProfilePlane, name: str) -> Iterator[jax.profiler.ProfileEvent]:
    return (event for line in plane.lines if line.name == name for event in line.events)


def _event(event: jax.profiler.ProfileEvent, metadata: dict[str, _Details]) -> RecordedEvent:
    stats, details = dict(event.stats), metadata.setdefault(event.name, {})
    for key, value in stats.items():  # An op's details can stand on its events too.
        details.setdefault(key, value)
    span = TimeSpan(round(event.start_ns * 1000), round(event.duration_ns * 1000))
    return RecordedEvent(str(details.get("name", event.name)), span, device_span(stats), details)


def _event_metadata(plane: "_Message") -> Iterator[tuple[str, _Details]]:
    """Yields the name of each kind of event with its statistics. An op's events are named by its whole line of HLO."""
    names = {
        entry.number(_MAP_KEY): _Message(entry.data(_MAP_VALUE)).text(_METADATA_NAME)
        for entry in plane.messages(_PLANE_STAT_METADATA)
    }
    for entry in plane.messages(_PLANE_EVENT_METADATA):
        metadata = _Message(entry.data(_MAP_VALUE))
        name, details = metadata.text(_METADATA_NAME), _Details()
        for stat in metadata.messages(_METADATA_STATS):
            details[names.get(stat.number(_STAT_ID), "")] = _stat_value(stat, names)
        if op := re.match(r"%?([\w.-]+) = ", name):
            details |= {"name": op[1], "long_name": name}
        yield name, details


def _stat_value(stat: "_Message", names: dict[int, str]) -> object:
    if reference := stat.number(_STAT_REFERENCE):
        return names.get(reference, "")
    return stat.number(_STAT_UNSIGNED) or stat.number(_STAT_SIGNED) or stat.data(_STAT_BYTES) or stat.text(_STAT_STRING)


class _Message:
    """The fields of a protocol buffer, by number. A nested message is neither copied nor read until it is asked for."""

    def __init__(self, data: memoryview) -> None:
        self._numbers: dict[int, int] = {}
        self._parts = collections.defaultdict[int, list[memoryview]](list)
        at = 0
        while at < len(data):
            tag, at = _varint(data, at)
            field, kind = divmod(tag, 8)
            if not field or kind not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
                raise ProfileError(_DAMAGED)
            if kind == _VARINT:
                self._numbers[field], at = _varint(data, at)
                continue
            size, at = _varint(data, at) if kind == _DELIMITED else (_FIXED_BYTES[kind], at)
            if at + size > len(data):
                raise ProfileError(_DAMAGED)
            self._parts[field].append(data[at : at + size])
            at += size

    def number(self, field: int) -> int:
        return self._numbers.get(field, 0)

    def data(self, field: int) -> memoryview:
        return self._parts[field][-1] if self._parts[field] else memoryview(b"")

    def text(self, field: int) -> str:
        return str(self.data(field), "utf-8", "replace")

    def messages(self, field: int) -> Iterator["_Message"]:
        return map(_Message, self._parts[field])


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Returns the integer that starts at `at`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ProfileError(_DAMAGED)

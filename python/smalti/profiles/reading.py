"""`read_profile`: finds a profile's file, and sums its events by op."""

import bisect
import collections
import dataclasses
import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from smalti.framework.garbage import collecting_later
from smalti.profiles.records import DeviceEvents, Profile, ProfiledModule, ProfiledOp, ProfileError, RecordedEvent
from smalti.profiles.traces import read_trace
from smalti.profiles.xplanes import read_xplane

MAX_PROFILE_BYTES = 1 << 30
"""The largest file that is read, both as it is stored and after decompression."""

_CHUNK_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_PATTERNS = "*.xplane.pb", "*.trace.json.gz", "*.trace.json"
"""The files that the profiler writes. The first has the most."""
_RUN_FOLDERS = "", "*/", "profile/*/", "plugins/profile/*/"


def read_profile(path: str | os.PathLike[str]) -> Profile:
    """Reads the time of each op on the first TPU, from what `jax.profiler` wrote.

    Args:
        path: A .xplane.pb, a .trace.json.gz, or the folder that holds them. Of several runs, the latest is read.

    Raises:
        ProfileError: If the file is missing, empty, damaged, larger than `MAX_PROFILE_BYTES`, or not from a TPU.
    """
    file, notes = Path(path), list[str]()
    try:
        if file.is_dir():
            file, notes = _latest_in(file)
        with collecting_later():
            events = (read_trace if ".json" in file.name.lower() else read_xplane)(_contents(file))
            ops = sorted(_summed(events), key=lambda op: -op.seconds)
    except (OSError, ProfileError) as error:
        raise ProfileError(f"cannot read the profile {file}: {getattr(error, 'strerror', None) or error}") from None
    runs = collections.Counter(event.name for event in events.modules)
    return Profile(
        path=file,
        ops=tuple(ops),
        device=events.name,
        device_kind=events.kind,
        modules={name: ProfiledModule(count, events.protos.get(name)) for name, count in runs.items()},
        notes=(*notes, *events.notes),
    )


def _latest_in(folder: Path) -> tuple[Path, list[str]]:
    """Returns the first host's file from the latest run, and a note if there are others. Runs are named by time."""
    for runs in _RUN_FOLDERS:
        files = [file for pattern in _PATTERNS for file in sorted(folder.glob(runs + pattern))]
        if files := [file for file in files if not file.name.startswith(".")]:  # macOS adds such files to archives.
            latest, count = max(files, key=lambda file: file.parent), len({file.parent for file in files})
            return latest, [f"{folder} has {count} runs, and this is the latest"] if count > 1 else []
    raise ProfileError("the folder has no .xplane.pb or .trace.json.gz, in it or under plugins/profile")


def _contents(file: Path) -> bytes:
    """Returns the bytes of a file, decompressed if need be."""
    too_large = f"it is past the limit of {MAX_PROFILE_BYTES >> 20:,} MiB"
    if file.stat().st_size > MAX_PROFILE_BYTES:
        raise ProfileError(f"{too_large}; record fewer steps")
    data = bytearray()
    with open(file, "rb") as stored:
        source = gzip.GzipFile(fileobj=stored) if stored.peek().startswith(_GZIP_MAGIC) else stored
        try:
            while chunk := source.read(_CHUNK_BYTES):
                data += chunk
                if len(data) > MAX_PROFILE_BYTES:
                    raise ProfileError(f"{too_large} after decompression; record fewer steps")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ProfileError(f"it is cut short or damaged ({error})") from None
    if not data:
        raise ProfileError("it is empty")
    return bytes(data)


@dataclasses.dataclass
class _OpTotal:
    """The sums over an op's events, in picoseconds."""

    first: RecordedEvent
    calls: int = 0
    duration: int = 0
    device_duration: int = 0


def _summed(events: DeviceEvents) -> Iterator[ProfiledOp]:
    """Yields each op with its own time, which leaves out that of the events inside its own."""
    runs = sorted(events.modules, key=lambda run: run.span)
    starts = [run.span.start for run in runs]
    totals: dict[tuple[str, str, str], _OpTotal] = {}
    enclosing: list[tuple[int, _OpTotal]] = []
    for event, (start, duration) in _in_order(events.ops):
        position = bisect.bisect_right(starts, event.span.start + event.span.duration // 2)
        key = runs[position - 1].name if position else "", event.name, str(event.details.get("long_name", ""))
        total = totals.setdefault(key, _OpTotal(event))
        total.calls += 1
        total.duration += event.span.duration
        total.device_duration += duration
        while enclosing and enclosing[-1][0] <= start + duration // 2:  # The middle, since the ends are rounded.
            enclosing.pop()
        if enclosing and duration:
            enclosing[-1][1].duration -= event.span.duration
            enclosing[-1][1].device_duration -= duration
        enclosing.append((start + duration, total))
    for (module, name, hlo), total in totals.items():
        details = total.first.details
        yield ProfiledOp(
            name=name,
            calls=total.calls,
            seconds=max(total.duration, 0) / 1e12,
            device_seconds=max(total.device_duration, 0) / 1e12,
            module=module,
            hlo=hlo,
            category=str(details.get("hlo_category", "")),
            scope=str(details.get("tf_op", "")).removesuffix(":"),
            source=str(details.get("source", "")),
            flops=_count(details.get("model_flops")) or _count(details.get("flops")),
            bytes_accessed=_count(details.get("bytes_accessed")),
        )


def _count(detail: object) -> int:
    """Returns a count, which a trace holds as text, or 0 if XLA gave none."""
    return int(str(detail)) if re.fullmatch(r"\d{1,18}", str(detail)) else 0


def _in_order(events: Sequence[RecordedEvent]) -> list[tuple[RecordedEvent, tuple[int, int]]]:
    """Returns the events with their spans by the best clock that they all have. A loop comes before its body."""
    spans = [event.device_span for event in events if event.device_span]
    if len(spans) < len(events):
        spans = [event.span for event in events]
    return sorted(zip(events, spans, strict=True), key=lambda pair: (pair[1][0], -pair[1][1]))

"""What `read_profile` returns, and what each file format gives it."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class ProfileError(ValueError):
    """A profile cannot be read, or cannot be compared with a prediction."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProfiledOp:
    """One HLO instruction of one module, summed over its calls.

    Attributes:
        seconds: The duration of its events, less that of the ops inside it, such as a loop's body.
        device_seconds: The same by the device's own clock, where the profile has that. The profiler rescales events to
            align them with the host's clock, so this is the more exact.
        module: The name of its module in `Profile.modules`, or "" if the profile does not say.
        hlo: Its line of HLO, with the types of its operands.
        category: XLA's name for its kind, such as "loop fusion".
        scope: JAX's name for it, such as "jit(step)/attention/dot_general".
        source: The `file:line` that it came from.
        flops, bytes_accessed: XLA's counts for one call.
    """

    name: str
    calls: int
    seconds: float
    device_seconds: float
    module: str = ""
    hlo: str = dataclasses.field(default="", repr=False)
    category: str = ""
    scope: str = ""
    source: str = ""
    flops: int = 0
    bytes_accessed: int = 0

    @property
    def is_kernel(self) -> bool:
        """Whether its HLO is a call of a Pallas kernel."""
        return '"tpu_custom_call"' in self.hlo

    @property
    def stem(self) -> str:
        """Its name without the number that XLA adds. For a kernel, that is the kernel's name."""
        return re.sub(r"(\.\d+|\.clone)+$", "", self.name)


@dataclasses.dataclass(frozen=True)
class ProfiledModule:
    """A compiled program: how often it ran, and its serialized `HloModuleProto` if the profile has that."""

    runs: int
    proto: bytes | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """What the first TPU of a profile ran.

    Attributes:
        path: The file that was read.
        device_kind: The kind of chip, such as "TPU v6 Lite". A .trace.json.gz does not name it.
        ops: Slowest first. Ops of different modules can have the same name.
        modules: By name and fingerprint, as in "jit_step(1234)".
        notes: What the profile may leave out.
    """

    path: Path
    ops: tuple[ProfiledOp, ...] = dataclasses.field(repr=False)
    device: str = "/device:TPU:0"
    device_kind: str | None = None
    modules: Mapping[str, ProfiledModule] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def seconds(self) -> float:
        """The time for which the device was running ops."""
        return sum(op.seconds for op in self.ops)


OPS_LINE, MODULES_LINE = "XLA Ops", "XLA Modules"
"""The names of a device's two tracks, in both formats."""


class TimeSpan(NamedTuple):
    """A start and a duration, in picoseconds."""

    start: int
    duration: int


class RecordedEvent(NamedTuple):
    """One run of an op or a module. `details` has the profiler's own keys, such as "long_name" and "tf_op"."""

    name: str
    span: TimeSpan
    device_span: TimeSpan | None
    details: Mapping[str, object]


class DeviceEvents(NamedTuple):
    """The events of one device. `protos` has the HLO of modules, by their names."""

    name: str
    ops: list[RecordedEvent]
    modules: list[RecordedEvent]
    kind: str | None = None
    protos: Mapping[str, bytes] = {}
    notes: tuple[str, ...] = ()


def device_span(stats: Mapping[str, str | int]) -> TimeSpan | None:
    """Returns an event's span by the device's own clock, if it has one."""
    if "device_offset_ps" not in stats or "device_duration_ps" not in stats:
        return None
    return TimeSpan(int(stats["device_offset_ps"]), int(stats["device_duration_ps"]))


def first_tpu(has_ops: Mapping[str, bool]) -> str:
    """Returns the name of the first TensorCore that ran ops, given all the devices and hosts of a profile."""
    numbers = {name: int(found[1]) for name in has_ops if (found := re.search(r"/device:TPU:(\d+)", name))}
    if busy := [name for name in numbers if has_ops[name] and "SparseCore" not in name]:
        return min(busy, key=numbers.__getitem__)
    if numbers:
        raise ProfileError("no TPU ran an op while it was recorded; call block_until_ready() before the trace ends")
    if not has_ops:
        raise ProfileError("it has no events")
    platform = "GPU" if any("/device:GPU" in name for name in has_ops) else "CPU"
    raise ProfileError(f"it was recorded on a {platform}, and smalti reads only profiles from a TPU")

"""What `cost-annotate` finds, as plain values. `smalti.cost.annotations` stores them in the IR.

Every field has a default, so that an annotation written by an earlier release still opens.
"""

import dataclasses
from collections.abc import Mapping
from typing import Self, TypeVar

BOUNDS = ("matrix", "vector", "transcendental", "cross-lane", "load/store", "HBM", "interconnect", "grid overhead")

Number = TypeVar("Number", int, float)


def add_maps(a: Mapping[str, Number], b: Mapping[str, Number]) -> dict[str, Number]:
    return {key: a.get(key, 0) + b.get(key, 0) for key in {**a, **b}}


def scale_map(a: Mapping[str, Number], times: int) -> dict[str, Number]:
    return {key: value * times for key, value in a.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cost:
    """Counts and time that add and scale: of one op, one source line, one kernel or one program.

    Attributes:
        flops: Arithmetic on logical shapes, `matmul_flops` included and transcendentals left out.
        matmul_flops: 2 for each multiply-add of a matrix product or convolution.
        transcendentals: Elements that go through exp, log, tanh, a root and the like.
        bytes_accessed: Bytes read from and written to HBM.
        seconds: Predicted time.
        work: Instructions on vregs, by hardware unit. Only kernels have any.
        unit_seconds: How long each resource of `BOUNDS` is busy. These overlap, so they do not sum to `seconds`.
        ici_bytes: Bytes that one device sends to others, by mesh axis.
        ici_latency: Hops that collectives wait for, by mesh axis.
    """

    flops: int = 0
    matmul_flops: int = 0
    transcendentals: int = 0
    bytes_accessed: int = 0
    seconds: float = 0.0
    work: Mapping[str, int] = dataclasses.field(default_factory=dict)
    unit_seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    ici_bytes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    ici_latency: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @property
    def bound(self) -> str | None:
        """The busiest resource, one of `BOUNDS`; None where nothing is done."""
        busy = {unit: seconds for unit, seconds in self.unit_seconds.items() if seconds}
        return max(busy, key=busy.__getitem__) if busy else None

    def __add__(self, other: "Cost") -> "Cost":
        if not isinstance(other, Cost):
            return NotImplemented
        return Cost(
            flops=self.flops + other.flops,
            matmul_flops=self.matmul_flops + other.matmul_flops,
            transcendentals=self.transcendentals + other.transcendentals,
            bytes_accessed=self.bytes_accessed + other.bytes_accessed,
            seconds=self.seconds + other.seconds,
            work=add_maps(self.work, other.work),
            unit_seconds=add_maps(self.unit_seconds, other.unit_seconds),
            ici_bytes=add_maps(self.ici_bytes, other.ici_bytes),
            ici_latency=add_maps(self.ici_latency, other.ici_latency),
        )

    def __mul__(self, times: int) -> "Cost":
        return Cost(
            flops=self.flops * times,
            matmul_flops=self.matmul_flops * times,
            transcendentals=self.transcendentals * times,
            bytes_accessed=self.bytes_accessed * times,
            seconds=self.seconds * times,
            work=scale_map(self.work, times),
            unit_seconds=scale_map(self.unit_seconds, times),
            ici_bytes=scale_map(self.ici_bytes, times),
            ici_latency=scale_map(self.ici_latency, times),
        )

    __rmul__ = __mul__

    @classmethod
    def of(cls, cost: "Cost", **details: object) -> Self:
        """The figures of `cost` in this class, with the fields that it adds: `LineCost.of(total, line=3)`."""
        figures = {field.name: getattr(cost, field.name) for field in dataclasses.fields(Cost)}
        return cls(**(figures | details))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineCost(Cost):
    """The ops of one line of the user's source, summed over every time that they run."""

    file: str = ""
    line: int = 0
    ops: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unknown:
    """Something whose cost cannot be read from the IR.

    Attributes:
        kind: "trip count", "custom call" or "op".
        key: The name under which to supply it: `file.py:line` for a loop, else the call's target or the op's name.
        message: What was assumed in its place.
    """

    kind: str = ""
    key: str = ""
    message: str = ""
    file: str = ""
    line: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Buffer:
    """One use of VMEM. `kind` is "input", "output", "scratch" or "spill"; `bytes` counts padding and every copy."""

    name: str = ""
    kind: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    copies: int = 1
    bytes: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelCost(Cost):
    """One call of a Mosaic kernel, over its whole grid.

    Attributes:
        calls: How often the program calls it. The other figures are for one call.
        vmem: What `vmem_bytes` is made of.
        vmem_limit_bytes: What the kernel may use.
        lines: Cost by source line, dearest first.
        relayouts: The part of `lines` that only changes vector layouts, dearest first.
        notes: Assumptions that the figures rest on.
    """

    name: str = ""
    target: str = ""
    file: str = ""
    line: int = 0
    calls: int = 1
    grid: tuple[int, ...] = ()
    vmem: tuple[Buffer, ...] = ()
    vmem_limit_bytes: int = 0
    lines: tuple[LineCost, ...] = ()
    relayouts: tuple[LineCost, ...] = ()
    unknowns: tuple[Unknown, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def vmem_bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.vmem)

    @property
    def fits(self) -> bool:
        return self.vmem_bytes <= self.vmem_limit_bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate(Cost):
    """One run of a whole program.

    Attributes:
        unfused_bytes: The HBM traffic if every op read its operands and wrote its results.
        peak_hbm_bytes: The most that is live at once.
        devices: How many devices run the program.
        per_device: Whether the figures are for one of several devices.
        kernels: The Mosaic kernels, in program order.
        lines: Cost by source line, dearest first. A kernel counts at the line that calls it.
        unknowns: What the figures leave out or guess.
        notes: Assumptions that the figures rest on.
    """

    name: str = ""
    target: str = ""
    unfused_bytes: int = 0
    peak_hbm_bytes: int = 0
    devices: int = 1
    per_device: bool = False
    kernels: tuple[KernelCost, ...] = ()
    lines: tuple[LineCost, ...] = ()
    unknowns: tuple[Unknown, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def vmem_bytes(self) -> int:
        """The most VMEM that any one kernel needs."""
        return max((kernel.vmem_bytes for kernel in self.kernels), default=0)

"""What `cost-annotate` finds, as plain values. `smalti.cost.annotations` stores them in the IR.

Every field has a default, so that an annotation written by an earlier release still opens.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

from smalti.targets import Target, get_system
from smalti.targets.flags import vmem_remedy
from smalti.targets.gpus import Device

BOUNDS = (
    "matrix",
    "vector",
    "transcendental",
    "cross-lane",
    "load/store",
    "HBM",
    "interconnect",
    "grid overhead",
    "host link",
    "latency",
    "scalar",
)
NATIVE_LAYOUTS = "the kernel is costed in native layouts"
"""Part of the note on a kernel whose cost leaves out relayouts."""
_REMEDIES = {
    "trip count": "trips={{{key!r}: N}}, or the pass option trips={key}=N",
    "size": "a concrete array for the argument that it comes from, or trips={{{key!r}: N}}",
    "op": "costs={{{key!r}: Cost(...)}}, a rule in COST_RULES, or a smalti.given_cost attribute",
    "price": "an entry in smalti_passes.prices.PRICES, or a rule in COST_RULES",
}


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
        return Cost.total([(self, 1), (other, 1)])

    def __mul__(self, times: int) -> "Cost":
        return Cost.total([(self, times)])

    __rmul__ = __mul__

    @staticmethod
    def total(terms: Iterable[tuple["Cost", int]]) -> "Cost":
        """The sum of costs, each so many times."""
        flops = matmul_flops = transcendentals = size = 0
        seconds = 0.0
        maps: tuple[dict, ...] = {}, {}, {}, {}
        for cost, times in terms:
            flops += cost.flops * times
            matmul_flops += cost.matmul_flops * times
            transcendentals += cost.transcendentals * times
            size += cost.bytes_accessed * times
            seconds += cost.seconds * times
            for sums, part in zip(maps, (cost.work, cost.unit_seconds, cost.ici_bytes, cost.ici_latency), strict=True):
                for key, value in part.items():
                    sums[key] = sums.get(key, 0) + value * times
        return Cost(
            flops=flops,
            matmul_flops=matmul_flops,
            transcendentals=transcendentals,
            bytes_accessed=size,
            seconds=seconds,
            work=maps[0],
            unit_seconds=maps[1],
            ici_bytes=maps[2],
            ici_latency=maps[3],
        )

    @classmethod
    def of(cls, cost: "Cost", **details: Any) -> Self:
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
        kind: "trip count", "custom call" or "op"; or in a kernel "price" for an op, and "size" for a DMA.
        key: The name under which to supply it: `file.py:line` for a loop, else the call's target or the op's name.
        message: What was assumed in its place.
    """

    kind: str = ""
    key: str = ""
    message: str = ""
    file: str = ""
    line: int = 0

    @property
    def remedy(self) -> str:
        """How to supply it."""
        return _REMEDIES.get(self.kind, _REMEDIES["op"]).format(key=self.key)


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
class Live:
    """The arrays of one argument, or of one line, that are in HBM at the peak. `largest` is the type of one of them."""

    name: str = ""
    file: str = ""
    line: int = 0
    largest: str = ""
    arrays: int = 1
    bytes: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Span:
    """Something that takes a unit, an engine or a link for a while.

    Attributes:
        bound: Its busiest resource; "stall" for a wait; or "inner" for a loop, a branch or a kernel.
        start: From the start of its timeline.
        bytes: What is live in HBM meanwhile. Only the spans of a program's core have it.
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
    """One run of a program, one trip of a loop, or one step of a grid. It first starts at `start`."""

    name: str = ""
    runs: int = 1
    start: float = 0.0
    seconds: float = 0.0
    spans: tuple[Span, ...] = ()

    @property
    def tracks(self) -> dict[str, list[Span]]:
        """The spans of each track, in the order of their starts."""
        tracks = {span.track: list[Span]() for span in self.spans}
        for span in sorted(self.spans, key=lambda span: span.start):
            tracks[span.track].append(span)
        return tracks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Advice:
    """A change, with the `seconds` and the `bytes` of memory that it is predicted to save."""

    kind: str = ""
    message: str = ""
    file: str = ""
    line: int = 0
    seconds: float = 0.0
    bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Peaks:
    """What a target can do at best. Its flops are on 16-bit matrices."""

    flops_per_second: float = 0.0
    bytes_per_second: float = 0.0
    hbm_bytes: float = 0.0

    @classmethod
    def of(cls, chip: Target | Device) -> Self:
        if isinstance(chip, Device):
            return cls(chip.tensor_tflops * 1e12, chip.dram_gbps * 1e9, chip.dram_bytes)
        return cls(chip.bf16_flops_per_second, chip.hbm_bytes_per_second * chip.hbm_rating, chip.hbm_bytes)

    def flops_share(self, cost: Cost) -> float:
        return cost.flops / (self.flops_per_second * cost.seconds) if cost.seconds else 0.0

    def bandwidth_share(self, cost: Cost) -> float:
        return cost.bytes_accessed / (self.bytes_per_second * cost.seconds) if cost.seconds else 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelCost(Cost):
    """One call of a Mosaic kernel, over its whole grid.

    Attributes:
        calls: How often the program calls it. The other figures are for one call.
        position: Which of the module's `tpu_custom_call`s it is, and so which of `smalti.lower`'s kernels.
        vmem: What `vmem_bytes` is made of.
        vmem_limit_bytes: What the kernel may use.
        vmem_capacity_bytes: The most that any setting can raise that to.
        smem_bytes, smem_limit_bytes: The same for its tables and scalars, with no padding.
        lines: Cost by source line, dearest first.
        relayouts: The part of `lines` that only changes vector layouts, dearest first.
        timelines: That of a steady step. Of a program's calls that are alike, only the first has it.
        advice: Changes to the kernel. Their gains are for one call.
        notes: Assumptions that the figures rest on.
        depends_on_data: Whether a branch or a block's index had to be guessed, since it comes from an unknown value.
    """

    name: str = ""
    target: str = ""
    peaks: Peaks = Peaks()
    file: str = ""
    line: int = 0
    calls: int = 1
    position: int = 0
    grid: tuple[int, ...] = ()
    vmem: tuple[Buffer, ...] = ()
    vmem_limit_bytes: int = 0
    vmem_capacity_bytes: int = 0
    smem_bytes: int = 0
    smem_limit_bytes: int = 0
    lines: tuple[LineCost, ...] = ()
    relayouts: tuple[LineCost, ...] = ()
    timelines: tuple[Timeline, ...] = dataclasses.field(default=(), repr=False)
    advice: tuple[Advice, ...] = ()
    unknowns: tuple[Unknown, ...] = ()
    notes: tuple[str, ...] = ()
    depends_on_data: bool = False

    @property
    def vmem_bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.vmem)

    @property
    def vmem_remedy(self) -> str:
        """What to do if the kernel is over its limit on VMEM."""
        return vmem_remedy(self.vmem_bytes, self.vmem_capacity_bytes or self.vmem_bytes)

    @property
    def fits(self) -> bool:
        return self.vmem_bytes <= self.vmem_limit_bytes and self.smem_bytes <= self.smem_limit_bytes

    def _repr_html_(self) -> str:
        from smalti.report.page import render_cost

        return render_cost(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate(Cost):
    """One run of a whole program.

    Attributes:
        unfused_bytes: The HBM traffic if every op read its operands and wrote its results.
        peak_hbm_bytes: The most that is live at once.
        unfused_peak_bytes: The most that is live between two ops if every result goes to HBM.
        product_bytes: The sizes of the "lhs", "rhs" and "result" of all matrix products, and what "kernels" move.
        devices: How many devices run the program.
        per_device: Whether the figures are for one of several devices.
        kernels: The Mosaic kernels, in program order.
        lines: Cost by source line, dearest first. A kernel counts at the line that calls it.
        scopes: Cost by `jax.named_scope`, with names joined by "/". A scope includes those inside it.
        live: What `peak_hbm_bytes` is made of, largest first.
        timelines: The program's schedule, and then those of its dearest loops.
        advice: Changes to the program, outside its kernels.
        unknowns: What the figures leave out or guess.
        notes: Assumptions that the figures rest on.
    """

    name: str = ""
    target: str = ""
    peaks: Peaks = Peaks()
    unfused_bytes: int = 0
    peak_hbm_bytes: int = 0
    unfused_peak_bytes: int = 0
    product_bytes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    devices: int = 1
    per_device: bool = False
    kernels: tuple[KernelCost, ...] = ()
    lines: tuple[LineCost, ...] = ()
    scopes: Mapping[str, Cost] = dataclasses.field(default_factory=dict)
    live: tuple[Live, ...] = ()
    timelines: tuple[Timeline, ...] = dataclasses.field(default=(), repr=False)
    advice: tuple[Advice, ...] = ()
    unknowns: tuple[Unknown, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def vmem_bytes(self) -> int:
        """The most VMEM that any one kernel needs."""
        return max((kernel.vmem_bytes for kernel in self.kernels), default=0)

    @property
    def limits(self) -> Peaks:
        """`peaks`, or for an estimate that was stored without them, those of the target that it names."""
        return self.peaks if self.peaks.flops_per_second else Peaks.of(get_system(self.target).chip)

    @property
    def fits(self) -> bool:
        """Whether it is within HBM, and each kernel within VMEM and SMEM."""
        return self.peak_hbm_bytes <= self.limits.hbm_bytes and all(kernel.fits for kernel in self.kernels)

    @property
    def mfu(self) -> float:
        """Its `matmul_flops` over what the chip's peak rate on 16 bits gives in its time, from 0 to 1."""
        return min(self.matmul_flops / (self.limits.flops_per_second * self.seconds), 1.0) if self.seconds else 0.0

    def to_trace(self) -> dict[str, Any]:
        """Its timelines, as JSON that Perfetto opens."""
        from smalti.cost.trace import as_trace

        return as_trace([self])

    def __str__(self) -> str:
        from smalti.cost.summary import summarize

        return summarize(self)

    def _repr_html_(self) -> str:
        from smalti.report.page import render_cost

        return render_cost(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RooflineResult:
    """The fields of JAX's `RooflineResult`, and what they rest on. In a sum the peak is the larger of the two.

    Attributes:
        flops: Those of matrix products, convolutions and the products in kernels. All else is taken to be fused.
        hbm_bytes: The operands and results of those products, and the traffic of kernels.
        unfused_flops: All arithmetic, with a transcendental as one.
        unfused_hbm_bytes: The traffic if every op read its operands and wrote its results.
        peak_hbm_bytes: The most that is live between two ops.
        ici_bytes: On the busiest link, by mesh axis.
        ici_latency: In hops, by mesh axis.
        seconds: As `Estimate` has it, with `per_device`, `unknowns` and `notes`.
    """

    flops: int = 0
    unfused_flops: int = 0
    ici_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    ici_latency: dict[str, int] = dataclasses.field(default_factory=dict)
    hbm_bytes: int = 0
    peak_hbm_bytes: int = 0
    unfused_hbm_bytes: int = 0
    seconds: float = 0.0
    per_device: bool = False
    unknowns: tuple[Unknown, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def zeros(cls) -> Self:
        return cls()

    def __add__(self, other: "RooflineResult") -> "RooflineResult":
        if not isinstance(other, RooflineResult):
            return NotImplemented

        def by_axis(a: dict[str, int], b: dict[str, int]) -> dict[str, int]:
            return {axis: a.get(axis, 0) + b.get(axis, 0) for axis in a | b}

        return RooflineResult(
            flops=self.flops + other.flops,
            unfused_flops=self.unfused_flops + other.unfused_flops,
            ici_bytes=by_axis(self.ici_bytes, other.ici_bytes),
            ici_latency=by_axis(self.ici_latency, other.ici_latency),
            hbm_bytes=self.hbm_bytes + other.hbm_bytes,
            peak_hbm_bytes=max(self.peak_hbm_bytes, other.peak_hbm_bytes),
            unfused_hbm_bytes=self.unfused_hbm_bytes + other.unfused_hbm_bytes,
            seconds=self.seconds + other.seconds,
            per_device=self.per_device or other.per_device,
            unknowns=tuple(dict.fromkeys(self.unknowns + other.unknowns)),
            notes=tuple(dict.fromkeys(self.notes + other.notes)),
        )

    def __mul__(self, times: float) -> "RooflineResult":
        """Scales every figure, the peak included, as JAX does."""
        return dataclasses.replace(
            self,
            flops=int(self.flops * times),
            unfused_flops=int(self.unfused_flops * times),
            ici_bytes={axis: int(size * times) for axis, size in self.ici_bytes.items()},
            ici_latency={axis: int(hops * times) for axis, hops in self.ici_latency.items()},
            hbm_bytes=int(self.hbm_bytes * times),
            peak_hbm_bytes=int(self.peak_hbm_bytes * times),
            unfused_hbm_bytes=int(self.unfused_hbm_bytes * times),
            seconds=self.seconds * times,
        )

    __rmul__ = __mul__


class CostWarning(UserWarning):
    """An estimate rests on a guess, or a kernel is close to its VMEM limit."""

"""The results of `cost-annotate`, as dataclasses. `smalti.cost.annotations` stores them in the IR.

Every field has a default, so that an annotation written by an earlier release still opens.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from smalti.cost import lazy_names
from smalti.cost.deferred import Deferred
from smalti.cost.timelines import Json, Timeline, as_trace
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
    "launch",
)
"""The resources that can limit a cost.

On a TPU the first four are the MXU, the VPU, the EUP and the XLU. "grid overhead" is the fixed cost of a kernel's grid
steps, and "launch" is the time that XLA takes to start each op or fusion.
"""
PHASES = "forward", "backward", "remat", "other"
"""The parts of a training step. "remat" is what `jax.checkpoint` recomputes, and "other" is outside the gradient."""
NATIVE_LAYOUTS = "the kernel is costed in native layouts"
"""Part of the note on a kernel whose cost leaves out relayouts."""
NO_RANGE = (0.0, math.inf)
"""The `seconds_range` of a record that was stored without one."""
_REMEDIES = {
    "trip count": "trips={{{key!r}: N}} (the pass option trips={key}=N), or run=True",
    "size": "a concrete array for the argument that it comes from, trips={{{key!r}: N}}, or run=True",
    "op": "costs={{{key!r}: Cost(...)}}, a rule in COST_RULES, or a smalti.given_cost attribute",
    "price": "an entry in smalti_passes.prices.PRICES, or a rule in COST_RULES",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cost:
    """The counts and predicted time of an op, a source line, a kernel or a program. Costs can be added and scaled.

    Attributes:
        flops: Arithmetic on logical shapes, `matmul_flops` included and transcendentals left out.
        matmul_flops: 2 for each multiply-add of a matmul or convolution.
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
        """Adds up `(cost, times)` pairs, counting each cost `times` times."""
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
        """Copies `cost` into this class, and sets further fields: `LineCost.of(total, line=3)`."""
        figures = {field.name: getattr(cost, field.name) for field in dataclasses.fields(Cost)}
        return cls(**(figures | details))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineCost(Cost):
    """The cost of the ops on one source line, summed over all their runs."""

    file: str = ""
    line: int = 0
    ops: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class InstructionCost(Cost):
    """The mean cost of one of the `runs` of an instruction of optimised HLO, such as a fusion.

    The wait for an asynchronous op counts at its `-done`. A loop's cost leaves out that of its body.
    """

    runs: int = 1
    file: str = ""
    line: int = 0
    scope: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unknown:
    """A quantity that the IR does not give, and that the estimate had to guess.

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
        """The argument or rule with which the user can supply the quantity."""
        return _REMEDIES.get(self.kind, _REMEDIES["op"]).format(key=self.key)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Buffer:
    """One of a kernel's buffers in VMEM.

    `kind` is "input", "output", "scratch" or "spill"; `bytes` counts padding and every copy.
    """

    name: str = ""
    kind: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    copies: int = 1
    bytes: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Live:
    """The arrays of one argument or source line that are in HBM when its use peaks.

    `largest` is the type of the largest of them, and `bytes` is their total size. Both are for one device.
    """

    name: str = ""
    file: str = ""
    line: int = 0
    largest: str = ""
    arrays: int = 1
    bytes: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collective:
    """The runs of one kind of collective, on one type of array, at one source line.

    Attributes:
        kind: "all_gather", "all_reduce", "reduce_scatter", "all_to_all", "collective_permute" or the like.
        shape, dtype: Of its largest operand or result, on one device.
        axes: The mesh axes that it spans.
        bytes: The size of its operands, or of its results if they are larger, in one run on one device.
        count: How often it runs.
        seconds: The time of all its runs, if nothing overlapped them.
        exposed_seconds: The time that its runs add to the program, in which the core computes nothing.
    """

    kind: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    axes: tuple[str, ...] = ()
    file: str = ""
    line: int = 0
    bytes: int = 0
    count: int = 0
    seconds: float = 0.0
    exposed_seconds: float = 0.0

    @property
    def axis(self) -> str:
        """Its mesh axis, or its axes joined by commas."""
        return ", ".join(self.axes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Advice:
    """A suggested change, with the `seconds` and the `bytes` of memory that it is predicted to save."""

    kind: str = ""
    message: str = ""
    file: str = ""
    line: int = 0
    seconds: float = 0.0
    bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Peaks:
    """What reports need to know of a chip. The rates and the capacity are those of one device.

    Attributes:
        flops_per_second: For 16-bit matmuls.
        devices_per_chip: 0 if the record was stored without it.
        is_timed, is_checked: As in `Target`.
    """

    flops_per_second: float = 0.0
    bytes_per_second: float = 0.0
    hbm_bytes: float = 0.0
    is_gpu: bool = False
    devices_per_chip: int = 0
    is_timed: bool = True
    is_checked: bool = True

    @classmethod
    def of(cls, chip: Target | Device) -> Self:
        if isinstance(chip, Device):
            return cls(
                chip.tensor_tflops * 1e12,
                chip.dram_gbps * 1e9,
                chip.dram_bytes,
                is_gpu=True,
                devices_per_chip=1,
                is_timed=chip.is_timed,
            )
        return cls(
            flops_per_second=chip.bf16_flops_per_second,
            bytes_per_second=chip.hbm_bytes_per_second * chip.hbm_rating,
            hbm_bytes=chip.hbm_bytes * chip.usable_hbm_share,
            devices_per_chip=chip.devices_per_chip,
            is_timed=chip.is_timed,
            is_checked=chip.is_checked,
        )

    def flops_share(self, cost: Cost) -> float:
        """Returns the fraction of the peak FLOP/s that `cost` reaches."""
        return cost.flops / (self.flops_per_second * cost.seconds) if cost.seconds else 0.0

    def bandwidth_share(self, cost: Cost) -> float:
        """Returns the fraction of the HBM bandwidth that `cost` uses."""
        return cost.bytes_accessed / (self.bytes_per_second * cost.seconds) if cost.seconds else 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelCost(Cost):
    """The cost of one call of a Mosaic kernel, over its whole grid.

    Attributes:
        seconds_range: The lowest and the highest time to expect: 8 in 10 real times fall between them.
        calls: How often the program calls it. The other figures are for one call.
        position: Its index among the module's `tpu_custom_call`s, and so among `smalti.lower`'s kernels.
        vmem: The buffers that add up to `vmem_bytes`.
        vmem_limit_bytes: The VMEM that the kernel may use.
        vmem_capacity_bytes: The chip's whole VMEM, which is the highest possible limit.
        smem_bytes, smem_limit_bytes: The SMEM that it needs, without padding, and the limit on that.
        lines: Cost by source line, slowest first.
        call_sites: The lines that call a shared function, slowest first, each with all the cost of its calls.
        relayouts: The part of `lines` that only changes vector layouts, slowest first.
        timelines: The timeline of a typical grid step. Among identical calls, only the first has one.
        advice: Changes to the kernel, which `smalti.estimate` costs when they are first read. Gains are for one call.
        notes: Assumptions that the figures rest on.
        depends_on_data: Whether a branch or a block's index had to be guessed, since it comes from an unknown value.
    """

    name: str = ""
    target: str = ""
    peaks: Peaks = Peaks()
    seconds_range: tuple[float, float] = NO_RANGE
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
    call_sites: tuple[LineCost, ...] = ()
    relayouts: tuple[LineCost, ...] = ()
    timelines: tuple[Timeline, ...] = dataclasses.field(default=(), repr=False)
    advice: Deferred[tuple[Advice, ...]] = Deferred(())  # noqa: RUF009
    unknowns: tuple[Unknown, ...] = ()
    notes: tuple[str, ...] = ()
    depends_on_data: bool = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"advice": self.advice}

    @property
    def vmem_bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.vmem)

    @property
    def vmem_remedy(self) -> str:
        """Advice for a kernel that needs more VMEM than its limit."""
        return vmem_remedy(self.vmem_bytes, self.vmem_capacity_bytes or self.vmem_bytes)

    @property
    def fits(self) -> bool:
        """Whether the kernel is within its limits on VMEM and SMEM."""
        return self.vmem_bytes <= self.vmem_limit_bytes and self.smem_bytes <= self.smem_limit_bytes

    def _repr_html_(self) -> str:
        return lazy_names.resolve("render_cost")(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate(Cost):
    """The cost of one run of a whole program.

    Attributes:
        seconds_range: The lowest and the highest time to expect: 8 in 10 real times fall between them.
        unfused_bytes: The HBM traffic if every op read its operands and wrote its results.
        peak_hbm_bytes: The most HBM that is in use at one time.
        peak_host_bytes: The most of the host's memory that a device's offloaded arrays take at one time.
        unfused_peak_bytes: The most HBM that is in use between two ops if every result goes to HBM.
        product_bytes: The sizes of the "lhs", "rhs" and "result" of all matmuls, and the traffic of "kernels".
        devices: How many devices run the program.
        per_device: Whether the figures are for one of several devices.
        kernels: The Mosaic kernels, in program order.
        lines: Cost by source line, slowest first. A kernel counts at the line that calls it.
        call_sites: The lines that call a shared function, slowest first, each with all the cost of its calls. A
            function is shared if several lines call it, and `ops` has its name.
        scopes: Cost by `jax.named_scope`, with names joined by "/". A scope includes those inside it.
        instructions: For optimised HLO, the cost of each instruction that has any, by its name.
        phases: Cost by each of `PHASES`. A program with no gradient is all "forward".
        collectives: The collectives, the most exposed first.
        live: The arrays that add up to `peak_hbm_bytes`, largest first.
        timelines: The program's schedule, and then those of its slowest loops.
        advice: Changes to the program, outside its kernels.
        unknowns: What the figures leave out or guess.
        notes: Assumptions that the figures rest on.
    """

    name: str = ""
    target: str = ""
    peaks: Peaks = Peaks()
    seconds_range: tuple[float, float] = NO_RANGE
    unfused_bytes: int = 0
    peak_hbm_bytes: int = 0
    peak_host_bytes: int = 0
    unfused_peak_bytes: int = 0
    product_bytes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    devices: int = 1
    per_device: bool = False
    kernels: tuple[KernelCost, ...] = ()
    lines: tuple[LineCost, ...] = ()
    call_sites: tuple[LineCost, ...] = ()
    scopes: Mapping[str, Cost] = dataclasses.field(default_factory=dict)
    instructions: Mapping[str, InstructionCost] = dataclasses.field(default_factory=dict, repr=False)
    phases: Mapping[str, Cost] = dataclasses.field(default_factory=dict)
    collectives: tuple[Collective, ...] = ()
    live: tuple[Live, ...] = ()
    timelines: tuple[Timeline, ...] = dataclasses.field(default=(), repr=False)
    advice: tuple[Advice, ...] = ()
    unknowns: tuple[Unknown, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of_kernel(cls, kernel: KernelCost) -> Self:
        """Returns the estimate of a program that is only one call of `kernel`."""
        shared = "name", "target", "peaks", "seconds_range", "lines", "call_sites", "unknowns", "notes"
        details = {name: getattr(kernel, name) for name in shared}
        phases = dict.fromkeys(PHASES, Cost()) | {"forward": Cost.of(kernel)}
        return cls.of(kernel, kernels=(kernel,), phases=phases, unfused_bytes=kernel.bytes_accessed, **details)

    @property
    def vmem_bytes(self) -> int:
        """The most VMEM that any one kernel needs."""
        return max((kernel.vmem_bytes for kernel in self.kernels), default=0)

    @property
    def limits(self) -> Peaks:
        """The target's peak rates and capacity: `peaks`, or a look-up by name if the stored estimate has none."""
        return self.peaks if self.peaks.flops_per_second else Peaks.of(get_system(self.target).chip)

    @property
    def fits(self) -> bool:
        """Whether the program fits in HBM, and each kernel in VMEM and SMEM."""
        return self.peak_hbm_bytes <= self.limits.hbm_bytes and all(kernel.fits for kernel in self.kernels)

    @property
    def mfu(self) -> float:
        """The model FLOPs utilization, from 0 to 1: matmul FLOP/s as a fraction of the chip's 16-bit peak."""
        return min(self.matmul_flops / (self.limits.flops_per_second * self.seconds), 1.0) if self.seconds else 0.0

    @property
    def mfu_without_remat(self) -> float | None:
        """`mfu` without the matmuls that `jax.checkpoint` recomputes; None if it was stored without phases."""
        if not self.phases:
            return None
        return dataclasses.replace(self, matmul_flops=self.matmul_flops - self.phases["remat"].matmul_flops).mfu

    @property
    def chips(self) -> int:
        """How many chips the devices are on. A 7x has two devices."""
        per_chip = self.peaks.devices_per_chip or Peaks.of(get_system(self.target).chip).devices_per_chip
        return math.ceil(self.devices / per_chip)

    def tokens_per_second(self, tokens_per_step: float) -> float:
        """Returns the throughput of all devices, given how many tokens they process together in one run."""
        tokens = positive("tokens_per_step", tokens_per_step)
        return tokens / self.seconds if self.seconds else math.inf

    def price(self, chip_hour_price: float) -> float:
        """Returns the price of one run on all its chips, given that of one chip for an hour."""
        return positive("chip_hour_price", chip_hour_price) * self.chips * self.seconds / 3600

    def with_advice_from(self, advised: Callable[[], "Estimate"]) -> Self:
        """Returns a copy whose kernels take their advice from `advised()`, which is called when any is first read."""
        once = functools.cache(advised)
        kernels = (
            dataclasses.replace(kernel, advice=functools.partial(lambda at: once().kernels[at].advice, at))
            for at, kernel in enumerate(self.kernels)
        )
        return dataclasses.replace(self, kernels=tuple(kernels))

    def titled_timelines(self) -> list[tuple[str, Timeline]]:
        """Returns the timelines of the program and of its kernels, each with a title."""
        titled = [(f"{self.target}: {timeline.name}", timeline) for timeline in self.timelines]
        for kernel in self.kernels:
            titled += [(f"{self.target}: {kernel.name}, {timeline.name}", timeline) for timeline in kernel.timelines]
        return titled

    def to_trace(self) -> Json:
        """Returns the timelines as JSON that Perfetto opens."""
        return as_trace(self.titled_timelines())

    def __str__(self) -> str:
        from smalti.cost.summary import summarize

        return summarize(self)

    def _repr_html_(self) -> str:
        return lazy_names.resolve("render_cost")(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RooflineResult:
    """The result of `smalti.roofline`: the fields of JAX's `RooflineResult`, a time, and the assumptions made.

    Adding two results keeps the larger peak.

    Attributes:
        flops: Those of matmuls and convolutions, in kernels too. Other ops are assumed to be fused into them.
        hbm_bytes: The operands and results of those matmuls, and the traffic of kernels.
        unfused_flops: All arithmetic, with a transcendental as one.
        unfused_hbm_bytes: The traffic if every op read its operands and wrote its results.
        peak_hbm_bytes: The most HBM that is in use between two ops.
        ici_bytes: On the busiest link, by mesh axis.
        ici_latency: In hops, by mesh axis.
        seconds, per_device, unknowns, notes: As in `Estimate`.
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


def positive(name: str, value: object) -> float:
    """Returns the argument called `name`. Raises ValueError unless it is a finite number above 0."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return float(value)


class CostWarning(UserWarning):
    """Warns that an estimate rests on a guess, or that a kernel is close to its VMEM limit."""

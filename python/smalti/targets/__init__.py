"""The TPU chips that smalti compiles for."""

import dataclasses

__all__ = ["DEFAULT_TARGET", "TARGETS", "Slots", "Target", "get_target"]

MIB = 1 << 20


@dataclasses.dataclass(frozen=True)
class Slots:
    """How many instructions on vregs one core can start in a cycle, by unit."""

    vector: int = 4
    transcendental: int = 1
    cross_lane: int = 2
    load: int = 3
    store: int = 1


@dataclasses.dataclass(frozen=True)
class Target:
    """One device as JAX sees it. Rates are for the whole device; memories and units are for one of its cores.

    The figures up to `lanes` are those of JAX's TPU info table, repeated here so that passes need not import JAX.

    Attributes:
        clock_hz: The rate at which the matrix units reach `bf16_flops_per_second`.
        scoped_vmem_bytes: What libtpu lets a kernel use unless it sets `vmem_limit_bytes`.
        slots: As libtpu's schedules show them.
        cross_lane_cycles: How long one instruction keeps its cross-lane unit busy, from the same schedules.
        ici_bytes_per_second: One link between chips, in one direction.
    """

    name: str
    device_kind: str
    generation: int
    cores: int
    mxu_size: int
    mxu_count: int
    vmem_bytes: int
    hbm_bytes: float
    hbm_bytes_per_second: float
    bf16_flops_per_second: float
    int8_flops_per_second: float = 0
    fp8_flops_per_second: float = 0
    int4_flops_per_second: float = 0
    sublanes: int = 8
    lanes: int = 128
    clock_hz: float = 1.5e9
    scoped_vmem_bytes: int = 16 * MIB
    slots: Slots = Slots()
    cross_lane_cycles: int = 8
    ici_bytes_per_second: float = 4.5e10
    ici_hop_seconds: float = 1e-6

    @property
    def vreg_bytes(self) -> int:
        return self.sublanes * self.lanes * 4

    @property
    def vector_ops_per_second(self) -> float:
        """Elementwise operations on 32-bit elements."""
        return self.slots.vector * self._elements_per_second

    @property
    def transcendentals_per_second(self) -> float:
        return self.slots.transcendental * self._elements_per_second

    @property
    def _elements_per_second(self) -> float:
        return self.cores * self.sublanes * self.lanes * self.clock_hz


# fmt: off
TARGETS = {
    target.name: target
    for target in (
        Target("v4", "TPU v4", 4, 2, 128, 4, 16 * MIB, 34.4e9, 1.23e12, 2.75e14,
               clock_hz=1.05e9, slots=Slots(vector=2, load=1)),
        Target("v5e", "TPU v5 lite", 5, 1, 128, 4, 128 * MIB, 17.2e9, 8.2e11, 1.97e14, 3.94e14, 0, 7.88e14,
               clock_hz=1.5e9, slots=Slots(cross_lane=3)),
        Target("v5p", "TPU v5", 5, 2, 128, 4, 64 * MIB, 103e9, 2.46e12, 4.59e14, 9.18e14, 0, 1.84e15,
               clock_hz=1.75e9, slots=Slots(cross_lane=3), ici_bytes_per_second=9e10),
        Target("v6e", "TPU v6 lite", 6, 1, 256, 2, 128 * MIB, 34.4e9, 1.64e12, 9.2e14, 1.84e15, 9.2e14, 3.68e15,
               clock_hz=1.75e9, slots=Slots(store=2), cross_lane_cycles=4, ici_bytes_per_second=9e10,
               scoped_vmem_bytes=32 * MIB),
        Target("7x", "TPU7x", 7, 1, 256, 2, 64 * MIB, 103e9, 3.7e12, 1.155e15, 0, 2.3e15, 0,
               clock_hz=2.2e9, slots=Slots(store=2), cross_lane_cycles=4, ici_bytes_per_second=9e10,
               scoped_vmem_bytes=32 * MIB),
    )
}
# fmt: on
DEFAULT_TARGET = "v5e"


def get_target(target: str | Target = DEFAULT_TARGET) -> Target:
    """The chip of that name."""
    if isinstance(target, Target):
        return target
    if target not in TARGETS:
        raise ValueError(f"unknown target {target!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[target]

"""The TPU chips that smalti compiles for."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from smalti.targets.constants import Constants
from smalti.targets.sparse_cores import SPARSE_CORES, SparseCore
from smalti.targets.subsets import Subset, subset_of_generation

MIB, GIB = 1 << 20, 1 << 30

_PACKED = "arith.divf:bf16", "arith.negf:bf16", "math.absf:bf16", "math.sqrt:bf16", "math.rsqrt:bf16"
_PACKED_SINCE_V5 = *_PACKED, "arith.cmpf:bf16"
_PACKED_SINCE_V6 = (
    *_PACKED_SINCE_V5,
    *(f"arith.{name}:bf16" for name in ("addf", "subf", "mulf", "maximumf", "minimumf")),
    *(f"math.{name}:bf16" for name in ("exp", "exp2", "tanh", "log")),
    *(f"arith.{name}:i16" for name in ("addi", "subi", "muli")),
    *(f"tpu.sitofp:{source}" for source in ("i8", "i4")),  # To bf16.
)
_WITH_EVIDENCE = "v4", "v5e", "v5p", "v6e", "7x"
_MAY_BE_ZERO = "int8_flops_per_second", "fp8_flops_per_second", "int4_flops_per_second", "ici_hop_seconds"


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
    Those from `packed_ops` on are capabilities, which are by default a v5's.

    Attributes:
        clock_hz: The rate at which the matrix units (MXU) reach `bf16_flops_per_second`.
        scoped_vmem_bytes: What Google's compiler lets a kernel use unless it sets `vmem_limit_bytes`.
        slots: As that compiler's schedules show them.
        cross_lane_cycles: How long one instruction keeps its cross-lane unit (XLU) busy, in the same schedules.
        ici_bytes_per_second: One link between chips, in one direction. A chip's devices share it.
        torus_axes, pod_chips: How many axes of links a slice has, and the most chips that it can have.
        network_bytes_per_second: A chip's share of the data-centre network, which joins slices.
        host_bytes_per_second: Between a device and its host's memory, in one direction.
        usable_hbm_share: What the runtime leaves of `hbm_bytes`: the limit in XLA's out-of-memory messages.
        hbm_rating: HBM's peak rate over `hbm_bytes_per_second`. Google's page for the v5p, and timings, are above JAX.
        packed_ops: The elementwise ops that it has for a narrow type, as "arith.addf:bf16". All others work on words.
        packed_masks: Whether a mask can choose between the narrow elements of one word.
        gathers_sublanes: Whether it can gather along sublanes by indices that are known only at run time.
        transpose_bits: The narrowest elements that its transpose unit accepts.
        matmul_types: The types that its matrix units accept besides f32 and bf16, as MLIR spells it.
        streams_packed_rows: Whether they take a 16-bit left operand as it is packed.
        adds_partial_sums: Whether they add up the results of successive tiles, or leave that to the vector unit.
        sums_integers_in_f32: Whether a matmul of 4-bit or 8-bit integers is done in floats, which round past 2^24.
        refines_reciprocals: Whether a division follows the EUP's reciprocal with a Newton step. A v6e's does not.
        devices_per_chip: How many of JAX's devices share a package.
        smem_bytes: What a kernel can use. Google's compiler has been seen to keep 136 bytes of a v4's for itself.
        tall_operands: Whether XLA tiles an array of 16-bit elements by whole vregs, and not by `sublanes` rows.
        narrowest_bits: The narrowest integers that it packs and unpacks.
        flagged_vmem_bytes: The limit that XLA's flag sets in place of `scoped_vmem_bytes`, if it is given.
        stochastic_types: The types to which it rounds stochastically.
        subset: What Google's compiler accepts for it. By default, what it accepts for the nearest generation.
        constants: The constants of the cost model.
        sparse_core: Its SparseCores, if Pallas can use them.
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
    torus_axes: int = 2
    pod_chips: int = 256
    network_bytes_per_second: float = 3.125e9
    host_bytes_per_second: float = 1.6e10
    hbm_rating: float = 1.0
    packed_ops: tuple[str, ...] = _PACKED_SINCE_V5
    packed_masks: bool = True
    gathers_sublanes: bool = True
    transpose_bits: int = 16
    matmul_types: tuple[str, ...] = ("i8", "i4")
    adds_partial_sums: bool = False
    devices_per_chip: int = 1
    smem_bytes: int = MIB - 136
    tall_operands: bool = False
    narrowest_bits: int = 2
    stochastic_types: tuple[str, ...] = ("bf16", "f8E5M2", "f8E4M3FN", "f8E4M3B11FNUZ")
    sums_integers_in_f32: bool = False
    streams_packed_rows: bool = True
    refines_reciprocals: bool = True
    flagged_vmem_bytes: int | None = None
    subset: Subset | None = None
    usable_hbm_share: float = 1.0
    constants: Constants = dataclasses.field(default=Constants(), repr=False)
    sparse_core: SparseCore | None = None

    def __post_init__(self) -> None:
        for name, figure in (vars(self) | vars(self.slots) | vars(self.constants)).items():
            if type(figure) in (int, float) and not (figure > 0 or (figure == 0 and name in _MAY_BE_ZERO)):
                raise ValueError(f"the {name} of the target {self.name!r} must be positive, not {figure}")

    def __hash__(self) -> int:
        """Hashes only the name, since a chip is in the key of many caches and has many figures."""
        return hash(self.name)

    def vmem_limit(self, own_limit: int | None) -> int:
        """Returns the bytes of VMEM that a kernel may use, given its own `vmem_limit_bytes`."""
        return min(own_limit or self.flagged_vmem_bytes or self.scoped_vmem_bytes, self.vmem_bytes)

    @property
    def is_timed(self) -> bool:
        """Whether timings from this chip are behind the cost model."""
        return self.name in _WITH_EVIDENCE

    @property
    def is_checked(self) -> bool:
        """Whether the verdicts of `check` rest on what Google's compiler was seen to do for this chip."""
        return self.name in _WITH_EVIDENCE

    @property
    def portable_subset(self) -> Subset:
        """Its `subset`, or else that of its generation."""
        return self.subset or subset_of_generation(self.generation)

    @property
    def vreg_bytes(self) -> int:
        return self.sublanes * self.lanes * 4

    @property
    def vector_ops_per_second(self) -> float:
        """The peak rate of the vector units (VPU), in operations on 32-bit elements."""
        return self.slots.vector * self._elements_per_second

    @property
    def transcendentals_per_second(self) -> float:
        return self.slots.transcendental * self._elements_per_second

    @property
    def _elements_per_second(self) -> float:
        return self.cores * self.sublanes * self.lanes * self.clock_hz


# fmt: off
BUILT_IN = {
    target.name: dataclasses.replace(
        target, constants=Constants.of_chip(target.name), sparse_core=SPARSE_CORES.get(target.name)
    )
    for target in (
        Target("v4", "TPU v4", 4, 2, 128, 4, 16 * MIB, 34.4e9, 1.23e12, 2.75e14,
               clock_hz=1.05e9, slots=Slots(vector=2, load=1), torus_axes=3, pod_chips=4096,
               usable_hbm_share=30.75 * GIB / 34.4e9,
               network_bytes_per_second=6.25e9, packed_ops=_PACKED, streams_packed_rows=False,
               packed_masks=False, gathers_sublanes=False, matmul_types=(), narrowest_bits=4, stochastic_types=()),
        Target("v5e", "TPU v5 lite", 5, 1, 128, 4, 128 * MIB, 17.2e9, 8.2e11, 1.97e14, 3.94e14, 0, 7.88e14,
               clock_hz=1.5e9, slots=Slots(cross_lane=3), usable_hbm_share=15.75 * GIB / 17.2e9),
        Target("v5p", "TPU v5", 5, 2, 128, 4, 64 * MIB, 103e9, 2.46e12, 4.59e14, 9.18e14, 0, 1.84e15,
               clock_hz=1.75e9, slots=Slots(cross_lane=3), ici_bytes_per_second=9e10, torus_axes=3, pod_chips=6144,
               network_bytes_per_second=6.25e9, hbm_rating=2765 / 2460, usable_hbm_share=95.74 * GIB / 103e9),
        Target("v6e", "TPU v6 lite", 6, 1, 256, 2, 128 * MIB, 34.4e9, 1.64e12, 9.2e14, 1.84e15, 9.2e14, 3.68e15,
               clock_hz=1.75e9, slots=Slots(store=2), cross_lane_cycles=4, ici_bytes_per_second=9e10,
               network_bytes_per_second=1.25e10, host_bytes_per_second=3.2e10, usable_hbm_share=31.25 * GIB / 34.4e9,
               scoped_vmem_bytes=32 * MIB, packed_ops=_PACKED_SINCE_V6, transpose_bits=8, refines_reciprocals=False),
        Target("7x", "TPU7x", 7, 1, 256, 2, 64 * MIB, 103e9, 3.7e12, 1.155e15, 0, 2.3e15, 0,
               clock_hz=2.2e9, slots=Slots(store=2), cross_lane_cycles=4, ici_bytes_per_second=9e10,
               torus_axes=3, pod_chips=9216, network_bytes_per_second=1.25e10, host_bytes_per_second=3.2e10,
               scoped_vmem_bytes=32 * MIB, packed_ops=_PACKED_SINCE_V6, transpose_bits=8, refines_reciprocals=False,
               matmul_types=("f8E5M2", "f8E4M3FN"), adds_partial_sums=True, devices_per_chip=2, tall_operands=True,
               sums_integers_in_f32=True, usable_hbm_share=94.75 * GIB / 103e9),
    )
}


def _add_like(nearest: str, name: str, device_kind: str, **figures: Any) -> None:
    """Adds a chip of which little is published. All that `figures` leaves out is assumed to be the nearest chip's."""
    BUILT_IN[name] = dataclasses.replace(
        BUILT_IN[nearest], name=name, device_kind=device_kind, sparse_core=SPARSE_CORES.get(name), **figures
    )


# Sizes and rates are from JAX's table. Each clock is assumed: it is the one nearest to the nearest chip's at which the
# MXUs reach their peak. Google announced twice the 7x's link rate for the 8i and the 8t, and the 8t's pod. The 8i's
# network is no torus, but is modelled as one, of an assumed size.
_add_like("v4", "v4i", "TPU v4 lite", cores=1, hbm_bytes=8.59e9, hbm_bytes_per_second=6.14e11,
          bf16_flops_per_second=1.37e14)
_add_like("7x", "7", "TPU7")
_add_like("7x", "8i", "TPU8i", generation=8, vmem_bytes=192 * MIB, hbm_bytes=154.5e9, hbm_bytes_per_second=4.3e12,
          bf16_flops_per_second=5.505e14, fp8_flops_per_second=4.404e15,
          clock_hz=2.1e9, ici_bytes_per_second=1.8e11, pod_chips=1024)
_add_like("7x", "8t", "TPU8t", generation=8, vmem_bytes=128 * MIB, hbm_bytes=231e9, hbm_bytes_per_second=6.4e12,
          bf16_flops_per_second=9.961e14, int8_flops_per_second=9.961e14, fp8_flops_per_second=5.9769e15,
          int4_flops_per_second=1.19538e16, sublanes=16, devices_per_chip=1,
          clock_hz=1.9e9, ici_bytes_per_second=1.8e11, pod_chips=9600)
# fmt: on
TARGETS = dict(BUILT_IN)
DEFAULT_TARGET = "v5e"

LOADERS: list[Callable[[], None]] = []
"""Functions that can register more targets. They are called when a name is not found."""


def register_target(target: Target) -> Target:
    """Makes a chip known by its name to every function, pass and command. It replaces any earlier one of yours."""
    if not isinstance(target, Target):
        raise TypeError(f"expected a smalti.targets.Target, not {target!r}")
    if not re.fullmatch(r"\w[\w.-]*", target.name, re.ASCII) or target.name == "all":
        raise ValueError(f"{target.name!r} cannot name a target: use letters, digits, dots and dashes, but not 'all'")
    if BUILT_IN.get(target.name, target) != target:
        raise ValueError(f"{target.name!r} is a built-in target: give yours a name of its own")
    TARGETS[target.name] = target
    return target


def chip_named(name: str) -> Target | None:
    """Returns the chip with this name, loading installed plugins if need be, or None."""
    if name not in TARGETS:
        for load in LOADERS:
            load()
    return TARGETS.get(name)

"""Describes chips that work together: how many slices there are, and how the chips of each are wired."""

import dataclasses
import math
import operator
import os
import re
from collections.abc import Sequence

from smalti.targets.calibrated import load_target, names_file
from smalti.targets.chips import DEFAULT_TARGET, TARGETS, Target, chip_named
from smalti.targets.gpus import DEVICES, Device, get_device

_SPELLING = re.compile(r"(?:(\d{1,9})x(?=[^:]))?(.*?)(?::(\d{1,9}(?:x\d{1,9})*(?:_twisted)?))?")
_CUBE = 4
_TWISTED = "_twisted"
_BISECTION_GAINS = {(1, 1, 2): 1.7, (1, 2, 2): 1.4}
"""The proportions of the slices that can be twisted, and the factor by which that raises their bisection bandwidth."""


class _TwistedTopology(tuple[int, ...]):
    """The sizes of a torus whose links wrap around with a twist."""


@dataclasses.dataclass(frozen=True, init=False)
class System:
    """Slices of chips, joined by the data-centre network. As text it is "v5e", "4xv5e" or "4xv5e:16x16".

    Attributes:
        chip: A TPU or a GPU. A slice of GPUs is a node, whose GPUs share a switch.
        slices: A mesh's leading axes span them. With 1, a mesh that is too large for a pod gets as few as will do.
        topology: The chips along each axis of a slice. By default the most even shape for the program's devices.
            A text such as "4x4x8_twisted" gives a twisted torus.
        bisection_gain: The bandwidth across the middle of a slice, over that without a twist.
    """

    chip: Target | Device
    slices: int = 1
    topology: tuple[int, ...] | None = None
    bisection_gain: float = dataclasses.field(default=1.0, init=False, repr=False)

    def __init__(
        self,
        chip: str | os.PathLike[str] | Target | Device,
        slices: int = 1,
        topology: str | Sequence[int] | None = None,
    ) -> None:
        found = _chip(chip)
        is_twisted = isinstance(topology, _TwistedTopology) or str(topology).endswith(_TWISTED)
        if isinstance(topology, str):
            topology = [int(size) if size.isdecimal() else 0 for size in topology.removesuffix(_TWISTED).split("x")]
        sizes = None if topology is None else tuple(map(operator.index, topology))
        if operator.index(slices) < 1:
            raise ValueError(f"a system has at least one slice, not {slices}")
        if sizes is not None and not isinstance(found, Target):
            raise ValueError(f"GPUs share a switch, so {found.name} takes no topology")
        if sizes is not None and isinstance(found, Target):
            limits = f"{found.torus_axes} positive sizes, and at most {found.pod_chips} chips"
            if len(sizes) != found.torus_axes or min(sizes) < 1 or math.prod(sizes) > found.pod_chips:
                raise ValueError(f"the topology of a {found.name} has {limits}, unlike {'x'.join(map(str, sizes))}")
        gain = 1.0
        if sizes and is_twisted:
            gain, sizes = _twisting_gain(sizes), _TwistedTopology(sizes)
        vars(self).update(chip=found, slices=int(slices), topology=sizes, bisection_gain=gain)

    @property
    def name(self) -> str:
        shape = f":{'x'.join(map(str, self.topology))}" if self.topology else ""
        count = f"{self.slices}x" if self.slices > 1 else ""
        twist = _TWISTED if isinstance(self.topology, _TwistedTopology) else ""
        return count + self.chip.name + shape + twist

    def __str__(self) -> str:
        return self.name

    def slices_for(self, devices: int) -> int:
        """Returns how many slices a program with this many devices takes."""
        chip = self.chip
        if isinstance(chip, Target):
            most = (math.prod(self.topology) if self.topology else chip.pod_chips) * chip.devices_per_chip
        else:
            most = chip.node_devices
        if self.slices == 1 and not self.topology:
            return next(count for count in range(-(-devices // most), devices + 1) if devices % count == 0)
        if devices > 1 and (devices % self.slices or devices > most * self.slices):
            raise ValueError(
                f"{devices} devices do not go into {self.slices} equal slices of at most {most}, as in {self}"
            )
        return min(self.slices, devices)

    def topology_for(self, devices: int) -> tuple[int, ...]:
        """Returns the shape of a slice with this many devices."""
        chip = self.chip
        if self.topology or not isinstance(chip, Target):
            return self.topology or (devices,)
        chips = devices if devices % chip.devices_per_chip else devices // chip.devices_per_chip
        side = _CUBE if chip.torus_axes > 2 and chips % _CUBE**chip.torus_axes == 0 else 1
        sizes = [side] * chip.torus_axes
        for factor in _prime_factors(chips // math.prod(sizes)):
            sizes[sizes.index(min(sizes))] *= factor
        return tuple(sorted(sizes))

    def wraps(self, topology: Sequence[int]) -> tuple[bool, ...]:
        """Returns whether each axis is a ring. A 2-D torus closes only across the pod, and a 3-D one in whole cubes."""
        chip = self.chip
        if isinstance(chip, Target) and chip.torus_axes == 2:
            return tuple(size * size == chip.pod_chips for size in topology)
        return (isinstance(chip, Target) and all(size % _CUBE == 0 for size in topology),) * len(topology)


def get_system(target: str | os.PathLike[str] | Target | Device | System = DEFAULT_TARGET) -> System:
    """Returns the system with this name, or one slice of this chip, which may be in a file."""
    if isinstance(target, System):
        return target
    if not isinstance(target, str) or chip_named(target) or os.path.isfile(target):
        return System(target)
    if not (spelled := _SPELLING.fullmatch(target)):
        return System(target)
    return System(spelled[2], int(spelled[1] or 1), spelled[3])


def get_target(target: str | os.PathLike[str] | Target | Device | System = DEFAULT_TARGET) -> Target:
    """Returns the TPU with this name, or that of this system."""
    if isinstance(target, Target):
        return target
    chip = TARGETS[target] if isinstance(target, str) and target in TARGETS else get_system(target).chip
    if not isinstance(chip, Target):
        raise ValueError(f"unknown target {chip.name!r}, which is a GPU; the targets are {', '.join(TARGETS)}")
    return chip


def _chip(given: str | os.PathLike[str] | Target | Device) -> Target | Device:
    if isinstance(given, Target | Device):
        return given
    if names_file(given):
        return load_target(given)
    if isinstance(given, str) and set(re.split(r"[\W_]", given.lower())) & set(DEVICES) and not chip_named(given):
        return get_device(given)
    if not isinstance(given, str) or (found := chip_named(given)) is None:
        raise ValueError(f"unknown target {given!r}; the targets are {', '.join([*TARGETS, *DEVICES])}")
    return found


def _twisting_gain(sizes: Sequence[int]) -> float:
    side = min(sizes)
    for proportions, gain in _BISECTION_GAINS.items():
        if side % _CUBE == 0 and sorted(sizes) == [side * part for part in proportions]:
            return gain
    raise ValueError(f"a twisted torus has a shape such as 4x4x8 or 4x8x8, unlike {'x'.join(map(str, sizes))}")


def _prime_factors(number: int) -> list[int]:
    """Returns the number's prime factors, largest first."""
    factors, factor = [], 2
    while number > 1:
        if number % factor:
            factor += 1
        else:
            factors.append(factor)
            number //= factor
    return factors[::-1]

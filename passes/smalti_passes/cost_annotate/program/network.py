"""Times a transfer by placing its logical mesh on the physical topology, and finding the busiest link."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from smalti.targets import System, Target
from smalti.targets.constants import Constants
from smalti_passes.cost_annotate.program.counts import FROM_HOST, TO_HOST, UNNAMED, Transfer

NETWORK, SWITCH = "data-centre network", "switch"
_WITHIN_CHIP = "link within the chip"
_PASSES = {"gather": 2, "scatter": 3, "reduce": 5}
"""How often each received byte goes to or from HBM. A gather reads and writes it, and a sum reads it once more."""


class Route(NamedTuple):
    """What one transfer takes of the links.

    Attributes:
        resources: The links that it occupies.
        link_seconds: Its time within a slice.
        network_seconds, network_hops: Its time between slices at the data-centre network's peak rate, and its hops
            there.
        staged: The bytes that the core moves through HBM for it.
    """

    resources: tuple[str, ...]
    link_seconds: float
    network_seconds: float = 0.0
    staged: float = 0.0
    network_hops: int = 0


class _Piece(NamedTuple):
    """`extent` devices that lie `stride` apart along one physical axis."""

    axis: str
    extent: int
    stride: int


class Network:
    """The links between a program's devices. `route(transfer)` returns a `Route`.

    Raises:
        ValueError: If the system cannot hold that many devices.
    """

    def __init__(self, system: System, devices: int) -> None:
        chip = system.chip
        self.slices = system.slices_for(devices)
        self.topology = system.topology_for(devices // self.slices)
        constants = chip.constants if isinstance(chip, Target) else Constants()
        self._inner_links = constants.within_chip_links
        self._bisection_gain = system.bisection_gain
        self._is_torus = isinstance(chip, Target)
        names = [f"links along {'xyzw'[at % 4]}" if self._is_torus else SWITCH for at in range(len(self.topology))]
        self._sizes = dict(zip(names, self.topology, strict=True))
        self._wraps = dict(zip(names, system.wraps(self.topology), strict=True))
        if isinstance(chip, Target):
            self._sharing = chip.devices_per_chip
            self._rate = chip.ici_bytes_per_second
            self._hop = chip.ici_hop_seconds
            self._network_rate = chip.network_bytes_per_second / self._sharing
            self._host_rate = chip.host_bytes_per_second * constants.host_efficiency
        else:
            self._sharing = 1
            self._rate = chip.link_gbps * 1e9
            self._hop = constants.gpu_hop_seconds
            self._network_rate = chip.network_gbps * 1e9
            self._host_rate = chip.host_gbps * 1e9
        self._cores = self._sharing if devices // self.slices > math.prod(self.topology) else 1
        self._name, self._devices = system.name, devices
        self.route = functools.cache(self._route)
        self._placed = functools.cache(self._place)

    def _place(self, mesh: tuple[tuple[str, int], ...]) -> dict[str, list[_Piece]]:
        """Returns the physical pieces of each mesh axis, minor first.

        The leading mesh axes span the slices, and later ones get whole physical axes where they can. So on a 4x4 slice,
        the mesh {"data": 2, "model": 8} gives "model" all of x and half of y, and "data" two devices that lie 2 apart
        along y.
        """
        left, slices, spanning = dict(mesh), self.slices, {}
        for name in left:
            share = math.gcd(left[name], slices)
            slices, left[name] = slices // share, left[name] // share
            spanning[name] = _Piece(NETWORK, share, slices)
        sizes = {_WITHIN_CHIP: self._cores} | dict(sorted(self._sizes.items(), key=lambda item: item[1]))
        room, placed = dict(sizes), {}
        for name, size in reversed(left.items()):
            unused = [axis for axis in self._sizes if room[axis] == sizes[axis] > 1]
            sets = (axes for count in range(len(unused), 0, -1) for axes in itertools.combinations(unused, count))
            linked = size // math.gcd(size, room[_WITHIN_CHIP])
            pieces = []
            whole = next((axes for axes in sets if math.prod(map(sizes.__getitem__, axes)) == linked), sizes)
            for axis in _WITHIN_CHIP, *whole:
                share = math.gcd(size, room[axis])
                pieces.append(_Piece(axis, share, sizes[axis] // room[axis]))
                size, room[axis] = size // share, room[axis] // share
            if size > 1:
                raise ValueError(f"the mesh axis {name!r}, of {dict(mesh)[name]}, does not go into {self._name}")
            placed[name] = [piece for piece in (*pieces, spanning[name]) if piece.extent > 1]
        return placed

    def _group(self, transfer: Transfer) -> dict[str, _Piece]:
        """Returns where the devices of one group of a collective lie along each physical axis."""
        placed, group = self._placed(transfer.mesh), dict[str, _Piece]()
        for name, extent in transfer.extents:
            for piece in placed[name]:
                share = min(extent, piece.extent)
                old = group.get(piece.axis, piece._replace(extent=1))
                extent = -(-extent // share)
                if share > 1:
                    group[piece.axis] = _Piece(piece.axis, old.extent * share, min(old.stride, piece.stride))
        return group

    def _is_ring(self, piece: _Piece) -> bool:
        return bool(self._wraps[piece.axis]) and piece.extent * piece.stride == self._sizes[piece.axis]

    def _links(self, piece: _Piece) -> float:
        """Returns how many links' worth of bandwidth a group gets along an axis, which `stride` groups share."""
        if not self._is_torus:
            return 1
        return (2 if self._is_ring(piece) else 1) / piece.stride

    def _hops(self, piece: _Piece) -> int:
        """Returns the longest distance between the devices of a group along an axis."""
        if not self._is_torus:
            return 1
        return (piece.extent // 2 if self._is_ring(piece) else piece.extent - 1) * piece.stride

    def _route(self, transfer: Transfer) -> Route:
        if transfer.kind in (TO_HOST, FROM_HOST):
            return Route((transfer.kind,), transfer.size / self._host_rate)
        if [name for name, _ in transfer.mesh] == [UNNAMED]:
            transfer = dataclasses.replace(transfer, mesh=((UNNAMED, self._devices),))
        if transfer.kind == "permute":
            return self._permute(transfer)
        group = self._group(transfer)
        cores, slices = (group.pop(axis, _Piece(axis, 1, 1)).extent for axis in (_WITHIN_CHIP, NETWORK))
        pieces = list(group.values())
        size = transfer.size
        chips = math.prod(piece.extent for piece in pieces)
        rate = self._rate * cores / self._sharing
        links = [self._links(piece) for piece in pieces]
        hops = sum(map(self._hops, pieces))
        times = 2 if transfer.kind == "reduce" else 1  # An all-reduce is a reduce-scatter and an all-gather.
        away = 1 - 1 / (cores * chips * slices)
        if transfer.kind in _PASSES:  # The parts of the array visit the axes in different orders, and fill all links.
            crossing = size * (1 - 1 / chips) / max(sum(links), 1e-9)
            between = size / (cores * chips) * (1 - 1 / slices)
        elif transfer.kind == "all-to-all" and self._is_torus:  # Half of what a side holds crosses the middle.
            halves = (size * cores * (piece.extent**2 // 4) / piece.extent for piece in pieces)
            crossing = max((half / count for half, count in zip(halves, links, strict=True)), default=0)
            if chips == math.prod(self.topology):
                crossing /= self._bisection_gain
            between = size * (1 - 1 / slices)
        else:
            share = 1 - 1 / chips if transfer.kind == "all-to-all" else chips > 1
            crossing, between = size * share / min(links, default=1), size * (1 - 1 / slices)
        within = size * (1 - 1 / cores) / (self._inner_links * self._rate)
        resources = [f"{axis}{way}" for axis in group for way in self._directions]
        if not resources and cores > 1:
            resources.append(_WITHIN_CHIP)
        if slices > 1:
            resources.append(NETWORK)
        return Route(
            tuple(resources),
            times * (max(crossing / rate, within) + hops * self._hop),
            times * between / self._network_rate,
            _PASSES.get(transfer.kind, 2) * size * away if self._is_torus else 0,
            times * (slices - 1),
        )

    @property
    def _directions(self) -> tuple[str, ...]:
        return (", forwards", ", backwards") if self._is_torus else ("",)

    def _permute(self, transfer: Transfer) -> Route:
        """Routes a permute, in which each message takes the shorter way along one axis after another."""
        mesh, placed = dict(transfer.mesh), self._placed(transfer.mesh)
        ends = np.frombuffer(transfer.pairs, np.int64).reshape(-1, 2)
        positions = {axis: np.zeros(ends.shape, np.int64) for axis in (*self._sizes, _WITHIN_CHIP, NETWORK)}
        for name, index in zip(mesh, np.unravel_index(ends, tuple(mesh.values())), strict=True):
            for piece in placed[name]:
                index, own = np.divmod(index, piece.extent)
                positions[piece.axis] += own * piece.stride
        leaves = positions[NETWORK][:, 0] != positions[NETWORK][:, 1]
        here, there = (np.array([positions[axis][~leaves, end] for axis in (*self._sizes, NETWORK)]) for end in (0, 1))
        loads, hops = self._loads(here, there) if self._is_torus else ({SWITCH: int((here != there).any())}, 1)
        loads = {link: load for link, load in loads.items() if load}
        most = max(loads.values(), default=0 if leaves.any() else 1 / self._inner_links)
        if loads:
            most = max(most, self._sharing / self._cores)
        seconds = transfer.size * most / self._rate + hops * self._hop
        staged = 2 * transfer.size if self._is_torus else 0
        if leaves.any():
            return Route((*loads, NETWORK), seconds, transfer.size / self._network_rate, staged, network_hops=1)
        return Route(tuple(loads) or (_WITHIN_CHIP,), seconds, staged=staged)

    def _loads(self, here: np.ndarray, there: np.ndarray) -> tuple[Mapping[str, int], int]:
        """Returns the most messages on one link of each axis and direction, and the hops of the longest route."""
        loads, hops = dict[str, int](), np.zeros(here.shape[1], np.int64)
        for at, (axis, size) in enumerate(self._sizes.items()):
            ahead = there[at] - here[at]
            backwards = ahead % size > size // 2 if self._wraps[axis] else ahead < 0
            counts = np.zeros((2, *self.topology, self.slices), np.int64)
            while (moving := here[at] != there[at]).any():
                np.add.at(counts, (backwards[moving].astype(np.intp), *here[:, moving]), 1)
                here[at, moving] = (here[at, moving] + np.where(backwards[moving], -1, 1)) % size
                hops += moving
            loads |= {f"{axis}{way}": int(count.max()) for way, count in zip(self._directions, counts, strict=True)}
        return loads, int(hops.max(initial=0))

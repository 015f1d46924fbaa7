"""How long a transfer takes: its mesh is placed on the physical one, and the busiest link decides."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from smalti.targets import System, Target
from smalti_passes.cost_annotate.program.counts import FROM_HOST, TO_HOST, UNNAMED, Transfer

NETWORK, SWITCH = "data-centre network", "switch"
_WITHIN_CHIP = "link within the chip"
_WITHIN_CHIP_LINKS = 6
"""The devices of one chip are joined as if by so many links."""
_GPU_HOP_SECONDS = 1e-6
_PASSES = {"gather": 2, "scatter": 3, "reduce": 5}
"""How often a byte that is received goes to or from HBM. A gather reads and writes it; a sum reads it once more."""


class Route(NamedTuple):
    """`network_seconds` are at the peak rate of the data-centre network. The core moves `staged` bytes through HBM."""

    resources: tuple[str, ...]
    link_seconds: float
    network_seconds: float = 0.0
    staged: float = 0.0
    network_hops: int = 0


class _Piece(NamedTuple):
    """So many devices along a physical axis, which lie `stride` apart."""

    axis: str
    extent: int
    stride: int


class Network:
    """Raises ValueError if the system cannot hold so many devices."""

    def __init__(self, system: System, devices: int) -> None:
        chip, self.slices = system.chip, system.slices_for(devices)
        self.topology = system.topology_for(devices // self.slices)
        self._is_torus = isinstance(chip, Target)
        names = [f"links along {'xyzw'[at % 4]}" if self._is_torus else SWITCH for at in range(len(self.topology))]
        self._sizes, self._wraps = (
            dict(zip(names, each, strict=True)) for each in (self.topology, system.wraps(self.topology))
        )
        if isinstance(chip, Target):
            self._sharing, self._rate, self._hop = (
                chip.devices_per_chip,
                chip.ici_bytes_per_second,
                chip.ici_hop_seconds,
            )
            self._network_rate, self._host_rate = (
                chip.network_bytes_per_second / self._sharing,
                chip.host_bytes_per_second,
            )
        else:
            self._sharing, self._rate, self._hop = 1, chip.link_gbps * 1e9, _GPU_HOP_SECONDS
            self._network_rate, self._host_rate = chip.network_gbps * 1e9, chip.host_gbps * 1e9
        self._cores = self._sharing if devices // self.slices > math.prod(self.topology) else 1
        self._name, self._devices = system.name, devices
        self.route = functools.cache(self._route)
        self._placed = functools.cache(self._place)

    def _place(self, mesh: tuple[tuple[str, int], ...]) -> dict[str, list[_Piece]]:
        """Each axis's pieces, the minor first. Leading axes span the slices, and later ones get whole axes of links."""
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
            linked, pieces = size // math.gcd(size, room[_WITHIN_CHIP]), []
            whole = next((axes for axes in sets if math.prod(map(sizes.__getitem__, axes)) == linked), sizes)
            for axis in _WITHIN_CHIP, *whole:
                pieces.append(_Piece(axis, share := math.gcd(size, room[axis]), sizes[axis] // room[axis]))
                size, room[axis] = size // share, room[axis] // share
            if size > 1:
                raise ValueError(f"the mesh axis {name!r}, of {dict(mesh)[name]}, does not go into {self._name}")
            placed[name] = [piece for piece in (*pieces, spanning[name]) if piece.extent > 1]
        return placed

    def _group(self, transfer: Transfer) -> dict[str, _Piece]:
        """Where the devices that work together lie along each physical axis."""
        placed, group = self._placed(transfer.mesh), dict[str, _Piece]()
        for name, extent in transfer.extents:
            for piece in placed[name]:
                share, old = min(extent, piece.extent), group.get(piece.axis, piece._replace(extent=1))
                extent = -(-extent // share)
                if share > 1:
                    group[piece.axis] = _Piece(piece.axis, old.extent * share, min(old.stride, piece.stride))
        return group

    def _is_ring(self, piece: _Piece) -> bool:
        return bool(self._wraps[piece.axis]) and piece.extent * piece.stride == self._sizes[piece.axis]

    def _route(self, transfer: Transfer) -> Route:
        if transfer.kind in (TO_HOST, FROM_HOST):
            return Route((transfer.kind,), transfer.size / self._host_rate)
        if [name for name, _ in transfer.mesh] == [UNNAMED]:
            transfer = dataclasses.replace(transfer, mesh=((UNNAMED, self._devices),))
        if transfer.kind == "permute":
            return self._permute(transfer)
        group = self._group(transfer)
        cores, slices = (group.pop(axis, _Piece(axis, 1, 1)).extent for axis in (_WITHIN_CHIP, NETWORK))
        pieces, size = list(group.values()), transfer.size
        chips, rate = math.prod(piece.extent for piece in pieces), self._rate * cores / self._sharing
        links = [(2 if self._is_ring(piece) else 1) / piece.stride if self._is_torus else 1 for piece in pieces]
        hops = sum(
            (p.extent // 2 if self._is_ring(p) else p.extent - 1) * p.stride if self._is_torus else 1 for p in pieces
        )
        times, away = 2 if transfer.kind == "reduce" else 1, 1 - 1 / (cores * chips * slices)
        if (
            transfer.kind in _PASSES
        ):  # The parts of the array go along the axes in different orders, and fill all links.
            crossing = size * (1 - 1 / chips) / max(sum(links), 1e-9)
            between = size / (cores * chips) * (1 - 1 / slices)
        elif transfer.kind == "all-to-all" and self._is_torus:  # Half of what a side holds crosses the middle.
            halves = (size * cores * (piece.extent**2 // 4) / piece.extent for piece in pieces)
            crossing = max((half / count for half, count in zip(halves, links, strict=True)), default=0)
            between = size * (1 - 1 / slices)
        else:
            share = 1 - 1 / chips if transfer.kind == "all-to-all" else chips > 1
            crossing, between = size * share / min(links, default=1), size * (1 - 1 / slices)
        within = size * (1 - 1 / cores) / (_WITHIN_CHIP_LINKS * self._rate)
        resources = [f"{axis}{way}" for axis in group for way in self._ways] or [_WITHIN_CHIP] * (cores > 1)
        return Route(
            (*resources, *[NETWORK] * (slices > 1)),
            times * (max(crossing / rate, within) + hops * self._hop),
            times * between / self._network_rate,
            _PASSES.get(transfer.kind, 2) * size * away * self._is_torus,
            times * (slices - 1),
        )

    @property
    def _ways(self) -> tuple[str, ...]:
        return (", forwards", ", backwards") if self._is_torus else ("",)

    def _permute(self, transfer: Transfer) -> Route:
        """Each message takes the shorter way along one axis after another."""
        mesh, placed = dict(transfer.mesh), self._placed(transfer.mesh)
        ends = np.frombuffer(transfer.pairs, np.int64).reshape(-1, 2)
        places = {axis: np.zeros(ends.shape, np.int64) for axis in (*self._sizes, _WITHIN_CHIP, NETWORK)}
        for name, index in zip(mesh, np.unravel_index(ends, tuple(mesh.values())), strict=True):
            for piece in placed[name]:
                index, own = np.divmod(index, piece.extent)
                places[piece.axis] += own * piece.stride
        leaves = places[NETWORK][:, 0] != places[NETWORK][:, 1]
        here, there = (np.array([places[axis][~leaves, end] for axis in (*self._sizes, NETWORK)]) for end in (0, 1))
        loads, hops = self._loads(here, there) if self._is_torus else ({SWITCH: int((here != there).any())}, 1)
        loads = {link: load for link, load in loads.items() if load}
        most = max(loads.values(), default=0 if leaves.any() else 1 / _WITHIN_CHIP_LINKS)
        return Route(
            (*loads, *[NETWORK] * bool(leaves.any())) or (_WITHIN_CHIP,),
            transfer.size * max(most, bool(loads) * self._sharing / self._cores) / self._rate + hops * self._hop,
            transfer.size * bool(leaves.any()) / self._network_rate,
            2 * transfer.size * self._is_torus,
            int(leaves.any()),
        )

    def _loads(self, here: np.ndarray, there: np.ndarray) -> tuple[Mapping[str, int], int]:
        """The most messages on a link of each axis and direction, and the longest route."""
        loads, hops = dict[str, int](), np.zeros(here.shape[1], np.int64)
        for at, (axis, size) in enumerate(self._sizes.items()):
            ahead = there[at] - here[at]
            backwards = ahead % size > size // 2 if self._wraps[axis] else ahead < 0
            counts = np.zeros((2, *self.topology, self.slices), np.int64)
            while (moving := here[at] != there[at]).any():
                np.add.at(counts, (backwards[moving].astype(np.intp), *here[:, moving]), 1)
                here[at, moving] = (here[at, moving] + np.where(backwards[moving], -1, 1)) % size
                hops += moving
            loads |= {f"{axis}{way}": int(count.max()) for way, count in zip(self._ways, counts, strict=True)}
        return loads, int(hops.max(initial=0))

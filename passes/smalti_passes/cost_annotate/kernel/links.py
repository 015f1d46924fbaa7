"""Describes the way that a kernel's remote DMAs and signals take to another device."""

from collections.abc import Callable
from typing import NamedTuple

from smalti.targets import Target


class LinkPath(NamedTuple):
    """The way of a message, when every device sends one in the same direction and equally far.

    Attributes:
        links: The links that it occupies. Messages on different links do not delay each other.
        seconds_per_byte: At the peak rate of the busiest link, which other devices' messages may share.
        seconds: The latency of its hops.
    """

    links: tuple[str, ...]
    seconds_per_byte: float
    seconds: float


Ends = tuple[int, int]
"""The numbers of the device that sends a message and of the one that receives it."""
Links = Callable[[Ends | None], LinkPath]
"""Returns the path between two devices. None is a destination that is not known."""


def direct_links(chip: Target) -> Links:
    """Returns the paths for a kernel whose mesh is not known: each destination is a neighbour, on a link of its own."""

    def path(ends: Ends | None) -> LinkPath:
        link = f"link {(ends[1] if ends else 0) % (2 * chip.torus_axes)}"
        return LinkPath((link,), chip.devices_per_chip / chip.ici_bytes_per_second, chip.ici_hop_seconds)

    return path

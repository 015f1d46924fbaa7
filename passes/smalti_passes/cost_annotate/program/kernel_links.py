"""Routes the remote DMAs and signals of a kernel over the links of its system.

Every device runs the same kernel, so one device's message stands for a shift of the whole mesh. A mesh axis that
covers several physical axes is laid out as a ring, so that each device has a link to both of its neighbours.
"""

import functools

import numpy as np

from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.links import Ends, LinkPath, Links, direct_links
from smalti_passes.cost_annotate.program.counts import Transfer
from smalti_passes.cost_annotate.program.network import Network, Route

_MESSAGE_BYTES = 1 << 30


def links_of(network: Network, mesh: tuple[tuple[str, int], ...], chip: Target) -> Links:
    """Returns the paths between the devices of a kernel that runs in a `shard_map` over `mesh`."""
    direct = direct_links(chip)
    if not mesh:
        return direct
    sizes = np.array([size for _, size in mesh])
    devices = np.indices(tuple(sizes)).reshape(len(sizes), -1)

    def shift(offsets: np.ndarray, size: int) -> Route:
        targets = np.ravel_multi_index(tuple(devices + offsets[:, None]), tuple(sizes), mode="wrap")
        pairs = np.stack([np.arange(len(targets)), targets], axis=1).astype(np.int64)
        return network.route(Transfer("permute", size, mesh, pairs=pairs.tobytes()))

    @functools.cache
    def path(ends: Ends | None) -> LinkPath:
        if ends is None:
            return direct(None)
        source, target = devices.take(ends, axis=1, mode="wrap").T
        offsets = (target - source) % sizes
        if not offsets.any():
            return LinkPath(("the device itself",), 2 / chip.hbm_bytes_per_second, 0.0)
        empty, full = shift(offsets, 0), shift(offsets, _MESSAGE_BYTES)
        per_byte = (full.link_seconds - empty.link_seconds + full.network_seconds) / _MESSAGE_BYTES
        if len({link.partition(",")[0] for link in full.resources}) == 1:
            return LinkPath(full.resources, per_byte, empty.link_seconds)
        axis = np.flatnonzero(offsets)[0]
        ring = f"links along {mesh[axis][0]}, {'backwards' if 2 * offsets[axis] > sizes[axis] else 'forwards'}"
        if np.minimum(offsets, sizes - offsets).sum() == 1:
            return LinkPath((ring,), min(per_byte, direct(None).seconds_per_byte), chip.ici_hop_seconds)
        return LinkPath((ring,), per_byte, empty.link_seconds)

    return path

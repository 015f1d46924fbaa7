"""Picks the blocking that a library such as cuBLAS would use for a matmul."""

import functools
import itertools

from smalti.gpu import waves
from smalti.gpu.records import Blocking, Breakdown, Matmul
from smalti.targets.gpus import DEFAULT_DEVICE, Device, get_device

_TILES = (16, 32), (16, 128), (32, 32), (32, 64), (64, 64), (64, 128), (128, 128), (128, 256)
_SHAPES = sorted({*_TILES, *(tile[::-1] for tile in _TILES)})


def best_blocking(matmul: Matmul, device: str | Device = DEFAULT_DEVICE) -> tuple[Blocking, Breakdown]:
    """Returns the fastest of the usual blockings under the default model, with its predicted time."""
    return _best(matmul, get_device(device))


@functools.lru_cache(maxsize=1024)
def _best(matmul: Matmul, device: Device) -> tuple[Blocking, Breakdown]:
    depths = [int(size / matmul.element_bytes) for size in (64, 128, 256)]
    # Splitting k pays only while there are too few tiles to fill the GPU.
    splits = (1, 4, 16, 64) if matmul.batch * matmul.m * matmul.n < device.sms * 128 * 128 else (1,)
    blockings = (
        Blocking(m, n, k, 8 if m * n >= 128 * 128 else 4, stages, split)
        for (m, n), k, stages, split in itertools.product(_SHAPES, depths, (2, 3, 4, 6), splits)
    )
    return min(((each, waves.predict(matmul, each, device)) for each in blockings), key=lambda pair: pair[1].ms)

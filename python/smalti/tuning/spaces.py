"""Ready-made search spaces of block sizes and meshes, and the expansion of a space into configurations."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from smalti.tuning.records import Config

Space = Mapping[Any, Iterable[object]] | Iterable[Mapping[str, object]]

_LANES = 128


def matmul_space(
    m: int, k: int, n: int, *, names: Sequence[str] = ("block_m", "block_k", "block_n"), per_axis: int = 6
) -> dict[str, list[int]]:
    """Returns block sizes for an (m, k) by (k, n) matmul: at most `per_axis` under each of `names`."""
    sizes = _blocks(m, 2048, per_axis), _blocks(k, 8192, per_axis), _blocks(n, 8192, per_axis)
    return dict(zip(_three_names(names), sizes, strict=True))


def attention_space(
    q_len: int, kv_len: int, *, names: Sequence[str] = ("block_q", "block_kv", "block_kv_compute"), per_axis: int = 6
) -> dict[str, list[int]]:
    """Returns block sizes for attention: of the queries, the keys fetched at once, and the keys used at once."""
    sizes = _blocks(q_len, 4096, per_axis), _blocks(kv_len, 4096, per_axis), _blocks(kv_len, 2048, per_axis)
    return dict(zip(_three_names(names), sizes, strict=True))


def mesh_space(devices: int, names: Sequence[str] = ("data", "model")) -> dict[tuple[str, ...], list[tuple[int, ...]]]:
    """Returns every way to divide the devices among mesh axes with these names."""
    if operator.index(devices) < 1 or isinstance(names, str) or not names:
        raise ValueError(f"a mesh needs devices and a list of names, not {devices!r} and {names!r}")
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    later = itertools.product(divisors, repeat=len(names) - 1)
    return {tuple(names): [(devices // math.prod(rest), *rest) for rest in later if devices % math.prod(rest) == 0]}


def configurations(space: Space) -> list[Config]:
    """Expands a space into a list of configurations.

    A mapping gives every combination of its candidates: {"a": [1, 2], "b": [3]} gives a=1, b=3 and a=2, b=3.
    A tuple of names takes tuples of values, which go together. A list of configurations is used as it is.
    """
    if isinstance(space, Mapping):
        return [dict(itertools.chain(*parts)) for parts in itertools.product(*_candidates(space))]
    configs = list(space) if isinstance(space, Iterable) else [space]
    if not all(isinstance(config, Mapping) for config in configs):
        raise TypeError(f"a space maps names to candidates, or lists configurations; {space!r} does neither")
    if not configs:
        raise ValueError("the space has no configurations")
    return [dict(config) for config in configs]


def _candidates(space: Mapping[Any, Iterable[Any]]) -> Iterator[list[list[tuple[str, object]]]]:
    """Yields, for each key of the space, its candidates as lists of (name, value) pairs."""
    for name, values in space.items():
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError(f"the candidates for {name} must be a list, such as [{values!r}]")
        # Pallas accepts Python's integers as block sizes, and not always NumPy's.
        listed = values.tolist() if hasattr(values, "tolist") else list(values)
        if not listed:
            raise ValueError(f"{name} has no candidates")
        if isinstance(name, tuple):
            yield [list(zip(name, candidate, strict=True)) for candidate in listed]
        else:
            yield [[(name, candidate)] for candidate in listed]


def _three_names(names: Sequence[str]) -> Sequence[str]:
    if isinstance(names, str) or len(set(names)) != 3 or len(names) != 3:
        raise ValueError(f"names must be three different names, not {names!r}")
    return names


def _blocks(size: int, largest: int, count: int) -> list[int]:
    """Returns up to `count` evenly spread multiples of 128 that divide `size`.

    If there are none, it returns powers of two and `size` itself, so the last block may be partial.
    """
    if operator.index(size) < 1 or count < 1:
        raise ValueError(f"sizes and per_axis must be positive, not {min(size, count)}")
    found = [block for block in range(_LANES, min(size, largest) + 1, _LANES) if size % block == 0]
    if not found:
        found = [_LANES << shift for shift in range(7) if _LANES << shift < size]
        found = [block for block in (*found, size) if block <= largest]
    while len(found) > count:  # Drop the size whose two neighbours are closest together.
        gaps = [above / below for below, above in zip(found, found[2:], strict=False)]
        crowded = 1 + gaps.index(min(gaps)) if gaps else 0
        del found[crowded]
    return found

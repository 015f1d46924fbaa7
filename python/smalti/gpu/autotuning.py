"""The two functions that `triton.autotune(prune_configs_by=...)` takes."""

import collections
import copy
import dataclasses
import math
import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeVar

from smalti.gpu import classic, waves
from smalti.gpu.records import Blocking, Breakdown, Matmul, dtype_name, element_bytes
from smalti.targets.gpus import DEFAULT_DEVICE, DEVICES, Device, get_device


class _TritonConfig(Protocol):
    """What is read of a `triton.Config` or a `smalti.gpu.Config`."""

    kwargs: dict[str, Any]
    num_warps: int
    num_stages: int


AnyConfig = TypeVar("AnyConfig", bound=_TritonConfig)

_MODELS = {"default": waves.predict, "classic": classic.predict}
# The spellings of each argument. Triton's own kernel uses the first, and its tutorial the last.
_ALIASES: dict[str, tuple[str, ...]] = {name: (name, name.lower(), f"{name.lower()}_ptr") for name in "ABC"}
_ALIASES |= {f"BLOCK_{axis}": (f"BLOCK_{axis}", f"block_{axis.lower()}", f"BLOCK_SIZE_{axis}") for axis in "MNK"}
_ALIASES |= {"SPLIT_K": ("SPLIT_K", "split_k"), "GROUP_M": ("GROUP_M", "group_m", "GROUP_SIZE_M")}

_ATOMIC_TYPES = "f16", "bf16", "f32", "f64", "i32"
_COPY_LATENCY_CYCLES = 300
_MMA_CYCLES = 8
_MMA_VOLUME = 16 * 8 * 16


def estimate_matmul_time(
    num_warps: int,
    num_stages: int,
    A: object = None,
    B: object = None,
    C: object = None,
    M: int | None = None,
    N: int | None = None,
    K: int | None = None,
    BLOCK_M: int | None = None,
    BLOCK_N: int | None = None,
    BLOCK_K: int | None = None,
    SPLIT_K: int | None = None,
    debug: bool = False,
    **kwargs: object,
) -> float:
    """Predicts the milliseconds of `C = A @ B` in one configuration. `debug` prints the breakdown.

    The arrays are torch's, JAX's or NumPy's, anything with a dtype, or bare shapes; M, N and K default to their sizes.
    Three keywords are smalti's, and the kernel's other arguments are ignored:

        device: A name or a `Device`. By default the GPU that holds A, or else the h100.
        model: "default" or "classic".
        dtype: For bare shapes. By default f16.
    """
    found = matmul_breakdown(num_warps, num_stages, A, B, C, M, N, K, BLOCK_M, BLOCK_N, BLOCK_K, SPLIT_K, **kwargs)
    if debug:
        print(found)
    return found.ms


def matmul_breakdown(num_warps: int, num_stages: int, *args: object, **kwargs: object) -> Breakdown:
    """Returns the parts of the time that `estimate_matmul_time` gives for the same arguments."""
    names = "A", "B", "C", "M", "N", "K", "BLOCK_M", "BLOCK_N", "BLOCK_K", "SPLIT_K"
    if len(args) > len(names):
        raise TypeError(f"at most {len(names)} arguments follow num_stages: {', '.join(names)}")
    given = kwargs | {name: arg for name, arg in zip(names, args, strict=False) if arg is not None}
    model = _get(given, "model", "default")
    if model not in _MODELS:
        raise ValueError(f"unknown model {model!r}; the models are {', '.join(_MODELS)}")
    return _MODELS[model](_matmul(given), _blocking(given, num_warps, num_stages), _device(given))  # type: ignore[operator]


def early_config_prune(
    configs: Iterable[AnyConfig], named_args: Mapping[str, object], **kwargs: object
) -> list[AnyConfig]:
    """Drops configurations that cannot run. Of those that differ only in `num_stages`, it keeps the best one or two.

    It drops those whose (bm + bn) * bk * stages * element size exceeds shared memory, and split-K if Triton cannot
    add C's type atomically. It keeps the two stage counts nearest to 300 / (8 * (bm * bn * bk / 2048) /
    min(4, warps)), where falling short counts 10 extra. Before compute capability 8 it keeps only one, with 2
    stages.

    `device` and `dtype` are as for `estimate_matmul_time`. The configurations are not changed: one that needs other
    stages comes back as a copy.
    """
    given = {**named_args, **kwargs}
    device, dtype = _device(given), _dtype(given)
    adds_atomically = dtype_name(getattr(_get(given, "C"), "dtype", dtype)) in _ATOMIC_TYPES
    alike = collections.defaultdict(list)
    for config in configs:
        blocking = _blocking(given | config.kwargs, config.num_warps, config.num_stages)
        fits = blocking.shared_memory_bytes(element_bytes(dtype)) <= device.shared_memory_bytes
        if fits and (blocking.split_k == 1 or adds_atomically):
            others = str(sorted(config.kwargs.items())), getattr(config, "num_ctas", 1), getattr(config, "maxnreg", 0)
            alike[dataclasses.replace(blocking, num_stages=1), others].append(config)
    kept = []
    for (blocking, _), group in alike.items():
        if device.capability < (8, 0):
            kept.append(_with_two_stages(group))
        else:
            kept += sorted(group, key=lambda config: _stage_mismatch(blocking, config.num_stages))[:2]
    return kept


def _stage_mismatch(blocking: Blocking, stages: int) -> float:
    """Scores how far `stages` is from the ideal, which just covers a copy's latency. Too few is far worse."""
    mmas = blocking.block_m * blocking.block_n * blocking.block_k / _MMA_VOLUME
    excess = stages - _COPY_LATENCY_CYCLES / (_MMA_CYCLES * mmas / min(4, blocking.num_warps))
    return excess if excess >= 0 else 10 - excess


def _with_two_stages(group: list[AnyConfig]) -> AnyConfig:
    """Returns the configuration that has two stages, or else a copy of the first with two."""
    found = next((config for config in group if config.num_stages == 2), None)
    if found is None:
        found = copy.copy(group[0])
        object.__setattr__(found, "kwargs", dict(found.kwargs))
        object.__setattr__(found, "num_stages", 2)
    return found


def _get(given: Mapping[str, object], name: str, default: object = None) -> Any:
    """Returns the argument with this name, under any of its spellings."""
    return next((given[alias] for alias in _ALIASES.get(name, (name,)) if given.get(alias) is not None), default)


def _blocking(given: Mapping[str, object], num_warps: int, num_stages: int) -> Blocking:
    m, n, k = blocks = [_get(given, f"BLOCK_{axis}") for axis in "MNK"]
    if None in blocks:
        raise TypeError(f"the configuration has no BLOCK_{'MNK'[blocks.index(None)]}")
    return Blocking(m, n, k, num_warps, num_stages, _get(given, "SPLIT_K", 1), _get(given, "GROUP_M", 8))


def _shape(array: object) -> tuple[int, ...]:
    if isinstance(array, type):  # A dtype, such as np.float16.
        return ()
    return tuple(array if isinstance(array, tuple | list) else getattr(array, "shape", ()))


def _dtype(given: Mapping[str, object]) -> str:
    """Returns the element type of A, which may be an array, a dtype or a bare shape."""
    a = _get(given, "A")
    if isinstance(a, str | type) or (hasattr(a, "itemsize") and not hasattr(a, "dtype")):
        return dtype_name(a)
    return dtype_name(a.dtype if hasattr(a, "dtype") else _get(given, "dtype", "f16"))


def _matmul(given: Mapping[str, object]) -> Matmul:
    """Builds the matmul from M, N and K, or else from the shapes of A and B."""
    a, b, c = (_shape(_get(given, name)) for name in "ABC")
    implied = dict(zip("MK", a, strict=True)) if len(a) == 2 else {}
    if len(b) == 2:
        if _get(given, "K") is None and implied.setdefault("K", b[0]) != b[0]:
            raise ValueError(f"cannot multiply A of shape {a} by B of shape {b}")
        implied["N"] = b[1]
    m, n, k = sizes = [_get(given, name, implied.get(name)) for name in "MNK"]
    if None in sizes:
        raise TypeError(f"{'MNK'[sizes.index(None)]} is needed, or else A and B with two dimensions each")
    dtype = _dtype(given)
    output = _get(given, "C")
    exact = given.get("input_precision") == "ieee" or given.get("allow_tf32") is False
    matmul = Matmul(m, n, k, dtype, tensor_cores=not (exact and dtype == "f32"))
    # An epilogue may combine columns, as a gate does.
    elements = min(math.prod(c), matmul.m * matmul.n) if len(c) == 2 and c[0] == m else matmul.m * matmul.n
    return dataclasses.replace(matmul, output_bytes=int(elements * element_bytes(getattr(output, "dtype", dtype))))


def _device(given: Mapping[str, object]) -> Device:
    """Returns the GPU that was asked for, or else the one that holds A, or else the default."""
    for key in ("device", "target"):
        device = given.get(key)
        if isinstance(device, str | Device):
            return get_device(device)
    name = _gpu_holding(_get(given, "A"))
    try:
        return get_device(name or DEFAULT_DEVICE)
    except ValueError:
        advice = f"pass device= with one of {', '.join(DEVICES)} or a smalti.gpu.Device"
        nearest = next((known for known in DEVICES if known in re.split(r"\W", str(name).lower())), DEFAULT_DEVICE)
        warnings.warn(f"smalti has no figures for the {name} and takes the {nearest}'s; {advice}", stacklevel=3)
        return get_device(nearest)


def _gpu_holding(array: object) -> str | None:
    """Returns the name of the GPU that holds a torch or JAX array."""
    place = getattr(array, "device", None)
    if getattr(place, "type", None) == "cuda" and "torch" in sys.modules:
        return str(sys.modules["torch"].cuda.get_device_name(place))
    return place.device_kind if place is not None and getattr(place, "platform", None) == "gpu" else None

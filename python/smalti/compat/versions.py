"""Checks JAX's version, and answers the questions that depend on it or on libtpu's."""

import functools
import importlib.metadata
import re
import warnings

import jax
from jaxlib.mlir import ir

from smalti.framework.dialects import new_context
from smalti.mosaic.custom_call import deserialize, serialize

_TESTED = re.compile(r"0\.10\.2(?!\d)|0\.1[12]\.")
_LIBTPU_READS = (((0, 0, 54), 20), ((0, 0, 55), 22))
"""Pairs of a libtpu release and the newest Mosaic serialisation that it reads."""


def check_jax_version() -> None:
    """Raises for a JAX that is too old, and warns of one that smalti is not tested with."""
    if _TESTED.match(jax.__version__):
        return
    message = f"smalti is tested with JAX 0.10.2, 0.11.x and 0.12.x, but JAX {jax.__version__} is installed"
    if jax.__version_info__ < (0, 10, 2):
        raise ImportError(f"{message}, which is too old; run: pip install 'jax>=0.10.2,<0.13'")
    warnings.warn(f"{message}; if it fails, run: pip install 'jax>=0.11,<0.13'", RuntimeWarning, stacklevel=2)


@functools.cache
def libtpu_serde_version() -> int | None:
    """Returns the newest Mosaic serialisation that the installed libtpu reads, if that is older than jaxlib's newest.

    JAX makes this check only on a Cloud TPU VM, so elsewhere it writes kernels that its own libtpu rejects.
    """
    try:
        installed = tuple(map(int, re.findall(r"\d+", importlib.metadata.version("libtpu"))[:3]))
    except importlib.metadata.PackageNotFoundError:
        return None
    readable = next((version for release, version in _LIBTPU_READS if installed <= release), None)
    context = new_context()
    _, newest = deserialize(serialize(ir.Module.parse("module {}", context)), context)
    return readable if readable and newest and readable < newest else None


def slices_bfloat16_in_place() -> bool:
    """Returns whether XLA's CPU compiler updates a bf16 slice without converting the whole array to f32 and back."""
    return jax.__version_info__ >= (0, 12)


def extremes_keep_nans() -> bool:
    """Returns whether XLA's CPU compiler keeps the NaNs in a large maximum or minimum that is part of a reduction."""
    return jax.__version_info__ >= (0, 12, 2)

"""The JAX versions that smalti is tested with, and what the libtpu beside them reads."""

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


def check_jax_version() -> None:
    """Call before importing JAX's private modules, which change from release to release."""
    if _TESTED.match(jax.__version__):
        return
    message = f"smalti is tested with JAX 0.10.2, 0.11.x and 0.12.x, but JAX {jax.__version__} is installed"
    if jax.__version_info__ < (0, 10, 2):
        raise ImportError(f"{message}, which is too old; run: pip install 'jax>=0.10.2,<0.13'")
    warnings.warn(f"{message}; if it fails, run: pip install 'jax>=0.11,<0.13'", RuntimeWarning, stacklevel=2)


@functools.cache
def libtpu_serde_version() -> int | None:
    """The newest Mosaic serialisation that the installed libtpu reads, if that is older than jaxlib's newest.

    JAX makes this check only on a Cloud TPU VM, so elsewhere it writes kernels that its own libtpu refuses.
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
    """Otherwise XLA's CPU compiler converts a whole array to f32 and back to update a slice of it."""
    return jax.__version_info__ >= (0, 12)


def extremes_keep_nans() -> bool:
    """Otherwise XLA's CPU compiler drops the NaNs from a large maximum or minimum that is part of a reduction."""
    return jax.__version_info__ >= (0, 12, 2)

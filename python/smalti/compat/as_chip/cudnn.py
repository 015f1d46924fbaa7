"""Lets JAX trace cuDNN's flash attention for a GPU that is not here."""

import contextlib
import functools
import operator
from collections.abc import Callable

import jax

from smalti.compat.patches import Attribute, Patch, apply, wrapped

__all__ = ["PATCHES", "answering_as"]

_CUDNN_VERSION = 91300
_CAPABILITY = jax.make_user_context(None)


def answering_as(capability: tuple[int, int]) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which JAX finds a recent cuDNN, and a GPU of this compute capability."""
    apply(PATCHES)
    return _CAPABILITY(capability)


def _compare_capability(relation: Callable[..., bool], wanted: str) -> bool:
    return relation(_CAPABILITY.value, tuple(map(int, wanted.split("."))))


def _query_patch(name: str, answer: Callable[..., object]) -> Patch:
    def query(original: Callable[..., object], *args: object) -> object:
        return answer(*args) if _CAPABILITY.value else original(*args)

    target = Attribute(f"jax._src.cudnn.fused_attention_stablehlo:{name}")
    # Without it JAX raises its own error, and only for a program that asks for cuDNN.
    return Patch(target, "estimate cuDNN's attention without a GPU", wrapped(query), optional=True)


PATCHES = (
    _query_patch("check_cudnn_version", lambda: _CUDNN_VERSION),
    _query_patch("check_compute_capability", functools.partial(_compare_capability, operator.ge)),
    _query_patch("is_cuda_compute_capability_equal", functools.partial(_compare_capability, operator.eq)),
)

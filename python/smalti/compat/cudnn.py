"""Lets JAX trace cuDNN's flash attention for a GPU that is not here."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import jax
from jax._src.cudnn import fused_attention_stablehlo as attention

__all__ = ["answering_as"]

_CUDNN_VERSION = 91300
_CAPABILITY = jax.make_user_context(None)


def answering_as(capability: tuple[int, int]) -> contextlib.AbstractContextManager[Any]:
    return _CAPABILITY(capability)


def _answer(name: str, answer: Callable[..., Any]) -> None:
    original = getattr(attention, name)
    setattr(attention, name, lambda *args: (answer if _CAPABILITY.value else original)(*args))


def _compared(relation: Callable[[Any, Any], bool]) -> Callable[[str], bool]:
    return lambda wanted: relation(_CAPABILITY.value, tuple(map(int, wanted.split("."))))


_answer("check_cudnn_version", lambda: _CUDNN_VERSION)
_answer("check_compute_capability", _compared(operator.ge))
_answer("is_cuda_compute_capability_equal", _compared(operator.eq))

"""Reads the options of a jitted function."""

from __future__ import annotations

from typing import TYPE_CHECKING

from smalti.compat.private import UnsupportedJaxError

if TYPE_CHECKING:
    from jax._src.pjit import PjitInfo

__all__ = ["compiler_options", "jit_info"]


def jit_info(fn: object) -> PjitInfo | None:
    """Returns the options that `jax.jit` was given for `fn`, or None if `fn` is not jitted."""
    info = getattr(fn, "_jit_info", None)
    if info is None and type(fn).__name__ == "PjitFunction":
        raise UnsupportedJaxError.of("_jit_info on jitted functions", "read their options")
    return info


def compiler_options(fn: object) -> dict[str, object]:
    """Returns the `compiler_options` of a jitted function. Any other function has none."""
    info = jit_info(fn)
    return {} if info is None else dict(info.compiler_options_kvs)

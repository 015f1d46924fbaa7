"""Tells which trace a tracer belongs to."""

from jax._src import core

__all__ = ["is_of_current_trace"]


def is_of_current_trace(value: object) -> bool:
    """Returns whether `value` is a tracer of the innermost trace, and so can be a result of it."""
    return issubclass(type(value), core.Tracer) and value._trace is core.trace_ctx.trace  # type: ignore[attr-defined]

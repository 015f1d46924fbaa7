"""Lowers scans that go backwards, or take or make a slice in each iteration. Pallas has only those of `fori_loop`."""

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from smalti.compat.extensions.registry import Use, evaluate, extends


def _is_more_than_a_loop(use: Use) -> bool:
    constants, carried, body = (use.params[name] for name in ("num_consts", "num_carry", "jaxpr"))
    return use.params["reverse"] or len(use.inputs) > constants + carried or len(body.out_avals) > carried


@extends("scan", when=_is_more_than_a_loop, hints=["unroll"])
def _scan(
    *operands: Array, jaxpr: ClosedJaxpr, length: int, reverse: bool, num_consts: int, num_carry: int
) -> list[Array]:
    """Runs a scan as a `fori_loop` that also carries its stacked results."""
    constants = operands[:num_consts]
    carried = list(operands[num_consts : num_consts + num_carry])
    sliced = operands[num_consts + num_carry :]
    stacks = [jnp.zeros((length, *aval.shape), aval.dtype) for aval in jaxpr.out_avals[num_carry:]]
    if not length:
        return [*carried, *stacks]

    def step(iteration: Array, state: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
        at = length - 1 - iteration if reverse else iteration
        slices = [lax.dynamic_index_in_dim(x, at, keepdims=False) for x in sliced]
        results = evaluate(jaxpr, *constants, *state[0], *slices)
        pairs = zip(state[1], results[num_carry:], strict=True)
        return results[:num_carry], [lax.dynamic_update_index_in_dim(stack, y, at, 0) for stack, y in pairs]

    carried, stacks = lax.fori_loop(0, length, step, (carried, stacks))
    return [*carried, *stacks]

"""Scans that go backwards, or that take or make a slice on each trip. Pallas lowers only those of `fori_loop`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from smalti.compat.pallas_rules import Use, fills, scan_groups


def _is_more_than_a_loop(use: Use) -> bool:
    (constants, carried), body = scan_groups(use.params), use.params["jaxpr"]
    return use.params["reverse"] or len(use.inputs) > constants + carried or len(body.out_avals) > carried


@fills("scan", when=_is_more_than_a_loop)
def _scan(*operands: Any, jaxpr: Any, length: int, reverse: bool, **params: Any) -> list[Array]:
    constants, count = scan_groups(params)
    carried, sliced = list(operands[constants : constants + count]), operands[constants + count :]
    stacks = [jnp.zeros((length, *aval.shape), aval.dtype) for aval in jaxpr.out_avals[count:]]

    def step(trip: Array, state: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
        at = length - 1 - trip if reverse else trip
        slices = [lax.dynamic_index_in_dim(x, at, keepdims=False) for x in sliced]
        results = jaxpr_as_fun(jaxpr)(*operands[:constants], *state[0], *slices)
        pairs = zip(state[1], results[count:], strict=True)
        return results[:count], [lax.dynamic_update_index_in_dim(stack, y, at, 0) for stack, y in pairs]

    carried, stacks = lax.fori_loop(0, length, step, (carried, stacks))
    return [*carried, *stacks]

"""Finds the user's `jax.named_scope`s in JAX's name stacks, which both locations and profiles have."""

import functools
import re
from collections.abc import Iterable

_FUNCTION = re.compile(r"\b(?:p?jit|pmap)\([^()]*\)")
_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap|linearize)\(([^()]*)\)")
_OF_JAX = re.compile(
    r"(?<![^/])(?:while(?:/body(?:_pred)?|/cond)?|cond(?:/branch_\d+_fun)?|checkpoint|rematted_computation|remat2|"
    r"closed_call|core_call|shard_map|custom_[jv][vj]p_call\w*|custom_lin|[\w.,]*->[\w.]*)(?![^/])"
)


def scope_of(name_stacks: Iterable[str]) -> str:
    """Returns the scopes of nested name stacks, outermost first: ["jit(f)/jvp(block)/mlp/dot"] gives "block/mlp"."""
    return "/".join(_without_repeats(name for stack in name_stacks for name in _users_names(stack)))


@functools.lru_cache(maxsize=4096)
def _users_names(stack: str) -> tuple[str, ...]:
    """Returns the user's scopes in a name stack, without JAX's own names, its transformations and the primitive."""
    stack = _FUNCTION.sub("", stack.rpartition("/")[0])
    while _TRANSFORM.search(stack):
        stack = _TRANSFORM.sub(r"\1", stack)
    return tuple(filter(None, _OF_JAX.sub("", stack).split("/")))


def _without_repeats(names: Iterable[str]) -> list[str]:
    """Drops each sequence of scopes that directly repeats itself: model/layer/model/layer/mlp becomes model/layer/mlp.

    The gradient of a `jax.checkpoint` states the scopes around it twice, and a kernel often has its scope's name.
    """
    kept: list[str] = []
    for name in names:
        kept.append(name)
        for length in range(1, len(kept) // 2 + 1):
            if kept[-length:] == kept[-2 * length : -length]:
                del kept[-length:]
                break
    return kept

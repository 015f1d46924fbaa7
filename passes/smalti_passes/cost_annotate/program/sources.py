"""Finds the source line, the callers, the `jax.named_scope`s and the phase of each op."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti_passes.cost_annotate.call_sites import CallStacks, Stack
from smalti_passes.cost_annotate.program.graph import HloNode

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_PHASE_MARKS = {"remat": "rematted_computation", "backward": "transpose(", "forward": "jvp("}
_FUNCTION = re.compile(r"\b(?:p?jit|pmap)\([^()]*\)")
_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap|linearize)\(([^()]*)\)")
_OF_JAX = re.compile(
    r"(?<![^/])(?:while(?:/body(?:_pred)?|/cond)?|cond(?:/branch_\d+_fun)?|checkpoint|rematted_computation|remat2|"
    r"closed_call|core_call|shard_map|custom_[jv][vj]p_call\w*|custom_lin|[\w.,]*->[\w.]*)(?![^/])"
)


class OpSource(NamedTuple):
    """The source of an op. For an op of an installed library, the line is the user's line that leads to it."""

    file: str
    line: int
    scope: str


class OpOrigin(NamedTuple):
    """All that an op's location tells: its source, its call stack outside libraries, and one of `PHASES`."""

    source: OpSource
    stack: Stack
    phase: str


class OpSources:
    """Returns the `OpSource` of a node when called, from a cache."""

    def __init__(self) -> None:
        # Locations hash by identity, so their attributes are the keys.
        self._known: dict[tuple[ir.Attribute, ...], OpOrigin] = {}
        self._calls = functools.cache(lambda calls: tuple(call.location.attr for call in calls))
        self._stacks = CallStacks()
        self._outside_libraries = functools.cache(_outside_libraries)

    def __call__(self, node: HloNode) -> OpSource:
        return self.origin(node).source

    def origin(self, node: HloNode) -> OpOrigin:
        key = node.op.location.attr, *self._calls(node.site.calls)
        if (origin := self._known.get(key)) is None:
            locations = [op.location for op in (node.op, *node.site.calls)]
            stack = self._outside_libraries(tuple(map(self._stacks, locations)))
            own = stack[0] if stack else node.source
            name_stacks = [_name_stack(location) for location in reversed(locations)]
            scope = "/".join(_without_repeats(name for names in name_stacks for name in _users_names(names)))
            origin = self._known[key] = OpOrigin(OpSource(own.file, own.line, scope), stack, _phase(name_stacks))
        return origin


def _outside_libraries(stacks: Iterable[Stack]) -> Stack:
    """Joins the stacks of an op and of the calls around it, without the frames of installed packages."""
    return tuple(frame for stack in stacks for frame in stack if not _INSTALLED.search(frame.file))


def _phase(name_stacks: Iterable[str]) -> str:
    """Returns the phase that JAX's transformations put an op in. Outside a gradient it is "other"."""
    names = "/".join(name_stacks)
    return next((phase for phase, mark in _PHASE_MARKS.items() if mark in names), "other")


def _name_stack(location: ir.Location) -> str:
    """Returns JAX's name stack of an op, such as "jit(f)/jvp(block)/dot_general"."""
    while type(location) is ir.NameLoc and location.name_str.endswith(":"):  # This names only the primitive.
        location = location.child_loc
    return location.name_str if type(location) is ir.NameLoc else ""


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

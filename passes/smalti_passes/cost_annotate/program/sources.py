"""Finds the source line, the callers, the `jax.named_scope`s and the phase of each op."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.cost.scopes import scope_of
from smalti_passes.cost_annotate.call_sites import CallStacks, Stack
from smalti_passes.cost_annotate.program.graph import HloNode

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_PHASE_MARKS = {"remat": "rematted_computation", "backward": "transpose(", "forward": "jvp("}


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
            scope = scope_of(name_stacks)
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

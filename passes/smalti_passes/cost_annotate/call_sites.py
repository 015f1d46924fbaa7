"""Reads call stacks from locations, and charges the time inside shared functions to the lines that call them."""

import collections
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from jaxlib.mlir import ir

import smalti
from smalti.cost import Cost, LineCost
from smalti.framework.locations import is_users

_TRACERS = tuple(
    os.path.join(smalti.__path__[0], *name.split("/"))
    for name in ("cost", "tuning", "frontend/estimate.py", "frontend/lower.py", "frontend/programs.py")
)


class Frame(NamedTuple):
    """A line of a call stack. `function` is "" if the location does not name it."""

    file: str
    line: int
    function: str


Stack: TypeAlias = tuple[Frame, ...]
"""Frames of the user's program, innermost first."""
_Line: TypeAlias = tuple[str, int]


class CallStacks:
    """Returns the `Stack` of a location when called, from a cache."""

    def __init__(self) -> None:
        self._known: dict[ir.Attribute, Stack] = {}  # Locations hash by identity, so their attributes are the keys.

    def __call__(self, location: ir.Location) -> Stack:
        while type(location) is ir.NameLoc and type(child := location.child_loc) is not ir.FileLineColLoc:
            location = child  # Ops with different scopes and primitives share a stack.
        if (stack := self._known.get(key := location.attr)) is None:
            stack = self._known[key] = tuple(_users_frames(location))
        return stack


def _users_frames(location: ir.Location) -> Iterator[Frame]:
    """Yields the frames of the traced program, without those of JAX and of the code that only asked for a trace."""
    pending = [(location, "")]
    while pending:
        location, function = pending.pop()
        if type(location) is ir.NameLoc:
            pending.append((location.child_loc, location.name_str))
        elif type(location) is ir.CallSiteLoc:
            pending += [(location.caller, ""), (location.callee, "")]
        elif type(location) is ir.FusedLoc:
            pending += [(first, "") for first in location.locations[:1]]
        elif type(location) is ir.FileLineColLoc:
            file = location.filename
            if file.startswith(_TRACERS) or f"{os.sep}smalti_tools{os.sep}" in file:
                return
            if is_users(file):
                yield Frame(file, location.start_line, function)


def call_sites(costs: Iterable[tuple[Stack, Cost, int]]) -> tuple[LineCost, ...]:
    """Returns the lines that call a shared function, slowest first, each with all the cost of its calls.

    A function is shared if one of its lines is reached from several lines. Each entry's `ops` name the functions.

    Args:
        costs: The stack of some ops, their cost, and how many times that counts.
    """
    by_stack = collections.defaultdict[Stack, list[tuple[Cost, int]]](list)
    for stack, cost, times in costs:
        by_stack[stack].append((cost, times))
    callers = collections.defaultdict[Frame, set[_Line]](set)
    passing = collections.defaultdict[_Line, dict[Stack, None]](dict)
    for stack in by_stack:
        for caller, callee in _calls(stack):
            callers[callee].add(caller[:2])
            passing[caller[:2]][stack] = None
    shared = collections.defaultdict[_Line, set[str]](set)
    for callee, lines in callers.items():
        if len(lines) > 1:
            for caller_line in lines:
                shared[caller_line].add(callee.function.rpartition("<locals>.")[2])
    sites = []
    for (file, line), functions in shared.items():
        total = Cost.total(term for stack in passing[file, line] for term in by_stack[stack])
        sites.append(LineCost.of(total, file=file, line=line, ops=tuple(sorted(functions))))
    return tuple(sorted(sites, key=lambda site: (-site.seconds, site.file, site.line)))


def _calls(stack: Stack) -> Iterator[tuple[Frame, Frame]]:
    """Returns each call in a stack as (caller, callee). It passes over a function that is already running.

    That is recursion, or JAX's doing: the body of a `scan` repeats the frames of the first `scan` that was like it.
    """
    running: dict[tuple[str, str], Frame] = {}
    for frame in reversed(stack):
        running.setdefault((frame.file, frame.function), frame)
    return itertools.pairwise(running.values())

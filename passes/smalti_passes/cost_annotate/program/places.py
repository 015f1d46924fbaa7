"""Where in the user's program an op stands: its line, and its `jax.named_scope`s."""

import functools
import itertools
import os
import re
from typing import NamedTuple

from jaxlib.mlir import ir

import smalti
from smalti.framework import SourceLine, source_line
from smalti.framework.locations import frames, is_users
from smalti_passes.cost_annotate.program.graph import Node

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
# Frames from these outwards asked for the program, and are no part of it.
_TRACERS = tuple(os.path.join(smalti.__path__[0], name) for name in ("cost", "tuning", "frontend/lower.py"))
_FUNCTION = re.compile(r"\b(?:p?jit|pmap)\([^()]*\)")
_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap|linearize)\(([^()]*)\)")
_OF_JAX = re.compile(
    r"(?<![^/])(?:while(?:/body(?:_pred)?|/cond)?|cond(?:/branch_\d+_fun)?|checkpoint|rematted_computation|remat2|"
    r"closed_call|core_call|shard_map|custom_[jv][vj]p_call\w*|custom_lin|[\w.,]*->[\w.]*)(?![^/])"
)


class Place(NamedTuple):
    """For an op of an installed library, the line is the one outside libraries that leads to it."""

    file: str
    line: int
    scope: str


class Places:
    """Locations hash by identity, so their attributes are the keys."""

    def __init__(self) -> None:
        self._known: dict[tuple[ir.Attribute, ...], Place] = {}
        self._calls = functools.cache(lambda calls: tuple(call.location.attr for call in calls))

    def __call__(self, node: Node) -> Place:
        key = node.op.location.attr, *self._calls(node.site.calls)
        if (place := self._known.get(key)) is None:
            locations = [op.location for op in (node.op, *node.site.calls)]
            # A jitted function is traced once, so the further frames of its ops may be those of another call.
            pairs = zip(locations, [*map(_calls_jitted, locations[1:]), False], strict=True)
            lines = (source_line(own) if is_shared else _line_outside_libraries(own) for own, is_shared in pairs)
            own = next((line for line in lines if line and not _INSTALLED.search(line.file)), None) or node.source
            names = (_users_names(_name_stack(location)) for location in reversed(locations))
            place = self._known[key] = Place(own.file, own.line, "/".join(filter(None, names)))
        return place


def _line_outside_libraries(location: ir.Location) -> SourceLine | None:
    traced = itertools.takewhile(lambda frame: not frame.file.startswith(_TRACERS), frames(location))
    return next((frame for frame in traced if is_users(frame.file) and not _INSTALLED.search(frame.file)), None)


def _calls_jitted(location: ir.Location) -> bool:
    return not _name_stack(location).endswith("closed_call")


def _name_stack(location: ir.Location) -> str:
    while type(location) is ir.NameLoc and location.name_str.endswith(":"):  # This names only the primitive.
        location = location.child_loc
    return location.name_str if type(location) is ir.NameLoc else ""


@functools.lru_cache(maxsize=4096)
def _users_names(stack: str) -> str:
    """JAX adds its own names and transformations to the stack, and ends it with the primitive or the function."""
    stack, count = _FUNCTION.sub("", stack.rpartition("/")[0]), 1
    while count:
        stack, count = _TRANSFORM.subn(r"\1", stack)
    return "/".join(filter(None, _OF_JAX.sub("", stack).split("/")))

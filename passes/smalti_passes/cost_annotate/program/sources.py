"""Finds the source line and the `jax.named_scope`s of each op."""

import functools
import itertools
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxlib.mlir import ir

import smalti
from smalti.framework import SourceLine, source_line
from smalti.framework.locations import frames, is_users
from smalti_passes.cost_annotate.program.graph import HloNode

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_TRACERS = tuple(os.path.join(smalti.__path__[0], name) for name in ("cost", "tuning", "frontend/lower.py"))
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


class OpSources:
    """Returns the `OpSource` of a node when called, from a cache."""

    def __init__(self) -> None:
        # Locations hash by identity, so their attributes are the keys.
        self._known: dict[tuple[ir.Attribute, ...], OpSource] = {}
        self._calls = functools.cache(lambda calls: tuple(call.location.attr for call in calls))

    def __call__(self, node: HloNode) -> OpSource:
        key = node.op.location.attr, *self._calls(node.site.calls)
        if (source := self._known.get(key)) is None:
            locations = [op.location for op in (node.op, *node.site.calls)]
            # A jitted function is traced once, so the further frames of its ops may be those of another call.
            pairs = zip(locations, [*map(_calls_jitted, locations[1:]), False], strict=True)
            lines = (source_line(own) if is_shared else _line_outside_libraries(own) for own, is_shared in pairs)
            own = next((line for line in lines if line and not _INSTALLED.search(line.file)), None) or node.source
            names = [name for location in reversed(locations) for name in _users_names(_name_stack(location))]
            source = self._known[key] = OpSource(own.file, own.line, "/".join(_without_repeats(names)))
        return source


def _line_outside_libraries(location: ir.Location) -> SourceLine | None:
    """Returns the innermost frame of the traced program that is in no installed package."""
    traced = itertools.takewhile(lambda frame: not _is_tracer(frame.file), frames(location))
    return next((frame for frame in traced if is_users(frame.file) and not _INSTALLED.search(frame.file)), None)


def _is_tracer(file: str) -> bool:
    """Returns whether a frame, and all that are further out, only asked for the program and are no part of it."""
    return file.startswith(_TRACERS) or f"{os.sep}smalti_tools{os.sep}" in file


def _calls_jitted(location: ir.Location) -> bool:
    return not _name_stack(location).endswith("closed_call")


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

"""Makes MLIR locations from the metadata of HLO instructions."""

import re
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework.hlo.text import STRING, HloText, Instruction, unquoted

_FIELD = re.compile(rf"(\w+)=({STRING}|\d+)")
_ROW = re.compile(rf"(\d+) ({STRING}|\{{.*)")
_MAX_FRAMES = 200


class _Origin(NamedTuple):
    """Where an instruction comes from: JAX's name stack, and the Python frames. Either may be missing."""

    name: str = ""
    frames: ir.Location | None = None

    def over(self, other: "_Origin") -> "_Origin":
        return _Origin(self.name or other.name, self.frames or other.frames)


def locations_of(module: HloText, file: str, is_compiled: bool) -> dict[Instruction, ir.Location]:
    """Returns the location of each instruction.

    XLA's own additions have no metadata. They get that of their fusion, or else of an instruction next to them. Failing
    that, an instruction gets its line in `file`, the HLO's own, unless a call around it can give the user's line.
    """
    stacks = _stacks(module.tables)
    stated = {each: _origin(each, stacks) for each in module.instructions()}
    has_callers = not is_compiled and any(origin.frames for origin in stated.values())
    callers: dict[str, _Origin] = {}
    locations = {}
    for name, body in reversed(module.computations.items()):
        origins = {each.name: stated[each].over(callers.get(name, _Origin())) for each in body}
        if is_compiled:
            _spread(origins, body)
        for each in body:
            origin = origins[each.name]
            frames = origin.frames or (ir.Location.unknown() if has_callers else ir.Location.file(file, each.line, 1))
            locations[each] = ir.Location.name(origin.name, frames) if origin.name else frames
            if each.is_fusion or name in callers:
                callers |= dict.fromkeys(each.callees(), _Origin(origin.name, frames))
    return locations


def _spread(origins: dict[str, _Origin], body: list[Instruction]) -> None:
    """Gives an instruction with no source that of a user, or else of an operand: a copy is there for its user."""
    uses = [(each.name, operand) for each in body for operand in each.operands]
    plumbing = {each.name for each in body if each.opcode in ("parameter", "tuple")}
    for source, target in [*reversed(uses), *((operand, user) for user, operand in uses)]:
        if origins[source].frames and not origins[target].frames and target not in plumbing:
            origins[target] = origins[source]


def _origin(each: Instruction, stacks: dict[str, ir.Location]) -> _Origin:
    fields = dict(_FIELD.findall(each.attributes.get("metadata", "")))
    frames = stacks.get(fields.get("stack_frame_id", ""))
    if frames is None and "source_file" in fields:
        frames = _position(unquoted(fields["source_file"]), fields, "source_")
    return _Origin(unquoted(fields.get("op_name", '""')), frames)


def _position(file: str, fields: dict[str, str], prefix: str = "") -> ir.Location:
    line, column = (fields.get(prefix + key, "") for key in ("line", "column"))
    return ir.Location.file(file, *(int(each) if each.isdigit() and len(each) < 10 else 0 for each in (line, column)))


def _stacks(tables: dict[str, str]) -> dict[str, ir.Location]:
    """Returns the Python stack that each `stack_frame_id` stands for."""
    files, functions, places, frames = (
        dict(_ROW.findall(tables.get(heading, "")))
        for heading in ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
    )
    links = {number: dict(_FIELD.findall(row)) for number, row in frames.items()}
    parents = {number: int(link.get("parent_frame_id", "0").strip('"') or 0) for number, link in links.items()}
    # The first frame has no parent. Some versions of XLA print that as 0, and others add 1 to every parent.
    offset = parents.get("1", 0)
    stacks: dict[str, ir.Location] = {}
    depths: dict[str, int] = {}
    for number, link in links.items():
        place = dict(_FIELD.findall(places.get(link.get("file_location_id", ""), "")))
        if (file := files.get(place.get("file_name_id", ""))) is None:
            continue
        function = unquoted(functions.get(place.get("function_name_id", ""), '"function"'))
        own, parent = ir.Location.name(function, _position(unquoted(file), place)), str(parents[number] - offset)
        depths[number] = (depths.get(parent, -1) + 1) % _MAX_FRAMES
        stacks[number] = ir.Location.callsite(own, [stacks[parent]]) if depths[number] else own
    return stacks

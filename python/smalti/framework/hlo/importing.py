"""Converts HLO text to StableHLO with XLA's own parser and converter.

Those lose the instructions' names, layouts and order, and reject what only a TPU's compiler writes. So the text is
first split up and legalized. XLA then gets a plain form of it, in which each instruction's `op_name` is its line.
That number survives as the op's location, and leads back to all that was left out.
"""

import dataclasses
import math
import re
import textwrap
from collections.abc import Collection, Sequence

from jaxlib import _hlo, _jax
from jaxlib.mlir import ir

from smalti.framework import hlo
from smalti.framework.diagnostics import Collector
from smalti.framework.hlo import HloError
from smalti.framework.hlo.checking import check_structure
from smalti.framework.hlo.legalizing import legalize
from smalti.framework.hlo.locations import locations_of
from smalti.framework.hlo.named_shardings import respell_named_shardings
from smalti.framework.hlo.restoring import restore_ops, restore_shardings
from smalti.framework.hlo.text import HloText, Instruction, arrays_of, parse_text, without_layouts
from smalti.framework.walking import walk

_LEFT_OUT = {
    *("metadata", "origin", "statistics", "schedule", "control-predecessors"),
    *("operand_layout_constraints", "constrain_layout", "parameter_replication"),
}
_OF_GPUS = re.compile(r"__cu(blas|dnn)\$|__triton|kind=kInput|fingerprint_before_lhs|\"operation_queue_id\"")
_DONATED = re.compile(r"\((\d+), \{(\d*)")
_TRIP_COUNT = re.compile(r"known_trip_count\W+n\W+(\d{1,18})\b")
_XLA_ERROR = re.compile(r"(\d+):\d+: error: (.*)")
_MAX_DEVICES = 1 << 20


def import_hlo(text: str, context: ir.Context, file: str) -> ir.Module:
    """Returns the StableHLO module of an HLO text from `file`. Raises `HloError`."""
    source = parse_text(text)
    check_structure(source)
    platform = _platform(source, text)
    if platform is None:
        respell_named_shardings(source)
    devices = _devices(source)
    legalize(source, devices)
    lines, by_line = _plain(source, is_compiled=platform is not None)
    module = _convert(lines, by_line, context)
    with context, ir.Location.unknown():
        locations = locations_of(source, file, is_compiled=platform is not None)
        scheduled = _scheduled(source) if platform else ()
        for op in walk(module):
            each = by_line.get(_number(op.location))
            op.location = locations[each] if each else ir.Location.unknown()
            if platform and each and op.results:
                _annotate(op, each, scheduled)
        _describe_arguments(module, source, locations, is_compiled=platform is not None)
        restore_ops(module)
        module.operation.attributes["mhlo.num_partitions"] = ir.Attribute.parse(f"{devices} : i32")
        if platform:
            module.operation.attributes[hlo.COMPILED_FOR] = ir.StringAttr.get(platform)
        else:
            restore_shardings(module, "\n".join(lines))
    return module


def _platform(source: HloText, text: str) -> str | None:
    """Returns the kind of device that XLA has optimised the module for, or None if it has not fused or scheduled it."""
    if source.attributes.get("is_scheduled") != "true" and all(one.opcode != "fusion" for one in source.instructions()):
        return None
    if any("T(" in each.shape or each.target == "tpu_custom_call" for each in source.instructions()):
        return "TPU"
    return "GPU" if _OF_GPUS.search(text) else "CPU"


def _devices(source: HloText) -> int:
    """Returns how many devices run the module. Where its heading is silent, its shardings and collectives say."""
    stated = re.findall(r"\d+", " ".join(source.attributes.get(key, "") for key in ("num_partitions", "replica_count")))
    counts = [math.prod(map(int, stated))]
    meshes = source.attributes.get("frontend_attributes", "")
    keys = "sharding", "replica_groups", "source_target_pairs"
    for key, value in {(key, each.attributes.get(key, "")) for each in source.instructions() for key in keys}:
        counts += [math.prod(map(int, sizes.split(","))) for sizes in re.findall(r"\[(\d+(?:,\d+)*)\]", value)]
        if key != "sharding" and value.startswith("{"):
            counts += [int(device) + 1 for device in re.findall(r"\d+", value)]
        meshes += value if value.startswith("mesh[") else ""
    for mesh in re.findall(r"mesh<?\[(.*?)\]", meshes):
        counts.append(math.prod(map(int, re.findall(r"=(\d+)", mesh))))
    if max(counts) > _MAX_DEVICES:
        raise HloError(f"the HLO is for more devices than the limit of {_MAX_DEVICES}")
    return max(counts)


def _plain(source: HloText, is_compiled: bool) -> tuple[list[str], dict[int, Instruction]]:
    """Returns the lines that XLA gets, and the instruction on each."""
    meshes = source.attributes.get("frontend_attributes", "")
    lines = [f"HloModule {source.name}" + (f", frontend_attributes={meshes}" if "xla.sdy.meshes" in meshes else "")]
    by_line = {}
    for name, body in source.computations.items():
        lines.append(f"{'ENTRY ' if name == source.entry else ''}%{name} {{")
        previous = None
        for each in body:
            by_line[len(lines) + 1] = each
            attributes = {key: value for key, value in each.attributes.items() if key not in _LEFT_OUT}
            attributes["metadata"] = f'{{op_name="{len(lines) + 1}"}}'
            if each.opcode != "custom-call":
                attributes.pop("backend_config", None)
            if is_compiled:
                attributes.pop("sharding", None)
            if each.opcode != "parameter":
                # The converter follows dependencies, so these keep the instructions in their order.
                attributes |= {"control-predecessors": f"{{%{previous}}}"} if previous else {}
                previous = each.name
            plain = dataclasses.replace(each, shape=without_layouts(each.shape), attributes=attributes)
            lines.append(str(plain).replace("\n", " "))
        lines.append("}")
    return lines, by_line


def _convert(lines: Sequence[str], by_line: dict[int, Instruction], context: ir.Context) -> ir.Module:
    def fault(message: str, number: int) -> HloError:
        if each := by_line.get(number):
            return HloError(f"cannot read %{each.name} in the HLO: {message}", each.line)
        return HloError(f"cannot read the HLO: {message}")

    try:
        parsed = _hlo.hlo_module_from_text("\n".join(lines))
        bytecode = _jax.mlir.hlo_to_stablehlo(parsed.as_serialized_hlo_module_proto())
    except _jax.JaxRuntimeError as error:
        found = _XLA_ERROR.search(str(error))
        raise fault(found[2], int(found[1])) if found else fault(str(error).partition("\n")[0], 0) from None
    collector = Collector()
    try:
        with collector.collecting(context):
            return ir.Module.parse(bytecode, context)
    except ir.MLIRError:
        first = collector.diagnostics[0]
        raise fault(textwrap.shorten(first.message, 300), _number(first.location)) from None


def _number(location: ir.Location) -> int:
    """Returns the line of `_plain` that a location from the converter names, or 0."""
    name = getattr(location, "name_str", "")
    return int(name) if name.isdigit() else 0


def _scheduled(source: HloText) -> set[Instruction]:
    """Returns the instructions outside fusions and reducers."""
    found = set()
    reached = {source.entry}
    for name, body in reversed(source.computations.items()):
        for each in body if name in reached else ():
            found.add(each)
            reached.update(() if each.is_fusion else each.callees())
    return found


def _annotate(op: ir.Operation, each: Instruction, scheduled: Collection[Instruction]) -> None:
    """Writes on an op what XLA decided for its instruction."""
    if op.name in ("stablehlo.get_tuple_element", "stablehlo.tuple"):
        return
    if each in scheduled and (each.opcode != "call" or each.is_fusion):
        op.attributes[hlo.INSTRUCTION] = ir.StringAttr.get(each.part_of or each.name)
    op.attributes[hlo.LAYOUTS] = ir.ArrayAttr.get([ir.StringAttr.get(one.layout) for one in arrays_of(each.shape)])
    if each.started_by:
        op.attributes[hlo.STARTED_BY] = ir.StringAttr.get(each.started_by)
    if op.name == "stablehlo.while" and (trips := _TRIP_COUNT.search(each.attributes.get("backend_config", ""))):
        op.attributes[hlo.TRIP_COUNT] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(trips[1]))


def _describe_arguments(
    module: ir.Module, source: HloText, locations: dict[Instruction, ir.Location], is_compiled: bool
) -> None:
    """Gives the arguments of `main` their names and layouts, and marks those that are donated or on the host."""
    main = ir.SymbolTable(module.operation)["main"]
    parameters = [each for each in source.computations[source.entry] if each.opcode == "parameter"]
    parameters.sort(key=lambda each: int(each.literal))
    leaves = [(each, at, array) for each in parameters for at, array in enumerate(arrays_of(each.shape))]
    stated = arrays_of(source.attributes.get("entry_computation_layout", ""))
    donations = "".join(source.attributes.get(key, "") for key in ("input_output_alias", "buffer_donor"))
    donated = {(int(number), int(index or 0)) for number, index in _DONATED.findall(donations)}
    old = main.attributes.get("arg_attrs")
    entries = []
    for argument, (each, at, array) in zip(main.arguments, leaves, strict=True):
        position, location = argument.arg_number, locations[each]
        argument.set_location(location if isinstance(location, ir.NameLoc) else ir.Location.name(each.name, location))
        entry = {named.name: named.attr for named in old[position]} if old else {}
        if is_compiled:
            entry[hlo.LAYOUT] = ir.StringAttr.get(array.layout)
        elif any(hlo.HOST_SPACE in one.layout for one in stated[position : position + 1]):
            entry["mhlo.memory_kind"] = ir.StringAttr.get("pinned_host")
        if (int(each.literal), at) in donated:
            entry["jax.buffer_donor"] = ir.BoolAttr.get(True)
        entries.append(ir.DictAttr.get(entry))
    main.attributes["arg_attrs"] = ir.ArrayAttr.get(entries)

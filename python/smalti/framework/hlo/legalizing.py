"""Rewrites HLO into a form that XLA's converter turns into valid StableHLO.

A fusion becomes a call. An asynchronous op moves to its `-done`, and a custom call marks its `-start`. Operands of
mixed precision, which a TPU's compiler leaves in place, are converted.
"""

import dataclasses
import itertools
import math
import operator
import re
from collections.abc import Iterator

from smalti.framework.hlo import CONSTANT, PLACEHOLDER, START, HloError
from smalti.framework.hlo.text import ArrayShape, HloText, Instruction, arrays_of, without_layouts

_FLOAT = re.compile(r"b?f\d")
_MAY_MIX_TYPES = {
    *("convert", "bitcast", "bitcast-convert", "stochastic-convert", "dot", "ragged-dot", "scaled-dot", "convolution"),
    *("call", "custom-call", "while", "conditional", "tuple", "get-tuple-element", "opt-barrier", "map", "domain"),
    *("infeed", "outfeed", "add-dependency", "batch-norm-grad"),
}
_SUMS = {"all-reduce", "reduce-scatter"}
_REDUCTIONS = {"reduce", "reduce-window", "scatter", *_SUMS}
_BEGINS, _ENDS = "AsyncCollectiveStart", "AsyncCollectiveDone"
_OF_CALLS = "metadata", "frontend_attributes", "sharding"
_OF_STARTS = "cross_program_prefetch_index", "async_execution_thread"


def legalize(module: HloText, devices: int) -> None:
    """Rewrites the module in place. What is added for an instruction has that instruction's line."""
    _unchain(module)
    computations: dict[str, list[Instruction]] = {}
    for name, body in module.computations.items():
        shapes = {each.name: each.shape for each in body}
        legal: list[Instruction] = []
        for each in _synchronous(body):
            _respell(each, devices)
            for part in _by_type(each):
                legal += _with_one_precision(part, shapes, computations)
        computations[name] = legal
    module.computations = computations


def _stand_in(each: Instruction, target: str, operands: list[str], has_side_effect: bool = False) -> Instruction:
    """Returns a custom call with the name and shape of an instruction."""
    attributes = {key: value for key, value in each.attributes.items() if key == "metadata"}
    attributes |= {"custom_call_target": f'"{target}"', "custom_call_has_side_effect": str(has_side_effect).lower()}
    return dataclasses.replace(each, opcode="custom-call", operands=operands, attributes=attributes, literal="")


def _unchain(module: HloText) -> None:
    """Leaves one of each chain of collectives, and makes it asynchronous.

    On a TPU, one fusion starts a collective, others advance it beside their own work, and a last one finishes it. Each
    of them holds the whole collective. Its channel alone does not tell it from others, since JAX reuses channels.
    """
    fused = {}
    for each in module.instructions():
        body = module.computations.get(each.attributes.get("calls", "").lstrip("%"), [])
        if each.opcode == "fusion" and (links := {_chain(own): own for own in body if "channel_id" in own.attributes}):
            fused[each] = body, links, {own.target for own in body}
    starts = {key: each.name for each, (_, links, calls) in fused.items() if _BEGINS in calls for key in links}
    for fusion, (body, links, calls) in fused.items():
        chained = {key: own for key, own in links.items() if key in starts}
        starts |= dict.fromkeys(chained, fusion.name) if _BEGINS in calls else {}
        for at, each in enumerate(body):
            if each.target == _ENDS and chained:
                fusion.started_by = starts[next(iter(chained))]
                each.operands = [own.name for own in chained.values()]
                each.attributes.pop("output_to_operand_aliasing", None)
            elif each.target == _BEGINS or (_ENDS not in calls and each in chained.values()):
                body[at] = _stand_in(each, START, [])


def _chain(collective: Instruction) -> tuple[str, ...]:
    number = re.findall(r'chain_id="(\d+)"', collective.attributes.get("frontend_attributes", ""))
    return collective.attributes["channel_id"], collective.opcode, without_layouts(collective.shape), *number


def _synchronous(body: list[Instruction]) -> Iterator[Instruction]:
    """Yields the instructions, with each asynchronous op in the place of its `-done`."""
    starts: dict[str, Instruction] = {}
    for each in body:
        if each.opcode.endswith("-update") and each.operands[0] in starts:
            starts[each.name] = starts[each.operands[0]]
        elif each.opcode.endswith("-start"):
            starts[each.name] = each
    waited = {starts.get(each.operands[0]) for each in body if each.opcode.endswith("-done")}
    for each in body:
        if each in waited:
            yield _stand_in(each, START, [])
        elif each.opcode.endswith("-start"):  # Another iteration of the loop waits for it, so it is done here.
            whole = Instruction(f"{each.name}.op", _result_of(each), "", line=each.line, part_of=each.name)
            whole = _whole(each, whole)
            yield from (whole, _stand_in(each, PLACEHOLDER, [whole.name]))
        elif each.opcode.endswith("-done") and each.operands[0] in starts:
            start = starts[each.operands[0]]
            yield dataclasses.replace(_whole(start, each), started_by=start.name)
        elif each.opcode.endswith(("-update", "-done")):
            yield _stand_in(each, PLACEHOLDER, each.operands)
        elif each.opcode in ("send", "recv"):  # The converter has only MHLO's asynchronous ops for these.
            yield _stand_in(each, f"stablehlo.{each.opcode}", each.operands, has_side_effect=True)
        elif each.opcode == "constant" and "..." in each.literal:
            yield _stand_in(each, CONSTANT, [])
        else:
            yield each


def _whole(start: Instruction, done: Instruction) -> Instruction:
    """Returns the synchronous form of an asynchronous op, with the name and shape of `done`."""
    opcode = "fusion" if start.opcode == "async-start" else start.opcode.removesuffix("-start")
    attributes = {key: value for key, value in start.attributes.items() if key not in _OF_STARTS}
    return dataclasses.replace(done, opcode=opcode, operands=start.operands, attributes=attributes)


def _result_of(start: Instruction) -> str:
    """Returns the shape of an asynchronous op's result, which its start holds beside the operands."""
    arrays = arrays_of(start.shape)
    if start.opcode == "copy-start":
        results = arrays[:1]
    elif start.opcode == "all-reduce-start":
        results = arrays
    else:
        results = [each for each in arrays[len(start.operands) :] if each.sizes != "[]"] or arrays[-1:]
    return _spelled(results)


def _spelled(arrays: list[ArrayShape]) -> str:
    shapes = ", ".join("".join(array) for array in arrays)
    return shapes if len(arrays) == 1 else f"({shapes})"


def _respell(each: Instruction, devices: int) -> None:
    if each.opcode == "fusion" and "calls" in each.attributes:
        kept = {key: value for key, value in each.attributes.items() if key in _OF_CALLS}
        each.opcode, each.is_fusion, each.attributes = "call", True, {"to_apply": each.attributes["calls"], **kept}
    if (groups := each.attributes.get("replica_groups", "")) == "{}":
        each.attributes["replica_groups"] = f"[1,{devices}]<=[{devices}]"
    elif groups.startswith("mesh["):
        try:
            each.attributes["replica_groups"] = _numbered_groups(groups + each.attributes.pop("device_ids", ""))
        except (KeyError, ZeroDivisionError):
            raise HloError(f"the groups of %{each.name} do not fit their mesh in the HLO", each.line) from None


def _numbered_groups(groups: str) -> str:
    """Respells groups along the axes of a mesh, `mesh['x'=4,'y'=2] {'x'}`, as `[2,4]<=[4,2]T(1,0)`.

    Older parsers lack the first form, and newer converters make a mesh for it whose name clashes with the user's.
    """
    mesh = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", groups)}
    devices = math.prod(mesh.values())
    ends = dict(zip(reversed(mesh), itertools.accumulate(reversed(mesh.values()), operator.mul), strict=True))
    spans = []  # The strides between which each axis of the group, or each sub-axis such as 'x':(1)2, lies.
    for name, before, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", groups.rpartition("{")[2]):
        end = ends[name] // int(before or 1)
        spans.append((end // int(size or mesh[name]), end))
    pairs = list(itertools.pairwise(sorted({1, devices, *itertools.chain(*spans)}, reverse=True))) or [(1, 1)]
    inside = [at for low, high in spans for at, (major, minor) in enumerate(pairs) if low <= minor < major <= high]
    order = ",".join(map(str, [at for at in range(len(pairs)) if at not in inside] + inside))
    sizes, size = ",".join(str(major // minor) for major, minor in pairs), math.prod(high // low for low, high in spans)
    return f"[{devices // size},{size}]<=[{sizes}]T({order})"


def _by_type(each: Instruction) -> Iterator[Instruction]:
    """Yields an instruction, or for a sum across devices of arrays of several types, one sum for each type."""
    arrays = arrays_of(each.shape) if each.opcode in _SUMS else []
    dtypes = dict.fromkeys(array.dtype for array in arrays)
    if len(dtypes) < 2 or len(arrays) != len(each.operands):
        yield each
        return
    names = {}
    for dtype in dtypes:
        own = [at for at, array in enumerate(arrays) if array.dtype == dtype]
        shape, operands = _spelled([arrays[at] for at in own]), [each.operands[at] for at in own]
        part = dataclasses.replace(each, name=f"{each.name}.{dtype}", shape=shape, operands=operands)
        part.attributes, part.is_root, part.part_of = dict(each.attributes), False, each.name
        yield part
        for index, at in enumerate(own):
            names[at] = f"{part.name}.{index}" if len(own) > 1 else part.name
            if len(own) > 1:
                element = "".join(arrays[at])
                yield Instruction(names[at], element, "get-tuple-element", [part.name], {"index": str(index)})
    yield dataclasses.replace(each, opcode="tuple", operands=[names[at] for at in sorted(names)], attributes={})


def _with_one_precision(
    each: Instruction, shapes: dict[str, str], computations: dict[str, list[Instruction]]
) -> Iterator[Instruction]:
    """Yields an instruction, after conversions of its floating-point operands to the types of its results."""
    whole = each.part_of or each.name
    if each.operands and each.opcode not in _MAY_MIX_TYPES:
        given = [arrays_of(shapes[name]) for name in each.operands]
        wanted = [array.dtype for array in (given[0] if each.opcode == "compare" else arrays_of(each.shape))]
        for at, arrays in enumerate(given if wanted else ()):
            position = at - 1 if each.opcode == "scatter" and at > len(wanted) else at  # Its indices come between.
            dtype = wanted[position % len(wanted)]
            if len(arrays) == 1 and arrays[0].dtype != dtype and _FLOAT.match(dtype) and _FLOAT.match(arrays[0].dtype):
                name, shape = f"{each.name}.operand{at}", dtype + arrays[0].sizes
                yield Instruction(name, shape, "convert", [each.operands[at]], line=each.line, part_of=whole)
                each.operands = [*each.operands[:at], name, *each.operands[at + 1 :]]
        if each.opcode in _REDUCTIONS and (reducer := each.attributes.get("to_apply", "").lstrip("%")) in computations:
            each.attributes["to_apply"] = _reducer_for(reducer, wanted, computations)
    yield each


def _reducer_for(name: str, dtypes: list[str], computations: dict[str, list[Instruction]]) -> str:
    """Returns the name of a computation that reduces these types, and adds it if `name` reduces others."""
    root = next(each for each in computations[name] if each.is_root)
    own = [array.dtype for array in arrays_of(root.shape)]
    dtypes = dtypes[: len(own)]  # An all-reduce has one reducer for all its arrays.
    if len(own) != len(dtypes) or own == dtypes:
        return name
    body = []
    for at, (outer, inner) in enumerate(zip(2 * dtypes, 2 * own, strict=True)):
        body.append(Instruction(f"outer{at}", f"{outer}[]", "parameter", literal=str(at)))
        body.append(Instruction(f"inner{at}", f"{inner}[]", "convert", [f"outer{at}"]))
    body.append(Instruction("reduced", root.shape, "call", [each.name for each in body[1::2]], {"to_apply": name}))
    for at, (outer, inner) in enumerate(zip(dtypes, own, strict=True)):
        if len(own) > 1:
            body.append(Instruction(f"part{at}", f"{inner}[]", "get-tuple-element", ["reduced"], {"index": str(at)}))
        body.append(Instruction(f"result{at}", f"{outer}[]", "convert", [body[-1].name]))
    if len(own) > 1:
        shape = _spelled([ArrayShape(dtype, "[]", "") for dtype in dtypes])
        body.append(Instruction("results", shape, "tuple", [f"result{at}" for at in range(len(own))]))
    body[-1].is_root = True
    converted = ".".join([name, *dtypes])
    computations[converted] = [dataclasses.replace(each, line=root.line) for each in body]
    return converted

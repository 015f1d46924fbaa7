"""Puts back the ops that JAX wrote, where HLO spells them in another way: custom calls' results, CHLO and Shardy."""

import re
from collections.abc import Mapping, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy
from jaxlib.mlir.passmanager import PassManager

from smalti.framework.diagnostics import Collector
from smalti.framework.hlo import HloError
from smalti.framework.hlo.named_shardings import ENTER, LEAVE
from smalti.framework.hlo.text import STRING, unquoted
from smalti.framework.walking import walk

_CALL = "stablehlo.custom_call"
_FRONTEND = "mhlo.frontend_attributes"
_OF_SHARDY = re.compile(rf"xla\.sdy\.\w*(?:shardings?|axes)=({STRING})")
_SHARD_MAP = "xla.sdy.manual_computation_body"
_OF_SHARD_MAPS = {"in_shardings", "out_shardings", "manual_axes"}
_OF_CHLO = {"mhlo.topk": "chlo.top_k", "mhlo.ragged_dot": "chlo.ragged_dot"}


def restore_ops(module: ir.Module) -> None:
    """Gives each custom call its arrays as results, and not a tuple of them, and turns MHLO's ops back into CHLO's."""
    for op in list(walk(module)):
        if op.name == _CALL and op.results and isinstance(op.results[0].type, ir.TupleType):
            _flatten_results(op)
        elif op.name in _OF_CHLO:
            attributes = {own: value for own, value in _attributes(op).items() if own not in ("largest", "is_stable")}
            for own in {"ragged_dot_dimension_numbers", "precision_config"} & attributes.keys():
                attributes[own] = ir.Attribute.parse(_in_chlo(str(attributes[own])))
            _replace(op, _create(_OF_CHLO[op.name], op, op.operands, attributes).results)
    for op in reversed(list(walk(module))):
        if op.name in ("stablehlo.get_tuple_element", "stablehlo.tuple") and not list(op.result.uses):
            op.erase()


def _in_chlo(attribute: str) -> str:
    """Respells one of MHLO's attributes. Its ragged dot nests the numbers of a plain dot, and CHLO's does not."""
    return re.sub(r"dot_dimension_numbers = [#\w.]*<([^>]*)>", r"\1", attribute).replace("#mhlo", "#chlo")


def _attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    return {name: op.attributes[name] for name in op.attributes}


def _create(
    name: str,
    before: ir.Operation,
    operands: Sequence[ir.Value],
    attributes: Mapping[str, ir.Attribute],
    types: Sequence[ir.Type] | None = None,
    regions: int = 0,
) -> ir.Operation:
    """Inserts an op before another, with that one's location and, by default, its result types."""
    types = [result.type for result in before.results] if types is None else types
    place = {"loc": before.location, "ip": ir.InsertionPoint(before)}
    return ir.Operation.create(name, types, list(operands), dict(attributes), regions=regions, **place).operation


def _replace(op: ir.Operation, values: Sequence[ir.Value]) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def _flatten_results(call: ir.Operation) -> None:
    def leaves(kind: ir.Type) -> list[ir.Type]:
        if not isinstance(kind, ir.TupleType):
            return [kind]
        return [leaf for at in range(kind.num_types) for leaf in leaves(kind.get_type(at))]

    def rebuilt(kind: ir.Type) -> ir.Value:
        if not isinstance(kind, ir.TupleType):
            return next(results)
        parts = [rebuilt(kind.get_type(at)) for at in range(kind.num_types)]
        return _create("stablehlo.tuple", call, parts, {}, [kind]).result

    whole, attributes = call.results[0].type, _attributes(call)
    if len(leaves(whole)) == 1 and "output_operand_aliases" in attributes:
        aliases = str(attributes["output_operand_aliases"])
        attributes["output_operand_aliases"] = ir.Attribute.parse(
            aliases.replace("output_tuple_indices = [0]", "output_tuple_indices = []")
        )
    results = iter(_create(_CALL, call, call.operands, attributes, leaves(whole)).results)
    pending = [rebuilt(whole)]
    _replace(call, pending)
    while pending:
        made = pending.pop()
        for user in [use.owner.operation for use in made.uses]:
            if user.name == "stablehlo.get_tuple_element":
                part = made.owner.operands[user.attributes["index"].value]
                user.result.replace_all_uses_with(part)
                pending += [part] if isinstance(part.type, ir.TupleType) else []


def restore_shardings(module: ir.Module, text: str) -> None:
    """Turns the attributes and custom calls that carry Shardy's shardings through HLO back into Shardy's own."""
    if "xla.sdy.meshes" not in str(module.operation.attributes.get(_FRONTEND)):
        return
    collector = Collector()
    try:
        with collector.collecting(module.context):
            _import_shardy(module, text)
    except ir.MLIRError:
        raise HloError(f"cannot read the shardings in the HLO: {collector.diagnostics[0].message}") from None


def _import_shardy(module: ir.Module, text: str) -> None:
    # The pass crashes on an attribute that does not parse.
    ir.Attribute.parse(module.operation.attributes[_FRONTEND]["xla.sdy.meshes"].value)
    for attribute in set(_OF_SHARDY.findall(text)):
        ir.Attribute.parse(unquoted(attribute))
    PassManager.parse("builtin.module(xla-sdy-round-trip-import-shardy-attrs)").run(module.operation)
    functions = ir.SymbolTable(module.operation)
    bodies = []
    for op in list(walk(module)):
        if op.name == "func.call" and _SHARD_MAP in op.attributes["callee"].value:
            bodies.append(op)
        elif _target(op) == "Sharding" and "sdy.sharding" in op.attributes:
            (sharding,) = sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings
            _replace(op, _create("sdy.sharding_constraint", op, op.operands, {"sharding": sharding}).results)
    for call in bodies:
        _restore_shard_map(call, functions[call.attributes["callee"].value])
    PassManager.parse("builtin.module(symbol-dce)").run(module.operation)


def _target(op: ir.Operation | ir.Block) -> str | None:
    return op.attributes["call_target_name"].value if getattr(op, "name", "") == _CALL else None


def _restore_shard_map(call: ir.Operation, function: ir.OpView) -> None:
    """Makes a manual computation of a call, and of the custom calls around it that convert between shapes."""
    around = [*(value.owner for value in call.operands), *(use.owner for each in call.results for use in each.uses)]
    ends = {_target(op.operation): op.operation for op in around if not isinstance(op, ir.Block)}
    enter, leave = ends.get(ENTER), ends.get(LEAVE)
    attributes = dict.fromkeys(("in_shardings", "out_shardings"), sdy.TensorShardingPerValueAttr.get([]))
    for op in filter(None, (enter, leave)):
        stored = {each.name.removeprefix("xla.sdy."): each.attr.value for each in op.attributes[_FRONTEND]}
        attributes |= {key: ir.Attribute.parse(stored[key]) for key in stored.keys() & _OF_SHARD_MAPS}
    if "manual_axes" not in attributes:
        return
    last = leave or call
    manual = _create("sdy.manual_computation", last, enter.operands if enter else [], attributes, regions=1)
    # The body is moved out of a copy of the function, since Shardy checks the ops in it against the manual axes.
    copy = function.operation.clone(ip=False)
    body = copy.regions[0].blocks[0]
    body.append_to(manual.regions[0])
    end = body.operations[len(body.operations) - 1].operation
    _create("sdy.return", end, end.operands, {})
    end.erase()
    _replace(last, manual.results)
    for op in filter(None, (call if leave else None, enter)):
        op.erase()

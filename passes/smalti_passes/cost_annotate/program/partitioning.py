"""Partitions a copy of a program with Shardy, adjusted so that it makes the collectives that XLA would."""

import math
import re
from collections.abc import Mapping, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy
from jaxlib.mlir.passmanager import PassManager

from smalti.cost.annotations import argument_attributes, listed_attributes
from smalti.framework import PassError, walk
from smalti_passes.cost_annotate.program.graph import is_public
from smalti_passes.cost_annotate.program.sharding import Mesh, evenly, read_meshes, result_shardings

ORIGIN = "smalti.origin"
_PROPAGATE = "builtin.module(sdy-propagation-pipeline)"
# One pass has no name to be parsed by. The other gathers an unevenly split array at every call, which XLA has inlined.
_LEFT_OUT = re.compile("(sdy-save-module|sdy-update-non-divisible-input-output-shardings),")
_ADD_RESHARDS = "func.func(sdy-insert-explicit-reshards{enable-full-version=true})"
_ADD_COLLECTIVES = "func.func(sdy-reshard-to-collectives)"
# Makes a reduce-scatter of an all-reduce that is then sliced.
_MERGE_COLLECTIVES = "canonicalize{enable-patterns=sdy-collective region-simplify=disabled}"
# Shardy copies each constant, and what is made of it, for each use.
_MERGE_EQUAL = "cse"
_UNNUMBERED = "stablehlo.constant", "stablehlo.broadcast_in_dim", "stablehlo.iota"
_RESTATED = "stablehlo.broadcast_in_dim", "chlo.top_k", "chlo.ragged_dot"


class Partitioned:
    """A copy of a module in which every value has its sharding, with collectives where shardings differ.

    Attributes:
        has_collectives: False if Shardy could only propagate the shardings, and not insert the collectives.
    """

    def __init__(self, module: ir.Operation) -> None:
        self._originals = list(walk(module))
        try:
            self.module, self.has_collectives = _numbered_copy(module), True
            _propagate(self.module)
            _gather_before_slicing(self.module)
            _run(self.module, _ADD_RESHARDS, _ADD_COLLECTIVES, _MERGE_EQUAL)
            _merge_like_collectives(self.module)
            _run(self.module, _MERGE_COLLECTIVES)
        except ir.MLIRError:
            try:
                self.module, self.has_collectives = _numbered_copy(module), False
                _propagate(self.module)
            except ir.MLIRError as error:
                raise PassError(module, f"Shardy cannot propagate the program's shardings: {error}") from None

    def original(self, op: ir.Operation) -> ir.Operation | None:
        """Returns the op of the user's module that an op of the copy comes from.

        An op that Shardy added belongs to the op whose partial sums it adds up, or else to an op that it feeds.
        """
        backwards = op.name in ("sdy.all_reduce", "sdy.reduce_scatter")
        while ORIGIN not in op.attributes:
            near = [op.operands[0].owner] if backwards else [use.owner for each in op.results for use in each.uses]
            if not near or isinstance(near[0], ir.Block):
                return None
            op = near[0].operation
        return self._originals[op.attributes[ORIGIN].value]


def _numbered_copy(module: ir.Operation) -> ir.Operation:
    """Returns a copy of the module in which ops carry their index in the original."""
    copy, number = module.clone(ip=False).operation, ir.IntegerType.get_signless(64)
    for index, op in enumerate(list(walk(copy))):
        op = _adapt_to_xla(op) if op.name in _RESTATED else op
        if op.name not in _UNNUMBERED:
            op.attributes[ORIGIN] = ir.IntegerAttr.get(number, index)
    return copy


def _adapt_to_xla(op: ir.Operation) -> ir.Operation:
    """Rewrites or annotates an op so that Shardy treats it as XLA does, and returns the op.

    A broadcast that adds no elements becomes a reshape, which propagates shardings sooner. `top_k` and `ragged_dot` get
    the sharding rules that Shardy lacks.
    """
    shapes = [value.type.shape for value in (*op.operands, *op.results)]
    if op.name == "stablehlo.broadcast_in_dim":
        axes = list(op.attributes["broadcast_dimensions"])
        if not axes or math.prod(shapes[0]) != math.prod(shapes[1]) or axes != sorted(axes) or len(op.attributes) > 1:
            return op
        point = ir.InsertionPoint(op)
        reshape = ir.Operation.create(
            "stablehlo.reshape", [op.result.type], [op.operands[0]], loc=op.location, ip=point
        )
        op.result.replace_all_uses_with(reshape.result)
        op.erase()
        return reshape.operation
    if op.name == "chlo.top_k" and len(shapes[0]) < 16:
        batch = [chr(ord("k") + at) for at in range(len(shapes[0]) - 1)]
        factors, special = [[*batch, "i"], [*batch, "j"], [*batch, "j"]], "need_replication={j}"
    elif op.name == "chlo.ragged_dot" and list(map(len, shapes)) == [2, 3, 1, 2] and shapes[0][1] == shapes[1][1]:
        factors, special = [["i", "j"], ["k", "j", "l"], ["k"], ["i", "l"]], "reduction={j, k}"
    else:
        return op
    sizes = {
        name: size
        for names, shape in zip(factors, shapes, strict=True)
        for name, size in zip(names, shape, strict=True)
    }
    spelled = [f"[{', '.join(names)}]" for names in factors]
    count = len(op.operands)
    listed = ", ".join(f"{name}={size}" for name, size in sorted(sizes.items()))
    rule = f"({', '.join(spelled[:count])})->({', '.join(spelled[count:])}) {{{listed}}} {special}"
    op.attributes["sdy.sharding_rule"] = ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}, custom>")
    return op


def _propagate(module: ir.Operation) -> None:
    """Propagates shardings. Only the arguments and results of the whole program must be split evenly."""
    passes = str(PassManager.parse(_PROPAGATE)).removeprefix("builtin.module(").removesuffix(")")
    _run(module, _LEFT_OUT.sub("", passes))
    meshes = read_meshes(module)
    for op in module.regions[0].blocks[0].operations:
        if op.operation.name == "func.func" and is_public(op.operation):
            signature = op.attributes["function_type"].value
            _split_evenly(op.operation, "arg_attrs", signature.inputs, meshes)
            _split_evenly(op.operation, "res_attrs", signature.results, meshes)


def _split_evenly(function: ir.Operation, key: str, types: Sequence[ir.Type], meshes: Mapping[str, Mesh]) -> None:
    if entries := listed_attributes(function, key):
        for own, kind in zip(entries, types, strict=True):
            if "sdy.sharding" in own:
                own["sdy.sharding"] = evenly(own["sdy.sharding"], kind, meshes)
        function.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(own) for own in entries])


def _named(module: ir.Operation, *names: str) -> list[ir.Operation]:
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.walk(visit)
    return found


def _gather_before_slicing(module: ir.Operation) -> None:
    """Gathers each axis that a dynamic slice or a top-k cuts, as XLA does. Shardy would shard another."""
    for op in _named(module, "stablehlo.dynamic_slice", "chlo.top_k"):
        source, whole, part = op.operands[0], op.operands[0].type.shape, op.results[0].type.shape
        if (own := _sharding_of(source)) is None:
            continue
        old = sdy.TensorShardingAttr(own)
        nothing = sdy.DimensionShardingAttr.get([], True)
        new = [each if a == b else nothing for each, a, b in zip(old.dimension_shardings, whole, part, strict=True)]
        if new != list(old.dimension_shardings):
            attributes = {"sharding": sdy.TensorShardingAttr.get(old.mesh_or_ref, new)}
            point = ir.InsertionPoint(op)
            op.operands[0] = ir.Operation.create(
                "sdy.reshard", [source.type], [source], attributes, loc=op.location, ip=point
            ).result


def _sharding_of(value: ir.Value) -> ir.Attribute | None:
    if not isinstance(value.owner, ir.Block):
        return result_shardings(value.owner.operation)[ir.OpResult(value).result_number]
    parent, number = value.owner.owner.operation, ir.BlockArgument(value).arg_number
    if parent.name == "func.func":
        return argument_attributes(parent)[number].get("sdy.sharding")
    return result_shardings(parent)[number] if parent.name == "stablehlo.while" else None


def _run(module: ir.Operation, *passes: str) -> None:
    manager = PassManager.parse(f"builtin.module({', '.join(passes)})")
    manager.enable_verifier(False)  # It would take twice as long as the passes.
    # Shardy warns of each custom call that it has no rule for, which XLA does not show either.
    with module.context.attach_diagnostic_handler(lambda found: found.severity != ir.DiagnosticSeverity.ERROR):
        manager.run(module)


def _merge_like_collectives(module: ir.Operation) -> None:
    """Merges equal collectives, since XLA gathers an array once for all its users."""
    seen: dict[object, ir.Operation] = {}
    for op in _named(module, "stablehlo.add", "sdy.all_gather", "sdy.all_to_all", "sdy.collective_permute"):
        if op.name == "stablehlo.add":
            _add_before_reducing(op)
            continue
        first = seen.setdefault((op.name, op.operands[0], op.attributes["out_sharding"], op.block), op)
        if first is not op:
            op.result.replace_all_uses_with(first.result)
            op.erase()


def _add_before_reducing(add: ir.Operation) -> None:
    """Rewrites `all_reduce(a) + all_reduce(b)` as `all_reduce(a + b)`, as XLA does.

    This is common in the gradient of an array that feeds several matmuls.
    """
    sources = [operand.owner.operation for operand in add.operands if not isinstance(operand.owner, ir.Block)]
    if sum(op.name == "sdy.all_reduce" and len(list(op.result.uses)) == 1 for op in sources) < 2:
        return
    first, second = sources
    if first.attributes["reduction_axes"] == second.attributes["reduction_axes"]:
        add.operands[0], add.operands[1] = first.operands[0], second.operands[0]
        add.result.replace_all_uses_with(first.result)
        first.operands[0] = add.result
        first.move_after(add)
        second.erase()

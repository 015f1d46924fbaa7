"""The estimate of a whole StableHLO module."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator

from jaxlib.mlir import ir

from smalti.cost import Cost, Estimate, KernelCost, LineCost, Unknown, write_cost
from smalti.cost.annotations import OP_COST, VALUE, argument_attributes
from smalti.framework import PassError, walk
from smalti.mosaic.custom_call import kernel_calls
from smalti.mosaic.kernel import functions_of
from smalti_passes.cost_annotate.findings import Findings
from smalti_passes.cost_annotate.kernel import warn_about_memory
from smalti_passes.cost_annotate.options import KernelOptions
from smalti_passes.cost_annotate.program import sharding
from smalti_passes.cost_annotate.program.blocks import Blocks
from smalti_passes.cost_annotate.program.counts import Kind
from smalti_passes.cost_annotate.program.dead_code import remove_dead_code
from smalti_passes.cost_annotate.program.folding import NoValue, read_dense
from smalti_passes.cost_annotate.program.graph import Block, Graph, Node, Value
from smalti_passes.cost_annotate.program.kernels import Kernels
from smalti_passes.cost_annotate.program.machines import Machine
from smalti_passes.cost_annotate.program.memory import peak_bytes
from smalti_passes.cost_annotate.program.runs import Call, Runs, Tally
from smalti_passes.cost_annotate.program.values import FLOATS, INTEGERS, Known

_DONATED = "jax.buffer_donor", "tf.aliasing_output"
_MISSING = "the collectives that the partitioner will add are missing; those of a shard_map are counted"
_PREDICTED = (
    "the partitioner's collectives are those that Shardy puts between ops; XLA may choose others, and those that it"
    " adds within an op, such as a convolution's halos, are missing"
)
_Term = tuple[Node, Cost, int]


def entry_function(module: ir.Operation, name: str | None) -> ir.Operation:
    """The function of that name, or else `main`, or else the first public one."""
    functions = functions_of(module)
    if name is None:
        public = [key for key, op in functions.items() if "private" not in str(op.attributes.get("sym_visibility"))]
        name = "main" if "main" in functions else next(iter([*public, *functions]), None)
    if name is None:
        raise PassError(module, "the module has no function to cost")
    if name not in functions:
        raise PassError(module, f"the module has no function @{name}; its functions are {', '.join(functions)}")
    if len(functions[name].regions[0].blocks) > 1:
        raise PassError(functions[name], "the function has several blocks, and costs need structured control flow")
    return functions[name]


def estimate_program(
    module: ir.Operation,
    machine: Machine,
    findings: Findings,
    entry: str | None,
    only: str | None,
    annotate_ops: bool,
    kernel_options: KernelOptions | None,
) -> Estimate:
    meshes = sharding.read_meshes(module)
    devices = max([_devices(module), *(math.prod(mesh.values()) for mesh in meshes.values())])
    partitioned = sharding.Partitioned(module) if devices > 1 and meshes else None
    attributes = argument_attributes(entry_function(module, entry))
    function = entry_function(partitioned.module if partitioned else module, entry)
    graph = Graph(function, meshes, only)
    remove_dead_code(graph.main, graph.focus)
    block = graph.main if only is None else graph.focus
    if block is None:
        raise PassError(module, f"the program does not call a function @{only}")

    blocks = Blocks(machine)
    runs = Runs(blocks, Kernels(kernel_options, findings), findings)
    arguments = list(zip(graph.main.arguments, attributes, strict=True))
    tally = runs.tally(block, dict(_known_arguments(function, arguments)), devices)
    terms = list(_terms(tally, blocks))
    _list_unknowns(block, tally, blocks, findings)
    kernels = _kernels(block, tally, findings, module, partitioned)
    if annotate_ops:
        _annotate(module, terms, partitioned)

    held = [value for value, given in arguments if not any(key in given for key in _DONATED)]
    peak = peak_bytes(block, blocks.fused, held if only is None else ())
    if peak > machine.hbm_bytes:
        findings.note(
            f"about {peak / 1e9:.1f} GB are live at once, and a {machine.name} has {machine.hbm_bytes / 1e9:.1f}"
        )
    costs = [(blocks.cost(key), times) for key, times in tally.items() if isinstance(key, Block)]
    products = collections.Counter(kernels=sum(kernel.bytes_accessed * kernel.calls for kernel in kernels))
    unfused_bytes = products["kernels"] + sum(cost.unfused_bytes * times for cost, times in costs)
    for cost, times in costs:
        products.update({key: size * times for key, size in cost.product_bytes.items()})
    per_device = devices > 1 and _describe_sharding(block, blocks, devices, partitioned, findings)
    return Estimate.of(
        Cost.total((runs.cost_of(key), times) for key, times in tally.items()),
        name=(module if "sym_name" in module.attributes else function).attributes["sym_name"].value,
        target=machine.name,
        peaks=machine.peaks,
        unfused_bytes=unfused_bytes,
        peak_hbm_bytes=peak,
        unfused_peak_bytes=peak_bytes(block, blocks.unfused, between_ops=True),
        product_bytes=dict(+products),
        devices=devices,
        per_device=per_device,
        kernels=kernels,
        lines=_by_line(terms),
    )


def _devices(module: ir.Operation) -> int:
    names = "mhlo.num_partitions", "mhlo.num_replicas"
    return math.prod(module.attributes[name].value for name in names if name in module.attributes)


def _known_arguments(
    function: ir.Operation, arguments: list[tuple[Value, dict[str, ir.Attribute]]]
) -> Iterator[tuple[Value, Known]]:
    for (value, attributes), argument in zip(arguments, function.regions[0].blocks[0].arguments, strict=True):
        if (given := attributes.get(VALUE)) is None:
            continue
        if not isinstance(given, ir.DenseElementsAttr) or given.type != argument.type:
            raise PassError(function, f"{VALUE} of argument {argument.arg_number} must be dense<...> : {argument.type}")
        try:
            array = read_dense(given, value.type)
        except NoValue:
            continue
        yield value, Known(array, INTEGERS if array.dtype.kind in "iub" else FLOATS)


def _terms(tally: Tally, blocks: Blocks) -> Iterator[_Term]:
    for key, times in tally.items():
        if isinstance(key, Block):
            yield from ((node, cost, times) for node, cost in blocks.cost(key).nodes)
        elif key.cost and times:
            yield key.node, key.cost, times


def _list_unknowns(main: Block, tally: Tally, blocks: Blocks, findings: Findings) -> None:
    """Of every branch, since one that is cheap as far as is known may be the dearest."""
    unread = {key.node for key in tally if isinstance(key, Call) and key.cost is None}
    for node in main.walk():
        if node.name == "annotate_device_placement" and "host" in str(node.attribute("mhlo.frontend_attributes")):
            findings.note("copies to and from host memory take no time here, and what is kept there counts as HBM")
        if node in unread:
            kind, key = "custom call", str(getattr(node.attribute("kernel_name"), "value", node.name))
            message = f"the kernel {key!r} is not for this target's TensorCores, and counts as nothing"
        elif blocks.counts(node).unknown:
            kind, key = "custom call" if node.op.name == "stablehlo.custom_call" else "op", node.name
            message = f"the {kind} {key!r} has an unknown cost, and counts as reading and writing its arrays"
        else:
            continue
        file, line, _ = node.source
        findings.unknown(node.location, Unknown(kind=kind, key=key, message=message, file=file, line=line))


def _kernels(
    main: Block, tally: Tally, findings: Findings, module: ir.Operation, partitioned: sharding.Partitioned | None
) -> tuple[KernelCost, ...]:
    order = {node: position for position, node in enumerate(main.walk())}
    calls = sorted((key for key in tally if isinstance(key, Call)), key=lambda call: order[call.node])
    positions = {op: position for position, op in enumerate(kernel_calls(module) if calls else ())}
    merged: dict[object, KernelCost] = {}
    warned = set()
    for call in calls:
        if (cost := call.cost) is None:
            continue
        key = call.node.op, call.node.source, call.identity
        times = tally[call] + (merged[key].calls if key in merged else 0)
        position = positions[partitioned.original(call.node.op) if partitioned else call.node.op]
        merged[key] = dataclasses.replace(cost, calls=times, position=position)
        if (cost.name, cost.vmem_bytes) not in warned:
            warned.add((cost.name, cost.vmem_bytes))
            warn_about_memory(call.node.location, cost)
        if tally[call]:
            findings.add(call.node.location, cost)
    return tuple(merged.values())


def _annotate(module: ir.Operation, terms: Iterable[_Term], partitioned: sharding.Partitioned | None) -> None:
    by_op = collections.defaultdict(list)
    for node, cost, times in terms:
        by_op[partitioned.original(node.op) if partitioned else node.op].append((cost, times))
    for op in walk(module):
        if op in by_op or OP_COST in op.attributes:
            write_cost(op, Cost.total(by_op[op]))


def _by_line(terms: Iterable[_Term]) -> tuple[LineCost, ...]:
    grouped = collections.defaultdict(list)
    for term in terms:
        grouped[term[0].own_source[:2]].append(term)
    lines = [
        LineCost.of(
            Cost.total(term[1:] for term in group),
            file=file,
            line=line,
            ops=tuple(dict.fromkeys(node.name for node, _, _ in group)),
        )
        for (file, line), group in grouped.items()
    ]
    return tuple(sorted(lines, key=lambda line: -line.seconds))


def _describe_sharding(
    main: Block, blocks: Blocks, devices: int, partitioned: sharding.Partitioned | None, findings: Findings
) -> bool:
    """Says which devices the figures are for and what they lack, and returns whether they are for one."""
    nodes = list(main.walk())
    if not partitioned and not any(blocks.counts(node).transfer for node in nodes):
        findings.note(f"the figures are for all {devices} devices together, without the partitioner's collectives")
        return False
    findings.note(f"the figures are for one of {devices} devices")
    if any(value.axes for node in nodes if _is_work(node, blocks) for value in (*node.operands, *node.results)):
        findings.note(_PREDICTED if partitioned and partitioned.has_collectives else _MISSING)
    return True


def _is_work(node: Node, blocks: Blocks) -> bool:
    return node.name == "sdy.reshard" or (blocks.counts(node).kind is not Kind.ALIAS and not node.steers)

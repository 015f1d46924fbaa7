"""Reads a module into the program that one device runs. Nothing here depends on the speed of the device."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

from jaxlib.mlir import ir

from smalti.cost.annotations import VALUE, argument_attributes
from smalti.framework import PassError, hlo
from smalti.mosaic.kernel import functions_of
from smalti.targets import Target
from smalti.targets.constants import Constants
from smalti_passes.cost_annotate.program import sharding
from smalti_passes.cost_annotate.program.compiled import CompiledGraph
from smalti_passes.cost_annotate.program.copies import copy_shared_results
from smalti_passes.cost_annotate.program.count_rules import count
from smalti_passes.cost_annotate.program.counts import OpCounts
from smalti_passes.cost_annotate.program.dead_code import remove_dead_code
from smalti_passes.cost_annotate.program.folding import NoValue, read_dense
from smalti_passes.cost_annotate.program.fusion import Fused, fuse
from smalti_passes.cost_annotate.program.given_fusions import given_fusions
from smalti_passes.cost_annotate.program.given_layouts import GivenLayouts
from smalti_passes.cost_annotate.program.graph import HloBlock, HloNode, HloValue, is_public
from smalti_passes.cost_annotate.program.host_memory import move_to_hosts
from smalti_passes.cost_annotate.program.implicit_collectives import add_exchanges
from smalti_passes.cost_annotate.program.inlining import GraphBuilder
from smalti_passes.cost_annotate.program.layouts import assign_layouts
from smalti_passes.cost_annotate.program.matmuls import SCALED_DOT
from smalti_passes.cost_annotate.program.partitioning import Partitioned
from smalti_passes.cost_annotate.program.repeats import merge_repeats
from smalti_passes.cost_annotate.program.values import FLOATS, INTEGERS, KnownArray

AS_WRITTEN = "smalti.as_written"
"""The attribute of a module whose repeated ops all count, as in JAX's roofline."""
_DONATED = "jax.buffer_donor", "tf.aliasing_output"


@dataclasses.dataclass(eq=False)
class HloProgram:
    """The program of one device. `fused(block)` returns the fusions of a block.

    Attributes:
        nodes: The nodes of `main` and of all its regions.
        names: The names of its arguments in the user's function.
        held: The arguments that the caller keeps, because they are not donated.
        known: The arguments whose values were given.
        is_tiled: Whether arrays are stored in tiles, as on a TPU.
        constants: Those of its chip, whose thresholds decide its fusions.
        compiled: Its graph, if XLA has optimised it. It then keeps XLA's fusions, layouts and order.
    """

    name: str
    main: HloBlock
    nodes: list[HloNode]
    devices: int
    partitioned: Partitioned | None
    names: Mapping[HloValue, str]
    held: frozenset[HloValue]
    known: Mapping[HloValue, KnownArray]
    is_tiled: bool
    constants: Constants
    compiled: CompiledGraph | None = None

    def __post_init__(self) -> None:
        self.fused = functools.cache(self._fuse)

    def _fuse(self, block: HloBlock) -> Fused:
        if self.compiled:
            return given_fusions(block, self.compiled)
        return fuse(block, self.is_tiled, self.constants, self.held)

    def original(self, node: HloNode) -> ir.Operation | None:
        """Returns the node's op in the user's module."""
        return self.partitioned.original(node.op) if self.partitioned else node.op


def read_program(module: ir.Operation, entry: str | None, only: str | None, tpu: Target | None) -> HloProgram:
    """Partitions and inlines the function `entry`, removes repeats and dead code, and counts each op's work.

    With `only`, the program is just the last call of that function. Arrays get tiled layouts only on a `tpu`.
    """
    is_tiled = tpu is not None
    constants = tpu.constants if tpu else Constants()
    meshes = sharding.read_meshes(module)
    devices = max([_devices(module), *(math.prod(mesh.values()) for mesh in meshes.values())])
    given = entry_function(module, entry)
    compiled = CompiledGraph(given, devices) if hlo.COMPILED_FOR in module.attributes else None
    partitioned = Partitioned(module) if devices > 1 and meshes and not compiled else None
    function = entry_function(partitioned.module, entry) if partitioned else given
    graph = compiled or GraphBuilder(function, meshes, only, whole=() if is_tiled else (SCALED_DOT,))
    if not compiled:
        if only is None and AS_WRITTEN not in module.attributes:
            merge_repeats(graph.main)
        remove_dead_code(graph.main, graph.focus)
    if (main := graph.main if only is None else graph.focus) is None:
        raise PassError(module, f"the program does not call a function @{only}")
    by_op: dict[tuple[ir.Operation, int], OpCounts] = {}
    for node in main.walk():
        key = node.op, id(node.site.mesh)
        node.counts = by_op.get(key) or by_op.setdefault(key, count(node))
    if partitioned:
        add_exchanges(main, meshes)
    if compiled:
        compiled.leave_hbm()
    nodes = list(main.walk())
    attributes = dict(zip(graph.main.arguments, argument_attributes(given), strict=True))
    move_to_hosts(nodes, [value for value, own in attributes.items() if "host" in str(own.get("mhlo.memory_kind"))])
    held = frozenset(value for value, own in attributes.items() if only is None and own.keys().isdisjoint(_DONATED))
    if only is None and not compiled:
        if tpu:
            assign_layouts(main, meshes, GivenLayouts(given, attributes, tpu.sublanes), constants)
        copy_shared_results(main, held, given, constants)
        nodes = list(main.walk())
    arguments = dict(zip(attributes, given.regions[0].blocks[0].arguments, strict=True))
    return HloProgram(
        name=(module if "sym_name" in module.attributes else given).attributes["sym_name"].value,
        main=main,
        nodes=nodes,
        devices=devices,
        partitioned=partitioned,
        names={value: getattr(own.location, "name_str", f"%arg{own.arg_number}") for value, own in arguments.items()},
        held=held,
        known=dict(_known(given, arguments, attributes)),
        is_tiled=is_tiled,
        constants=constants,
        compiled=compiled,
    )


def entry_function(module: ir.Operation, name: str | None) -> ir.Operation:
    """Returns the function of that name, or else `main`, or else the first public one."""
    functions = functions_of(module)
    if name is None:
        public = [key for key, op in functions.items() if is_public(op)]
        name = "main" if "main" in functions else next(iter([*public, *functions]), None)
    if name is None:
        raise PassError(module, "the module has no function to cost")
    if name not in functions:
        raise PassError(module, f"the module has no function @{name}; its functions are {', '.join(functions)}")
    if len(functions[name].regions[0].blocks) > 1:
        raise PassError(functions[name], "the function has several blocks, and costs need structured control flow")
    return functions[name]


def _devices(module: ir.Operation) -> int:
    names = "mhlo.num_partitions", "mhlo.num_replicas"
    return math.prod(module.attributes[name].value for name in names if name in module.attributes)


def _known(
    function: ir.Operation,
    arguments: Mapping[HloValue, ir.BlockArgument],
    attributes: Mapping[HloValue, Mapping[str, ir.Attribute]],
) -> Iterator[tuple[HloValue, KnownArray]]:
    """Yields the arguments whose values are stored in their attributes."""
    for value, argument in arguments.items():
        if (given := attributes[value].get(VALUE)) is None:
            continue
        if not isinstance(given, ir.DenseElementsAttr) or given.type != argument.type:
            raise PassError(function, f"{VALUE} of argument {argument.arg_number} must be dense<...> : {argument.type}")
        try:
            array = read_dense(given, value.type)
        except NoValue:
            continue
        dependencies = INTEGERS if array.dtype.kind in "iub" else FLOATS
        yield value, KnownArray(array, 0 if "jax.const" in attributes[value] else dependencies)

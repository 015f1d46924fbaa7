"""Reads and writes Mosaic kernels as they are stored in StableHLO's `tpu_custom_call`s. Does not import JAX."""

import base64
import contextlib
import dataclasses
import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from smalti.framework import PassError
from smalti.framework.dialects import admit_declared, load_dialects
from smalti.layout import LOWERED
from smalti.mosaic.cores import sparse_core_functions
from smalti.mosaic.operand_types import is_retyped, retype_call, retype_refs

__all__ = [
    "StoredKernel",
    "backend_config",
    "copy_module",
    "cost_estimate_fields",
    "deserialize",
    "is_lowered",
    "is_sparse_core",
    "kernel_calls",
    "kernel_in",
    "read_kernel",
    "read_kernels",
    "serialize",
    "write_kernel",
]

_COUNTS = ("flops", "transcendentals", "bytes_accessed")
_VERSION = "stable_mosaic.version"
_OLDEST_WRITTEN = 11  # What `jax.export` writes in JAX 0.10.2. Older versions lack ops that the lowering emits.


@dataclasses.dataclass(frozen=True)
class StoredKernel:
    """One `tpu_custom_call`, decoded."""

    name: str
    module: ir.Module
    config: dict[str, Any] = dataclasses.field(repr=False)
    """The call's backend configuration, which holds the compiler parameters, without the kernel's body."""
    call: ir.Operation = dataclasses.field(repr=False)
    version: int | None = None
    """The `mosaic-serde` version in which the module was stored, if it was serialised."""
    owner: ir.Module | None = dataclasses.field(default=None, repr=False)
    """The module that holds `call`. An op does not keep its module alive, and to use one that was freed crashes."""

    @property
    def vmem_limit_bytes(self) -> int | None:
        scopes = self.config.get("scoped_memory_configs", ())
        return next((int(scope["size"]) for scope in scopes if int(scope.get("memory_space", 0)) == 1), None)

    @property
    def flags(self) -> dict[str, object]:
        """XLA's flags from the kernel's `CompilerParams`, by name."""
        stored = self.config.get("flag_configs", ())
        return {flag["flag_type"]: value for flag in stored for value in flag["value"].values()}

    @property
    def cost_estimate(self) -> dict[str, int] | None:
        estimate = self.config["custom_call_config"].get("cost_estimate")
        return None if estimate is None else {name: int(count) for name, count in estimate.items()}


def cost_estimate_fields(estimate: object) -> dict[str, int]:
    """Converts a mapping, a `pl.CostEstimate` or a smalti cost to the fields that a call stores."""
    if not isinstance(estimate, Mapping):
        names = (*_COUNTS, "remote_bytes_transferred")
        estimate = {name: getattr(estimate, name) for name in names if hasattr(estimate, name)}
    if missing := [name for name in _COUNTS if name not in estimate]:
        raise ValueError(f"the cost estimate lacks {', '.join(missing)}")
    return {name: round(estimate.get(name, 0)) for name in (*_COUNTS, "remote_bytes_transferred")}


def kernel_calls(root: ir.Operation | ir.Module) -> list[ir.Operation]:
    """Returns the `tpu_custom_call`s under `root`, in order."""
    calls = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == "tpu_custom_call":
            calls.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return calls


def backend_config(call: ir.Operation) -> dict[str, Any]:
    """Returns the call's parsed JSON. Raises `ValueError` unless it holds a kernel."""
    stored = call.attributes.get("backend_config")
    if not isinstance(stored, ir.StringAttr):
        raise ValueError("it has no backend_config string")
    try:
        config = json.loads(stored.value_bytes)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its backend_config is not JSON: {error}") from None
    match config:
        case {"custom_call_config": {"body": str()}}:
            return config
    raise ValueError("its backend_config has no custom_call_config.body")


def read_kernel(call: ir.Operation) -> StoredKernel:
    """Decodes the call's kernel into the call's context. Raises `ValueError` if that cannot be done."""
    config = backend_config(call)
    fields = config["custom_call_config"]
    try:
        body, locations = (base64.b64decode(fields.pop(key, ""), validate=True) for key in ("body", "debug_locations"))
    except (ValueError, TypeError):
        raise ValueError("its body is not base64") from None
    load_dialects(call.context)  # JAX's contexts have the tpu dialect only once Pallas has lowered a kernel in them.
    admit_declared(call.context)
    module, version = deserialize(body, call.context, locations)
    names = (
        op.attributes[key]
        for op, key in ((call, "kernel_name"), (module.operation, "sym_name"))
        if key in op.attributes
    )
    return StoredKernel(next((ir.StringAttr(name).value for name in names), "kernel"), module, config, call, version)


def kernel_in(call: ir.Operation) -> StoredKernel:
    """Decodes the call's kernel for a pass, which gets a `PassError` if that cannot be done."""
    try:
        return read_kernel(call)
    except ValueError as error:
        raise PassError(call, f"cannot read the kernel: {error}") from None


def read_kernels(module: ir.Module) -> list[StoredKernel]:
    """Decodes each of the module's kernels, in order. They keep the module alive."""
    return [dataclasses.replace(read_kernel(call), owner=module) for call in kernel_calls(module)]


def write_kernel(kernel: StoredKernel) -> None:
    """Stores the kernel's module in its call again. A lowered one skips the layout passes.

    It keeps its version, unless that is older than any that a supported JAX writes.
    """
    version = kernel.version and max(kernel.version, _OLDEST_WRITTEN)
    fields = kernel.config["custom_call_config"] | {"serialization_format": 1}
    if is_lowered(kernel.module):
        fields.pop("needs_layout_passes", None)
        retype_refs(kernel.module)
    if is_retyped(kernel.module):
        retype_call(kernel.call)
    fields["body"] = base64.b64encode(serialize(kernel.module, version)).decode()
    text = json.dumps(kernel.config | {"custom_call_config": fields})
    kernel.call.attributes["backend_config"] = ir.StringAttr.get(text, kernel.call.context)


def deserialize(body: bytes, context: ir.Context, locations: bytes | None = None) -> tuple[ir.Module, int | None]:
    """Returns a stored module upgraded to this jaxlib's dialect, and the version that it was stored in.

    `locations` are the source locations, where JAX has stored them beside the body.
    """
    version = None
    try:
        with _any_dialect(context):
            module = ir.Module.parse(body, context)
            if locations:
                _restore_locations(module, ir.Module.parse(locations, context))
            if _VERSION in module.operation.attributes:
                version = ir.IntegerAttr(module.operation.attributes[_VERSION]).value
                if version < _OLDEST_WRITTEN:
                    module.operation.walk(_upgrade_wait)
                _run_serde(module.operation, "serialize=false")
                del module.operation.attributes[_VERSION]
    except ir.MLIRError as error:
        raise ValueError(f"its body is not a Mosaic module that this jaxlib can read: {_reason(error)}") from None
    return module, version


def serialize(module: ir.Module, version: int | None = None) -> bytes:
    """Returns the module as Google's compiler reads it, with its locations. The default version is jaxlib's newest."""
    with module.context, _any_dialect(module.context):
        copy = module.operation.clone(ip=False)
        try:
            _run_serde(copy, "serialize=true" if version is None else f"serialize=true target-version={version}")
        except ir.MLIRError as error:
            raise ValueError(f"the kernel cannot be serialised in version {version}: {_reason(error)}") from None
        stream = io.BytesIO()
        copy.write_bytecode(stream, desired_version=0)
    return stream.getvalue()


def copy_module(module: ir.Module, context: ir.Context | None = None) -> ir.Module:
    """Copies a module with its source locations, into `context` if one is given."""
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    admit_declared(context or module.context)
    return ir.Module.parse(stream.getvalue(), context or module.context)


def is_lowered(module: ir.Module) -> bool:
    """Returns whether `apply-vector-layout` has run."""
    return any(LOWERED in op.attributes for op in module.body.operations)


def is_sparse_core(module: "ir.Module | ir.Operation") -> bool:
    """Returns whether any of the kernel runs on a SparseCore."""
    return bool(sparse_core_functions(module.operation))


def _upgrade_wait(op: ir.Operation) -> ir.WalkResult:
    """Rewrites the first form of a DMA wait, which jaxlib no longer reads. Only the size of its one ref matters."""
    if op.name == "stable_mosaic.tpu.wait_dma" and len(op.operands) == 2:
        semaphore, ref = op.operands
        ir.Operation.create(f"{op.name}2", [], [semaphore, ref, ref], loc=op.location, ip=ir.InsertionPoint(op))
        op.erase()
    return ir.WalkResult.ADVANCE


def _restore_locations(module: ir.Module, holder: ir.Module) -> None:
    """Gives the module the locations that `holder` lists: each op's, and then its blocks' arguments'."""
    places: list[ir.Operation | ir.BlockArgument] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        places.extend([op, *(argument for region in op.regions for block in region for argument in block.arguments)])
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    # The bindings cannot take a location out of an array attribute. In the text each has an alias, to put on an op.
    text = holder.operation.get_asm(enable_debug_info=True)
    aliases, listed = re.findall(r"^#loc.*\n?", text, re.M), re.search(r"^module.*tpu\.locs = \[(.*)\]", text, re.M)
    carriers = [f"module {{}} loc({alias})\n" for alias in listed[1].split(", ")] if listed else []
    stored = ir.Module.parse("".join([*aliases, "module {", *carriers, "}"]), module.context).body.operations
    if len(stored) != len(places):
        raise ValueError(f"it has {len(stored)} debug_locations for {len(places)} ops and arguments")
    for place, carrier in zip(places, stored, strict=True):
        if isinstance(place, ir.Operation):
            place.location = carrier.location
        else:
            place.set_location(carrier.location)


def _run_serde(op: ir.Operation, options: str) -> None:
    PassManager.parse(f"builtin.module(mosaic-serde{{{options}}})", op.context).run(op)


def _reason(error: ir.MLIRError) -> str:
    return error.error_diagnostics[0].message if error.error_diagnostics else error.message


@contextlib.contextmanager
def _any_dialect(context: ir.Context) -> Iterator[None]:
    """Allows unregistered dialects for a while, since serialised ops belong to `stable_mosaic`."""
    allowed, context.allow_unregistered_dialects = context.allow_unregistered_dialects, True
    try:
        yield
    finally:
        context.allow_unregistered_dialects = allowed

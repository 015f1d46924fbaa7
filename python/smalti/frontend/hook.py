"""`smalti.hook`: runs a pipeline on each kernel, as JAX lowers it for a TPU."""

import contextlib
import dataclasses
import functools
import itertools
import numbers
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import TracebackType

from jaxlib.mlir import ir

import smalti.pallas  # noqa: F401
from smalti.compat.as_chip.tpu_info import ambient_device_kind, ambient_target
from smalti.compat.interception import Interceptor, KernelCall, current, intercept
from smalti.compat.tags import tag_if_tracing
from smalti.cost import KernelCost, read_estimate
from smalti.framework import CompileError, Diagnostic, Pass, Pipeline, PrintIR
from smalti.framework.options import format_value
from smalti.layout import OVERRUNS
from smalti.mosaic.call_site import CallSite, Shape, for_call
from smalti.mosaic.cores import has_tensor_core_part
from smalti.mosaic.custom_call import copy_module, cost_estimate_fields, is_lowered, is_sparse_core
from smalti.mosaic.kernel import kernels_of
from smalti.mosaic.pipelines import LEGALIZING, split_off_lowering, with_any_dmas, with_legalizing
from smalti.targets import TARGETS, Target, get_target
from smalti.targets.flags import environment_flags, with_flags

__all__ = ["CompiledKernel", "Hook", "hook", "kernel_cost", "run_pipeline", "site_of"]

_EMPTY_SLICE = "Non-positive constant for dynamic size"
"""What the dialect says of a DMA of no rows, which is allowed, when it cannot fold the size into the type."""


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    """One kernel that has gone through a hook, as the hook's callback gets it."""

    name: str
    target: Target
    original: ir.Module
    """The kernel as Pallas made it."""
    module: ir.Module
    """The kernel as XLA gets it."""
    cost: KernelCost | None
    """Its cost after the pipeline, or None if the cost model cannot read the kernel."""
    diagnostics: Sequence[Diagnostic]
    """The pipeline's warnings and remarks."""


Callback = Callable[[CompiledKernel], object]


@dataclasses.dataclass(frozen=True)
class Hook(Interceptor):
    """Runs a pipeline on each kernel that JAX lowers for a TPU. It asks for JAX's device only then."""

    pipeline: Pipeline = dataclasses.field(default_factory=lambda: Pipeline.parse(LEGALIZING))
    """The passes to run first. `legalize-mosaic` is added, unless they have it or `apply-vector-layout`."""
    callbacks: tuple[Callback, ...] = ()
    dump_to: Path | None = None
    cache_key: object = None
    """Unique to a hook that watches kernels, which it would not see if JAX served them from another hook's cache."""
    follows_device: bool = False
    """Whether no target was named, so that `target` holds only where JAX has no TPU."""
    warned_of: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "pipeline", with_legalizing(self.pipeline))

    @property
    def chip(self) -> Target:
        return (self.follows_device and ambient_target()) or self.target

    @property
    def answers_as_chip(self) -> bool:
        return not (_unknown_tpu() or (self.follows_device and ambient_target()))

    @property
    def adds_to_pallas(self) -> bool:
        return not _unknown_tpu()

    def skips_kernels(self) -> bool:
        kind = _unknown_tpu()
        if kind and kind not in self.warned_of:
            self.warned_of.add(kind)
            known = f"it knows {', '.join(TARGETS)}, and smalti.targets.register_target adds others"
            warnings.warn(f"smalti does not know the {kind}, so its hook changes no kernel: {known}", stacklevel=1)
        return kind is not None

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        chip = with_flags(self.chip, environment_flags() | call.flags)
        if is_sparse_core(call.module):
            return self._lower_for_sparse_core(call, chip)
        if (ambient := ambient_target()) and ambient.device_kind != chip.device_kind:
            message = f"{call.name} is lowered for the hook's {chip.name}, but JAX's device is a {ambient.name}"
            warnings.warn(message, stacklevel=1)
        estimate, cost = call.config.cost_estimate, None
        needs_estimate = estimate is None and not call.has_symbolic_shapes
        needs_cost = needs_estimate or bool(self.callbacks)
        original = copy_module(call.module) if needs_cost else None
        if call.config.disable_bounds_checks:
            for function in kernels_of(call.module.operation):
                function.attributes[OVERRUNS] = ir.UnitAttr.get(function.context)
        pipeline = for_call(self.pipeline, site_of(call))
        diagnostics, changed = run_pipeline(call.module, chip, pipeline, dump_to=self.dump_to, name=call.name)
        if needs_cost:
            has_warned = any(diagnostic.severity == "warning" for diagnostic in diagnostics)
            cost = self._cost(call, changed or original, chip, warns=not has_warned)
        if needs_estimate and cost and not (cost.unknowns or cost.depends_on_data):
            estimate = cost_estimate_fields(cost)
        for callback in self.callbacks:
            callback(CompiledKernel(call.name, chip, original, call.module, cost, diagnostics))
        return call.emit(cost_estimate=estimate)

    def _lower_for_sparse_core(self, call: KernelCall, chip: Target) -> Sequence[ir.Value]:
        """Leaves the SparseCore's code alone. A TensorCore's code beside it always gets Google's layout passes."""
        message = f"{call.name} is a SparseCore kernel, which smalti leaves to Google's passes"
        if has_tensor_core_part(call.module.operation):
            message += f", with only {LEGALIZING} run on its TensorCore part"
            run_pipeline(call.module, chip, LEGALIZING, dump_to=self.dump_to, name=call.name)
        warnings.warn(message, stacklevel=1)
        return call.emit()

    def _cost(self, call: KernelCall, module: ir.Module, chip: Target, warns: bool) -> KernelCost | None:
        """Returns the kernel's cost, or None if the cost model cannot read it. It may compile all the same."""
        try:
            # XLA wants only counts, which do not depend on layouts.
            cost = kernel_cost(module, chip, layouts=bool(self.callbacks))
            cost = dataclasses.replace(cost, vmem_limit_bytes=chip.vmem_limit(call.config.vmem_limit_bytes))
            unknown_ops = [f"'{unknown.key}'" for unknown in cost.unknowns if unknown.kind == "price"]
            trouble = f"smalti does not know {', '.join(unknown_ops)}" if unknown_ops else ""
        except CompileError as error:
            cost, trouble = None, str(error)
        if trouble and warns:
            warnings.warn(f"{call.name} goes to XLA without a cost estimate from smalti: {trouble}", stacklevel=1)
        return cost


def _unknown_tpu() -> str | None:
    """Returns the kind of JAX's device, if that is a TPU for which smalti has no target."""
    kind = ambient_device_kind()
    return kind if kind.startswith("TPU") and ambient_target() is None else None


def hook(
    target: str | Target | None = None,
    pipeline: str | Pass | Pipeline | None = LEGALIZING,
    *,
    callback: Callback | None = None,
    dump_to: str | os.PathLike[str] | None = None,
) -> "_ReusableHook":
    """Returns a context in which this thread's JAX runs `pipeline` on each kernel that it lowers for a TPU.

    `pipeline` names the passes to run first, and smalti adds the rest: `legalize-mosaic` and then Google's layout
    passes, unless the pipeline lowers the kernel itself, as `mosaic-pipeline` does.

    The target is by default the enclosing hook's, or else JAX's TPU, or with no TPU at all the v5e. `callback`
    gets a `CompiledKernel` for each kernel, and `dump_to` a folder for each, with the IR after every pass. An inner
    hook decides the target and the pipeline; the callbacks and the folder of outer hooks still see its kernels.
    """
    if callback is not None and not callable(callback):
        raise TypeError(f"the hook's callback must be a function, not {type(callback).__name__}")
    open_hook = functools.partial(
        _open_hook,
        None if target is None else get_target(target),
        Pipeline.parse(LEGALIZING if pipeline is None else pipeline),
        () if callback is None else (callback,),
        None if dump_to is None else Path(dump_to).absolute(),
    )
    return _ReusableHook(open_hook)


class _ReusableHook(contextlib.ContextDecorator):
    """Opens a new hook each time that it is entered, by any thread."""

    def __init__(self, open_hook: Callable[[], contextlib.AbstractContextManager[Hook]]) -> None:
        self._open_hook = open_hook
        self._threads = threading.local()

    def __enter__(self) -> Hook:
        opened = self._open_hook()
        active = opened.__enter__()
        vars(self._threads).setdefault("opened", []).append(opened)
        return active

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._threads.opened.pop().__exit__(kind, error, traceback)


@contextlib.contextmanager
def _open_hook(
    target: Target | None, pipeline: Pipeline, callbacks: tuple[Callback, ...], dump_to: Path | None
) -> Iterator[Hook]:
    """Activates a hook. An enclosing hook adds its callbacks, and gives the target and the folder if those are None."""
    outer = current()
    follows_device = target is None and (outer is None or (isinstance(outer, Hook) and outer.follows_device))
    target = target or (outer.target if outer else get_target())
    if isinstance(outer, Hook):
        callbacks = outer.callbacks + callbacks
        dump_to = dump_to or outer.dump_to
    if dump_to:
        dump_to.mkdir(parents=True, exist_ok=True)
    cache_key = object() if callbacks or dump_to else None
    active = Hook(target, pipeline, callbacks, dump_to, cache_key, follows_device)
    with intercept(active), tag_if_tracing(active):
        yield active


def site_of(call: KernelCall) -> CallSite:
    """Returns what the passes may need to know of a call that JAX is lowering."""

    def shape(aval: object) -> Shape:
        return tuple(int(size) if isinstance(size, numbers.Integral) else None for size in getattr(aval, "shape", ()))

    operands, results = (tuple(map(shape, avals)) for avals in (call.in_avals, call.out_avals))
    return CallSite(operands, results, call.aliases, call.config.vmem_limit_bytes)


def run_pipeline(
    module: ir.Module,
    target: Target,
    pipeline: str | Pass | Pipeline | None = None,
    *,
    dump_to: Path | None = None,
    name: str = "kernel",
    any_dmas: bool = False,
) -> tuple[list[Diagnostic], ir.Module | None]:
    """Runs exactly `pipeline`, by default `mosaic-pipeline`, on a kernel in place, unless it is lowered already.

    Returns the diagnostics, whose warnings become Python's too. If the pipeline has more than the usual lowering, this
    also returns the kernel as it is to be costed.
    """
    if is_lowered(module):
        return [], None
    own, usual = split_off_lowering(pipeline, target)
    if any_dmas:
        own, usual = with_any_dmas(own), with_any_dmas(usual)
    dumps = [] if dump_to is None else [_dump(dump_to, name, module)]
    diagnostics = own.run(module, dumps)
    changed = copy_module(module) if own.steps else None
    diagnostics += usual.run(module, dumps, verify_each=False)
    for diagnostic in diagnostics:
        if diagnostic.severity == "warning" and diagnostic.message != _EMPTY_SLICE:
            warnings.warn(str(diagnostic), stacklevel=1)
    return diagnostics, changed


def kernel_cost(module: ir.Module, target: Target, layouts: bool = True) -> KernelCost:
    """Returns the cost of a lone kernel, which is left as it is. Without `layouts`, relayouts are left out."""
    annotated = copy_module(module)
    annotate = f"cost-annotate{{annotate-ops=false layouts={format_value(layouts)}}}"
    Pipeline.parse(annotate).for_target(target).run(annotated, verify_each=False)
    return read_estimate(annotated).kernels[0]


def _dump(root: Path, name: str, module: ir.Module) -> PrintIR:
    """Writes the kernel to a new folder under `root`, and returns what writes the IR there after each pass."""
    stem = re.sub(r"[^\w-]", "_", name)[:100]
    for number in itertools.count():
        folder = root / f"{stem}.{number}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    dump = PrintIR(folder=folder, render=lambda op: op.get_asm(enable_debug_info=True))
    (folder / "input.mlir").write_text(dump.render(module.operation), encoding="utf-8")
    return dump

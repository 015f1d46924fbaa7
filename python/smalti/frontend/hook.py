"""`smalti.hook`: JAX's TPU lowering, with a pipeline of ours run on each kernel."""

import contextlib
import dataclasses
import itertools
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlib.mlir import ir

import smalti.compat.patches
import smalti.pallas  # noqa: F401
from smalti.compat.chips import ambient_target
from smalti.compat.interception import Interceptor, KernelCall, current, intercept
from smalti.compat.tags import tag_if_tracing
from smalti.cost import KernelCost, read_estimate
from smalti.framework import Diagnostic, Pass, Pipeline, PrintIR
from smalti.layout import OVERRUNS
from smalti.mosaic.custom_call import copy_module, cost_estimate_fields, is_lowered, is_sparse_core
from smalti.mosaic.kernel import kernels_of
from smalti.mosaic.pipelines import LEGALIZING, split_off_lowering, with_any_dmas
from smalti.targets import Target, get_target

__all__ = ["CompiledKernel", "Hook", "hook", "kernel_cost", "run_pipeline"]

_TALL_TILES = "xla_tpu_enable_large_2nd_minor_layout_for_x16"
_EMPTY_SLICE = "Non-positive constant for dynamic size"
"""What the dialect says of a DMA of no rows, which is allowed, when it cannot fold the size into the type."""


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    """What a hook's callback is told."""

    name: str
    target: Target
    original: ir.Module
    """As Pallas made it."""
    module: ir.Module
    """As XLA gets it."""
    cost: KernelCost
    """As the pipeline leaves it."""
    diagnostics: Sequence[Diagnostic]
    """The pipeline's warnings and remarks."""


Callback = Callable[[CompiledKernel], object]


@dataclasses.dataclass(frozen=True)
class Hook(Interceptor):
    pipeline: Pipeline = dataclasses.field(default_factory=lambda: Pipeline.parse(LEGALIZING))
    """Google's layout passes follow it, unless it has `apply-vector-layout`."""
    callbacks: tuple[Callback, ...] = ()
    dump_to: Path | None = None
    occasion: object = None
    """Unique to a hook that watches kernels, which it would not see if JAX served them from another hook's cache."""

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        if is_sparse_core(call.module):
            warnings.warn(f"{call.name} is a SparseCore kernel, which smalti leaves to Google's passes", stacklevel=1)
            return call.emit()
        if (ambient := ambient_target(must_be_known=True)) and ambient.device_kind != self.target.device_kind:
            message = f"{call.name} is lowered for the hook's {self.target.name}, but JAX's device is a {ambient.name}"
            warnings.warn(message, stacklevel=1)
        original = copy_module(call.module)
        for function in kernels_of(call.module.operation) if call.config.disable_bounds_checks else ():
            function.attributes[OVERRUNS] = ir.UnitAttr.get(function.context)
        chip = _with_flags(self.target, dict(call.config.flags or {}))
        diagnostics, changed = run_pipeline(call.module, chip, self.pipeline, dump_to=self.dump_to, name=call.name)
        estimate = call.config.cost_estimate
        if estimate is None or self.callbacks:
            cost = kernel_cost(changed or original, self.target)
            cost = dataclasses.replace(cost, vmem_limit_bytes=call.config.vmem_limit_bytes or cost.vmem_limit_bytes)
            estimate = cost_estimate_fields(cost) if estimate is None else estimate
            for callback in self.callbacks:
                callback(CompiledKernel(call.name, self.target, original, call.module, cost, diagnostics))
        return call.emit(cost_estimate=estimate)


def _with_flags(chip: Target, own: Mapping[str, object]) -> Target:
    """One of XLA's flags changes how it hands a kernel its operands."""
    given = re.findall(rf"--(no)?{_TALL_TILES}(?:=(\w+))?(?!\S)", os.environ.get("LIBTPU_INIT_ARGS", ""))
    is_set = [not negated and value.lower() in ("", "1", "true") for negated, value in given]
    return dataclasses.replace(chip, tall_operands=bool(own.get(_TALL_TILES, [chip.tall_operands, *is_set][-1])))


def hook(
    target: str | Target | None = None,
    pipeline: str | Pass | Pipeline | None = LEGALIZING,
    *,
    callback: Callback | None = None,
    dump_to: str | os.PathLike[str] | None = None,
) -> "_Reusable":
    """While it is open, this thread's JAX runs `pipeline` on each kernel that it lowers for a TPU.

    The target is by default the enclosing hook's, or else JAX's TPU, or with no TPU at all the v5e. `callback`
    gets a `CompiledKernel` for each kernel, and `dump_to` a folder for each, with the IR after every pass. An inner
    hook decides the target and the pipeline; the callbacks and the folder of outer hooks still see its kernels.
    """
    if callback is not None and not callable(callback):
        raise TypeError(f"the hook's callback must be a function, not {type(callback).__name__}")
    return _Reusable(
        None if target is None else get_target(target),
        Pipeline.parse(LEGALIZING if pipeline is None else pipeline),
        () if callback is None else (callback,),
        None if dump_to is None else Path(dump_to).absolute(),
    )


class _Reusable(contextlib.ContextDecorator):
    """Opens a new hook each time that it is entered, by any thread."""

    def __init__(self, *settings: Any) -> None:
        self._settings, self._threads = settings, threading.local()

    def __enter__(self) -> Hook:
        opened = _entered(*self._settings)
        active = opened.__enter__()
        vars(self._threads).setdefault("opened", []).append(opened)
        return active

    def __exit__(self, *exception: Any) -> None:
        self._threads.opened.pop().__exit__(*exception)


@contextlib.contextmanager
def _entered(
    target: Target | None, pipeline: Pipeline, callbacks: tuple[Callback, ...], dump_to: Path | None
) -> Iterator[Hook]:
    outer = current()
    target = target or (outer.target if outer else ambient_target(must_be_known=True) or get_target())
    if isinstance(outer, Hook):
        callbacks, dump_to = outer.callbacks + callbacks, dump_to or outer.dump_to
    if dump_to:
        dump_to.mkdir(parents=True, exist_ok=True)
    active = Hook(target, pipeline, callbacks, dump_to, object() if callbacks or dump_to else None)
    with intercept(active), tag_if_tracing(active):
        yield active


def run_pipeline(
    module: ir.Module,
    target: Target,
    pipeline: str | Pass | Pipeline | None = None,
    *,
    dump_to: Path | None = None,
    name: str = "kernel",
    any_dmas: bool = False,
) -> tuple[list[Diagnostic], ir.Module | None]:
    """Lowers a kernel in place, unless it is lowered already. The pipeline's warnings become Python's too.

    If the pipeline has more than the usual lowering, this also returns the kernel as it is to be costed.
    """
    if is_lowered(module):
        return [], None
    own, usual = split_off_lowering(pipeline, target)
    own, usual = map(with_any_dmas, (own, usual)) if any_dmas else (own, usual)
    dumps = [] if dump_to is None else [_dump(dump_to, name, module)]
    diagnostics = own.run(module, dumps)
    changed = copy_module(module) if own.steps else None
    diagnostics += usual.run(module, dumps, verify_each=False)
    for diagnostic in diagnostics:
        if diagnostic.severity == "warning" and diagnostic.message != _EMPTY_SLICE:
            warnings.warn(str(diagnostic), stacklevel=1)
    return diagnostics, changed


def kernel_cost(module: ir.Module, target: Target) -> KernelCost:
    annotated = copy_module(module)
    Pipeline.parse("cost-pipeline{annotate-ops=false}").for_target(target).run(annotated, verify_each=False)
    return read_estimate(annotated).kernels[0]


def _dump(root: Path, name: str, module: ir.Module) -> PrintIR:
    """Each kernel gets a new folder, so that no earlier dump is lost."""
    stem = re.sub(r"[^\w-]", "_", name)[:100]
    for number in itertools.count():
        folder = root / f"{stem}.{number}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    dump = PrintIR(folder=folder, render=lambda op: op.get_asm(enable_debug_info=True))
    (folder / "input.mlir").write_text(dump.render(module.operation), encoding="utf-8")
    return dump

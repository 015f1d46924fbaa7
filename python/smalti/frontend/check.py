"""`smalti.check`: lowers a function as Pallas by itself would, and runs `check-mosaic` on each kernel."""

import contextlib
import dataclasses
import numbers
import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxlib.mlir import ir

import smalti.pallas  # noqa: F401
from smalti.compat.capture.host_callbacks import lower_with_stand_ins
from smalti.compat.extensions.rules import headline, whole_tracebacks
from smalti.compat.interception import Interceptor, KernelCall, intercept
from smalti.compat.jit_options import compiler_options
from smalti.framework import CompileError, Pipeline
from smalti.framework.locations import is_users
from smalti.framework.options import format_value
from smalti.framework.syntax import format_element
from smalti.frontend.lower import Lowered
from smalti.frontend.programs import module_of, traceable
from smalti.mosaic.additions import BY_PALLAS
from smalti.mosaic.verdicts import Finding, Verdict, take_verdict
from smalti.targets import DEFAULT_TARGET, Target, get_target
from smalti.targets.flags import environment_flags, with_flags

__all__ = ["check", "verdict_on", "verdict_on_call"]

_ADVICE = {"block": "change the BlockSpec", "call": "do as its message says"}


def check(
    fn: Callable[..., Any] | Lowered | ir.Module | str | os.PathLike[str],
    /,
    *args: Any,
    target: str | Target | None = None,
    **kwargs: Any,
) -> Verdict:
    """Whether a TPU's compiler will take the kernels of `fn(*args, **kwargs)`, or those of a module.

    Arguments are arrays or `jax.ShapeDtypeStruct`s. The target is by default the v5e, or what a module from
    `smalti.lower` was lowered for.
    """
    chip = get_target(target or (fn.target if isinstance(fn, Lowered) else DEFAULT_TARGET))
    flagged = with_flags(chip, environment_flags() | compiler_options(fn))
    if not callable(fn):
        if args or kwargs:
            raise TypeError("only a function takes arguments, and this is a module")
        return verdict_on(module_of(fn), flagged)
    checker, (jitted, shapes, named_shapes) = _Checker(chip, _Seen(), flagged), traceable(fn, args, kwargs)
    with intercept(checker):
        try:
            with whole_tracebacks():
                traced = jitted.trace(*shapes, **named_shapes)
        except Exception as error:
            checker.seen.findings.append(_while_tracing(error))
        else:
            lower_with_stand_ins(lambda: traced.lower(lowering_platforms=("tpu",)))
    return Verdict.of(chip.name, dict.fromkeys(checker.seen.kernels), checker.seen.findings)


def verdict_on(module: ir.Module, chip: Target, **options: object) -> Verdict:
    """The options are those of `check-mosaic`."""
    spelled = {name.replace("_", "-"): format_value(value) for name, value in {"annotate": True, **options}.items()}
    Pipeline.parse(format_element("check-mosaic", spelled)).for_target(chip).run(module, verify_each=False)
    return take_verdict(module)


def verdict_on_call(call: KernelCall, chip: Target, risks: bool = True) -> Verdict:
    """Returns the verdict on one kernel. Without `risks` it is the quick one, which does not try the rewrite."""
    flagged = with_flags(chip, environment_flags() | call.flags)
    return verdict_on(call.module, flagged, risks=risks, try_fixes=risks, **options_for(call))


def options_for(call: KernelCall) -> dict[str, object]:
    """Returns the options that tell `check-mosaic` what a kernel's call adds to the kernel."""
    tensors = (", ".join(_tensor(aval.shape) for aval in avals) for avals in (call.in_avals, call.out_avals))
    limit = {"vmem_limit_bytes": call.config.vmem_limit_bytes} if call.config.vmem_limit_bytes else {}
    return {"signature": "({}) -> ({})".format(*tensors), **limit}


def _tensor(shape: Sequence[object]) -> str:
    sizes = (f"{size}x" if isinstance(size, numbers.Integral) else "?x" for size in shape)
    return f"tensor<{''.join(sizes)}i32>"


@dataclasses.dataclass(eq=False)
class _Seen:
    """No two are equal, so JAX never serves a kernel from its cache."""

    kernels: list[str] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Checker(Interceptor):
    seen: _Seen
    flagged: Target
    """The target under the flags of the environment and of the function."""

    everywhere = True
    changes_kernels = False
    only_checks = True

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        verdict = verdict_on(call.module, with_flags(self.flagged, call.flags), **options_for(call))
        self.seen.kernels.append(call.name)
        self.seen.findings += [dataclasses.replace(one, kernel=call.name) for one in (*verdict.errors, *verdict.risks)]
        return call.emit(for_reading=True)

    def refuse(self, error: Exception, kind: str, sources: Sequence[Any]) -> None:
        if isinstance(error, CompileError):
            raise error
        own = next((each for each in sources if each.func_filename and is_users(each.func_filename)), None)
        place = (own.func_filename, own.func_lineno) if own else ("", 0)
        self.seen.kernels.append(sources[-1].func_name)
        self.seen.findings.append(_refused(error, kind, place, sources[-1].func_name))


def _while_tracing(error: Exception) -> Finding:
    """Raises the error again unless Pallas raised it, since any other is no verdict on a kernel."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_users(frame.filename) and frame.filename != contextlib.__file__]
    called = frames[frames.index(own[-1]) + 1 :] if own else frames
    if not any({"pallas", "state"} & set(Path(frame.filename).parts[-3:-1]) for frame in called):
        raise error
    return _refused(error, "call", (own[-1].filename, own[-1].lineno or 0) if own else ("", 0))


def _refused(error: Exception, kind: str, place: tuple[str, int], kernel: str = "") -> Finding:
    return Finding(
        severity="error",
        kind=kind,
        reason=f"Pallas refuses this {kind} ({headline(error)})",
        evidence=BY_PALLAS,
        advice=_ADVICE[kind],
        kernel=kernel,
        file=place[0],
        line=place[1],
    )

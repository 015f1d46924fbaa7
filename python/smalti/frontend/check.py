"""`smalti.check`: lowers a function as Pallas by itself would, and runs `check-mosaic` on each kernel."""

import contextlib
import dataclasses
import numbers
import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from jax.extend.core import DebugInfo
from jaxlib.mlir import ir

import smalti.pallas  # noqa: F401
from smalti.compat.capture.function_lines import is_users_function
from smalti.compat.extensions.rules import headline, whole_tracebacks
from smalti.compat.interception import Interceptor, KernelCall, intercept
from smalti.compat.jit_options import compiler_options
from smalti.compat.private import UnsupportedJaxError
from smalti.framework import CompileError, Pipeline
from smalti.framework.garbage import collecting_later
from smalti.framework.locations import is_users
from smalti.framework.options import format_value
from smalti.framework.syntax import format_element
from smalti.frontend.lower import Lowered
from smalti.frontend.programs import JittedCall, is_function, jitted_call, lower_for, module_of
from smalti.mosaic.additions import BY_PALLAS
from smalti.mosaic.custom_call import is_sparse_core
from smalti.mosaic.verdicts import Finding, Verdict, take_verdict
from smalti.targets import DEFAULT_TARGET, Target, get_target
from smalti.targets.flags import environment_flags, with_flags

__all__ = ["check", "verdict_on"]

_ADVICE = {"block": "change the BlockSpec", "call": "do as its message says"}


def check(
    fn: Callable[..., object] | Lowered | ir.Module | str | os.PathLike[str],
    /,
    *args: object,
    target: str | Target | None = None,
    **kwargs: object,
) -> Verdict:
    """Finds whether a TPU's compiler will accept the kernels of `fn(*args, **kwargs)`, or those of a module.

    Arguments are arrays or `jax.ShapeDtypeStruct`s. The target is by default the v5e, or what a module from
    `smalti.lower` was lowered for.
    """
    chip = get_target(target or (fn.target if isinstance(fn, Lowered) else DEFAULT_TARGET))
    flagged = with_flags(chip, environment_flags() | compiler_options(fn))
    if not is_function(fn):
        if args or kwargs:
            raise TypeError("only a function takes arguments, and this is a module")
        return verdict_on(module_of(fn), flagged)
    call = jitted_call(fn, args, kwargs)
    seen = _Collected()
    with collecting_later(), intercept(_Checker(chip, seen, flagged)):
        _trace_and_lower(call, seen)
    return Verdict.of(chip.name, dict.fromkeys(seen.kernels), seen.findings, chip.is_checked)


def _trace_and_lower(call: JittedCall, seen: "_Collected") -> None:
    """Lowers a call, so that the active `_Checker` gets its kernels."""
    try:
        with whole_tracebacks():
            traced = call.trace()
    except Exception as error:
        seen.findings.append(_tracing_rejection(error))
    else:
        lower_for(traced, "tpu")


def verdict_on(module: ir.Module, chip: Target, **options: object) -> Verdict:
    """Runs `check-mosaic` with these options on a kernel or a program, and returns its verdict."""
    spelled = {name.replace("_", "-"): format_value(value) for name, value in {"annotate": True, **options}.items()}
    Pipeline.parse(format_element("check-mosaic", spelled)).for_target(chip).run(module, verify_each=False)
    return take_verdict(module)


def options_for(call: KernelCall) -> dict[str, object]:
    """Returns the options that tell `check-mosaic` what a kernel's call adds to the kernel."""
    operands = ", ".join(_tensor(aval.shape) for aval in call.in_avals)
    results = ", ".join(_tensor(aval.shape) for aval in call.out_avals)
    options: dict[str, object] = {"signature": f"({operands}) -> ({results})"}
    if call.config.vmem_limit_bytes:
        options["vmem_limit_bytes"] = call.config.vmem_limit_bytes
    if is_sparse_core(call.module):
        options |= {"layout_passes": call.config.needs_layout_passes, "tc_tiling": call.has_tc_tiling}
    return options


def _tensor(shape: Sequence[object]) -> str:
    """Returns the MLIR type of a tensor of this shape. Its element type does not matter."""
    sizes = (f"{size}x" if isinstance(size, numbers.Integral) else "?x" for size in shape)
    return f"tensor<{''.join(sizes)}i32>"


@dataclasses.dataclass(eq=False)
class _Collected:
    """What one check has found so far. No two are equal, so JAX never serves a kernel from its cache."""

    kernels: list[str] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Checker(Interceptor):
    """Collects the findings on each kernel, and goes on after those that Pallas rejects."""

    seen: _Collected
    flagged: Target
    """The target under the flags of the environment and of the function."""

    everywhere = True
    changes_kernels = False
    only_checks = True

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        verdict = verdict_on(call.module, with_flags(self.flagged, call.flags), **options_for(call))
        self.seen.kernels.append(call.name)
        self.seen.findings += [dataclasses.replace(one, kernel=call.name) for one in (*verdict.errors, *verdict.risks)]
        return call.emit_as_captured()

    def handle_rejection(self, error: Exception, kind: str, sources: Sequence[DebugInfo]) -> None:
        if isinstance(error, CompileError):
            raise error
        own = next((each for each in sources if is_users_function(each)), None)
        place = (own.func_filename or "", own.func_lineno or 0) if own else ("", 0)
        if kind == "call" and (frames := _users_frames(error.__cause__)):  # The stack of the op that was being lowered.
            place = frames[-1].filename, frames[-1].lineno or 0
        self.seen.kernels.append(sources[-1].func_name)
        self.seen.findings.append(_rejection(error, kind, place, sources[-1].func_name))


def _users_frames(error: BaseException | None) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__ if error else None)
    return [frame for frame in frames if is_users(frame.filename) and frame.filename != contextlib.__file__]


def _tracing_rejection(error: Exception) -> Finding:
    """Returns the finding for an error that Pallas raised while tracing. Any other error is raised again."""
    if isinstance(error, UnsupportedJaxError):
        raise error
    frames, own = traceback.extract_tb(error.__traceback__), _users_frames(error)
    called = frames[frames.index(own[-1]) + 1 :] if own else frames
    if not any({"pallas", "state"} & set(Path(frame.filename).parts[-3:-1]) for frame in called):
        raise error
    return _rejection(error, "call", (own[-1].filename, own[-1].lineno or 0) if own else ("", 0))


def _rejection(error: Exception, kind: str, place: tuple[str, int], kernel: str = "") -> Finding:
    return Finding(
        severity="error",
        kind=kind,
        reason=f"Pallas rejects this {kind} ({headline(error)})",
        evidence=BY_PALLAS,
        advice=_ADVICE[kind],
        kernel=kernel,
        file=place[0],
        line=place[1],
    )

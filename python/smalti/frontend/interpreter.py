"""Runs each kernel in the executor, in place of the custom call that JAX would emit for it.

A kernel goes through `check-mosaic`, `insert-guards`, the user's passes and `mosaic-pipeline`, and is then decoded
once. The first two see it as it was written, since `canonicalize` and `cse` can merge or remove accesses. The checked
mode also decodes it before each of the last two.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxlib.mlir import ir

import smalti.pallas  # noqa: F401
from smalti.compat.callbacks import mesh_axes
from smalti.compat.emulation import analyses, plain_matmuls
from smalti.compat.executions import watch_of
from smalti.compat.interception import Interceptor, KernelCall, intercept
from smalti.compat.rejections import ChipRejection
from smalti.executor.arrays import Array
from smalti.executor.calls import device_id, run_on_host
from smalti.executor.checked import WAIVABLE, run_checked
from smalti.executor.choosing import is_worth_compiling
from smalti.executor.compiled import JAX, run_compiled
from smalti.executor.devices import Cluster, Outcome
from smalti.executor.eager import CountingMachine, EagerMachine
from smalti.executor.errors import ExecutorWarning, Unsupported
from smalti.executor.kernel import Runnable, Signature
from smalti.executor.program import ArrayType, DecodedKernel, Numerics
from smalti.executor.semantics.matmuls import plain_matmul
from smalti.executor.watch import Watch
from smalti.framework import Pipeline
from smalti.framework.garbage import collecting_later
from smalti.framework.options import format_value
from smalti.framework.syntax import format_element
from smalti.frontend.check import options_for
from smalti.layout import OVERRUNS
from smalti.mosaic.call_site import CallPass, for_call
from smalti.mosaic.custom_call import copy_module, cost_estimate_fields, is_lowered, is_sparse_core
from smalti.mosaic.exactness import mark_exact
from smalti.mosaic.kernel import kernels_of
from smalti.mosaic.pipelines import LEGALIZING, LOWERING, has_legalizing
from smalti.mosaic.verdicts import PortabilityWarning, Verdict, take_verdict
from smalti.targets.flags import environment_flags, with_flags

__all__ = ["NUMERICS", "Interpreter"]

NUMERICS = ("chip", "exact")
_QUOTED_ERRORS = 3


@dataclasses.dataclass(frozen=True)
class Interpreter(Interceptor, plain_matmuls.PlainMatmuls):
    """Lowers each kernel to a run of the executor. The first fields are the options of `interpret`."""

    lowered: bool = True
    checks: bool = False
    nans: bool = False
    compiled: bool | None = None
    pipeline: Pipeline | None = None
    numerics: str = "chip"
    waive: frozenset[str] = frozenset()
    strict: bool = False
    dump_to: Path | None = None
    count_flops: Callable[[int], object] | None = None
    whole_program: bool = False
    """Whether it stands in for the chip outside kernels too."""
    runs_once: bool = False
    """Whether kernels are unlikely to be called again, as in tests."""

    everywhere = True

    def __post_init__(self) -> None:
        if self.numerics not in NUMERICS:
            raise ValueError(f"numerics must be {' or '.join(map(repr, NUMERICS))}, not {self.numerics!r}")
        if unknown := sorted(self.waive.difference(WAIVABLE)):
            raise ValueError(f"{unknown[0]!r} cannot be waived; the faults that can are {', '.join(WAIVABLE)}")

    @property
    def adds_to_pallas(self) -> bool:
        return not self.strict or has_legalizing(self.pipeline)

    @property
    def _is_checked(self) -> bool:
        return self.checks or self.nans

    @property
    def _numerics(self) -> Numerics:
        if self.numerics == "exact":
            return Numerics.EXACT
        return Numerics.CHIP_IN_ORDER if self.whole_program else Numerics.CHIP

    def around_call(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which `interpret` traces and runs one call."""
        return contextlib.nullcontext()

    def dot_general(self) -> Callable[..., Array] | None:
        return functools.partial(plain_matmul, JAX) if self._numerics is Numerics.CHIP_IN_ORDER else None

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        if call.is_for_another_tpu:
            return call.emit()
        if analyses.wants_costs():
            return analyses.stand_in(call, call.config.cost_estimate or self._cost(call))
        analyses.mark(call, shows_kernels=self.whole_program)
        with collecting_later():
            self._check_and_guard(call)
            original = self._original(call)
            stages = self._prepare(call)
        with _default_settings(), mesh_axes(call.ctx) as axes:
            mode, results = self._emit(call, stages, original or stages[-1], axes)
        if self.runs_once and not call.is_exported:
            stage = "lowered" if self._lowers(call) or is_lowered(call.module) else "unlowered"
            self._watch(call).modes.append(f"{mode}, {stage}, {self.numerics} numerics")
        return results

    def _lowers(self, call: KernelCall) -> bool:
        """Returns whether the kernel is to be lowered to vregs. One that uses the SparseCore never is."""
        return self.lowered and not is_sparse_core(call.module)

    def _check_and_guard(self, call: KernelCall) -> None:
        """Runs the passes that must see the kernel as it was written. As one pipeline, they share its graph."""
        checks_bounds = not call.config.disable_bounds_checks
        check = _spelled("check-mosaic", annotate=True, risks=False, try_fixes=False, **options_for(call))
        guards = _spelled(
            "insert-guards",
            only_if_masked=not self._lowers(call) and self.pipeline is None,
            bounds_checks=checks_bounds,
            emit=checks_bounds or self._is_checked,
        )
        chip = with_flags(self.target, environment_flags() | call.flags)
        Pipeline.parse(check, guards).for_target(chip).run(call.module, verify_each=False)
        self._report_rejections(call, take_verdict(call.module))

    def _report_rejections(self, call: KernelCall, verdict: Verdict) -> None:
        """Warns of what the chip's compiler would reject in the kernel, or raises it if the options say so."""
        errors = verdict.remaining_errors(has_legalizing(self.pipeline))
        if not errors:
            return
        lines = [f"a {self.target.name}'s compiler would reject {call.name}", *map(str, errors[:_QUOTED_ERRORS])]
        if len(errors) > _QUOTED_ERRORS:
            lines.append(f"and {len(errors) - _QUOTED_ERRORS} more, which smalti.check lists")
        if self.strict or (self.checks and self.lowered and any(error.kind == "dma" for error in errors)):
            raise ChipRejection("\n".join(lines)).at(errors[0])
        warnings.warn("\n".join(lines), PortabilityWarning, stacklevel=1)

    def _watch(self, call: KernelCall) -> Watch:
        watch = watch_of(call.ctx, Watch)
        watch.is_only_caller |= self.whole_program
        return watch

    def _cost(self, call: KernelCall) -> Mapping[str, int]:
        from smalti.frontend.hook import kernel_cost  # It loads the passes and the cost model.

        return cost_estimate_fields(kernel_cost(call.module, self.target))

    def _prepare(self, call: KernelCall) -> list[Runnable]:
        """Runs the remaining passes, and returns the stages of the kernel to run. The last gives the results."""
        from smalti.frontend.hook import run_pipeline, site_of  # It loads the passes and the cost model.

        module, signature = call.module.operation, self._signature(call)
        if self.numerics == "exact":
            mark_exact(module)
        if self.pipeline is not None and call.config.disable_bounds_checks:
            for function in kernels_of(module):  # The lowering must accept any overrun that the user's passes add.
                function.attributes[OVERRUNS] = ir.UnitAttr.get(module.context)
        if is_sparse_core(call.module):  # As under the hook, only its TensorCore part can change.
            if has_legalizing(self.pipeline):
                run_pipeline(call.module, self.target, LEGALIZING, dump_to=self.dump_to, name=call.name)
            return [self._decode(module, signature, is_as_written=True)]
        parts = [] if is_lowered(call.module) else self._passes()
        stages: list[Runnable] = []
        for part in parts:
            if self._is_checked:
                stages.append(self._decode(module, signature, is_as_written=not stages))
            passes, chip = for_call(part, site_of(call)), with_flags(self.target, environment_flags() | call.flags)
            run_pipeline(call.module, chip, passes, dump_to=self.dump_to, name=call.name, any_dmas=True)
        is_guarded = bool(parts) and self.pipeline is None
        return [*stages, self._decode(module, signature, is_as_written=not parts, is_guarded=is_guarded)]

    def _original(self, call: KernelCall) -> Runnable | None:
        """Returns the kernel without the user's passes, if they reshape the call and a machine must be chosen.

        The machines' transcendentals differ in the last bit, so an optimized kernel runs where its original would.
        """
        actions = [step.action for step in self.pipeline.steps] if self.pipeline else []
        if self.compiled is not None or self._is_checked or not any(isinstance(one, CallPass) for one in actions):
            return None
        plain = dataclasses.replace(self, pipeline=None, dump_to=None)
        return plain._prepare(dataclasses.replace(call, module=copy_module(call.module)))[-1]

    def _passes(self) -> list[Pipeline]:
        """Returns the user's passes and then the lowering, if it is wanted and they lack it.

        They come in two parts for the checked mode, which looks at what the user's passes leave, element by element.
        """
        parts = [] if self.pipeline is None else [self.pipeline]
        if self.lowered and not any("apply-vector-layout" in part.names for part in parts):
            parts.append(Pipeline.parse(LOWERING))
        return parts if self._is_checked or not parts else [Pipeline.parse(*parts)]

    def _decode(
        self, module: ir.Operation, signature: Signature, is_as_written: bool, is_guarded: bool = False
    ) -> Runnable:
        decoded = DecodedKernel(module)
        kernel = Runnable(decoded, signature, self._numerics, is_guarded)
        if is_as_written and self._is_checked:
            kernel.mark_masked_loads(decoded)
        return kernel

    def _signature(self, call: KernelCall) -> Signature:
        operands = zip(call.in_avals, call.in_spaces, strict=True)
        config = call.config
        return Signature(
            [ArrayType(np.dtype(aval.dtype), tuple(aval.shape), space) for aval, space in operands],
            [ArrayType(np.dtype(aval.dtype), tuple(aval.shape)) for aval in call.out_avals],
            call.aliases,
            self.target.cores,
            checks_bounds=not config.disable_bounds_checks,
            starts_together=not config.skip_device_barrier,
            checks_semaphores=not config.disable_semaphore_checks and "semaphore-not-zero" not in self.waive,
            f32_sum_depth=self.target.mxu_size if self.target.sums_integers_in_f32 else None,
            sublanes=self.target.sublanes,
        )

    def _emit(
        self, call: KernelCall, stages: Sequence[Runnable], original: Runnable, axes: dict[str, int]
    ) -> tuple[str, Sequence[ir.Value]]:
        """Emits the run of a kernel into JAX's program. Returns the name of the mode, and the kernel's results."""
        if not self._is_checked and (results := self._compile(call, stages[-1], original, axes)) is not None:
            return "compiled", results
        watch = self._watch(call)
        run = functools.partial(self._run, stages, watch)
        results = call.lower_with(lambda *given: run_on_host(stages[-1], run, given, axes, self._is_checked, watch))
        return "checked" if self._is_checked else "NumPy", results

    def _compile(
        self, call: KernelCall, kernel: Runnable, original: Runnable, axes: dict[str, int]
    ) -> Sequence[ir.Value] | None:
        """Returns the results of the compiled executor, or None if the kernel is to run on NumPy."""
        wanted = self.compiled
        if wanted is None:
            wanted = call.is_exported or is_worth_compiling(original, self.runs_once)
        if not wanted:
            return None
        watch, devices = functools.partial(self._watch, call), int(np.prod(list(axes.values())))
        try:
            return call.lower_with(lambda *operands: run_compiled(kernel, operands, device_id(axes), watch, devices))
        except Unsupported as error:
            if self.compiled:
                found = error.diagnostics[0]
                reason = found.message.replace("cannot be executed", "cannot be compiled")
                message = f"{reason}, so {call.name} runs on the NumPy executor"
                warnings.warn(str(dataclasses.replace(found, severity="warning", message=message)), ExecutorWarning, 1)
            return None

    def _run(
        self, stages: Sequence[Runnable], watch: Watch, operands: dict[int, Sequence[Array]], devices: int
    ) -> Outcome:
        if self._is_checked:
            return run_checked(stages, operands, devices, self.nans, self.waive, watch)
        make = CountingMachine if self.count_flops else EagerMachine
        with Cluster(stages[-1], operands, make, devices, watch=watch) as cluster:
            outcome = cluster.run()
            if self.count_flops:
                self.count_flops(sum(getattr(machine, "matmul_flops", 0) for machine in cluster.machines.values()))
        return outcome


def _spelled(name: str, **options: object) -> str:
    """Returns a pass with its options, as a pipeline's text has it."""
    return format_element(name, {key.replace("_", "-"): format_value(value) for key, value in options.items()})


@contextlib.contextmanager
def _default_settings() -> Iterator[None]:
    """Traces the executor under JAX's defaults, however strict the user's settings are."""
    with (
        intercept(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.check_tracer_leaks(False),
        jax.default_matmul_precision("highest"),
    ):
        yield

"""Puts the executor in a kernel's place, as JAX lowers a program."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxlib.mlir import ir

import smalti.compat.patches
import smalti.pallas  # noqa: F401
from smalti.compat import analyses, plain_matmuls
from smalti.compat.callbacks import mesh_axes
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
from smalti.executor.guards import Guard, insert_guards, mark_masked_loads
from smalti.executor.kernel import Runnable, Signature
from smalti.executor.meanings.matmuls import plain_matmul
from smalti.executor.program import Numerics, Program, Type
from smalti.executor.watch import Watch
from smalti.framework import Pipeline
from smalti.frontend.check import verdict_on_call
from smalti.mosaic.custom_call import cost_estimate_fields, is_lowered, is_sparse_core
from smalti.mosaic.exactness import mark_exact
from smalti.mosaic.pipelines import has_legalizing
from smalti.mosaic.verdicts import PortabilityWarning

__all__ = ["NUMERICS", "Interpreter"]

NUMERICS = ("chip", "exact")
_QUOTED = 3


class _Forms(NamedTuple):
    written: Runnable
    final: Runnable
    """After the pipeline. The results come from this one."""


@dataclasses.dataclass(frozen=True)
class Interpreter(Interceptor, plain_matmuls.PlainMatmuls):
    """The first fields are the options of `interpret`."""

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
    """It stands in for the chip outside kernels too."""
    runs_once: bool = False
    """Kernels are not likely to be called again, as in tests."""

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
    def _numerics(self) -> Numerics:
        if self.numerics == "exact":
            return Numerics.EXACT
        return Numerics.CHIP_IN_ORDER if self.whole_program else Numerics.CHIP

    def dot_general(self) -> Callable[..., Array] | None:
        return functools.partial(plain_matmul, JAX) if self._numerics is Numerics.CHIP_IN_ORDER else None

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        if call.is_for_another_tpu:
            return call.emit()
        if is_sparse_core(call.module):
            message = f"{call.name} is a SparseCore kernel, which the executor cannot run"
            raise Unsupported(call.module.operation.location, message)
        if analyses.wants_costs():
            return analyses.stand_in(call, call.config.cost_estimate or self._cost(call))
        analyses.mark(call, shows_kernels=self.whole_program)
        self._tell_refusals(call)
        forms = self._prepare(call)
        with _own_settings(), mesh_axes(call.ctx) as axes:
            results = None if self.checks or self.nans else self._compile(call, forms.final, axes)
            mode = "checked" if self.checks or self.nans else "NumPy" if results is None else "compiled"
            if results is None:
                watch = self._watch(call)
                run, is_checked = functools.partial(self._run, forms, watch), mode == "checked"
                results = call.lower_with(lambda *given: run_on_host(forms.final, run, given, axes, is_checked, watch))
        if self.runs_once and not call.is_exported:
            stage = "unlowered" if forms.final is forms.written and not self.lowered else "lowered"
            self._watch(call).modes.append(f"{mode}, {stage}, {self.numerics} numerics")
        return results

    def _tell_refusals(self, call: KernelCall) -> None:
        if refusals := verdict_on_call(call, self.target, risks=False).remaining_errors(has_legalizing(self.pipeline)):
            rest = [f"and {len(refusals) - _QUOTED} more, which smalti.check lists"] * (len(refusals) > _QUOTED)
            headline = f"a {self.target.name}'s compiler would refuse {call.name}"
            message = "\n".join([headline, *map(str, refusals[:_QUOTED]), *rest])
            if self.strict or (self.checks and self.lowered and any(one.kind == "dma" for one in refusals)):
                raise ChipRejection(message).at(refusals[0])
            warnings.warn(message, PortabilityWarning, stacklevel=1)

    def _watch(self, call: KernelCall) -> Watch:
        watch = watch_of(call.ctx, Watch)
        watch.is_only_caller |= self.whole_program
        return watch

    def _cost(self, call: KernelCall) -> Any:
        from smalti.frontend.hook import kernel_cost  # It loads the passes and the cost model.

        return cost_estimate_fields(kernel_cost(call.module, self.target))

    def _prepare(self, call: KernelCall) -> _Forms:
        module, config = call.module.operation, call.config
        signature = Signature(
            [
                Type(np.dtype(aval.dtype), tuple(aval.shape), space)
                for aval, space in zip(call.in_avals, call.in_spaces, strict=True)
            ],
            [Type(np.dtype(aval.dtype), tuple(aval.shape)) for aval in call.out_avals],
            call.aliases,
            self.target.cores,
            not config.disable_bounds_checks,
            not config.skip_device_barrier,
            checks_semaphores=not config.disable_semaphore_checks and "semaphore-not-zero" not in self.waive,
            f32_sum_depth=self.target.mxu_size if self.target.sums_integers_in_f32 else None,
        )
        if self.numerics == "exact":
            mark_exact(module)
        checks = self.checks or self.nans
        lowers = (self.lowered or self.pipeline is not None) and not is_lowered(call.module)
        program = Program(module)
        written = Runnable(program, signature, self._numerics, runs=checks or not lowers)
        guards = insert_guards(program, written, lowers, checks)
        if guards and (checks or not lowers):
            program = Program(module)
            written = Runnable(program, signature, self._numerics, guards)
        if checks:
            mark_masked_loads(program, written)
        padded = frozenset(buffer.name for roots in written.roots.values() for buffer in roots if buffer.overrun)
        signature = dataclasses.replace(signature, padded=padded)
        return _Forms(written, self._lower(call, signature, guards) if lowers else written)

    def _lower(self, call: KernelCall, signature: Signature, guards: dict[str, Guard]) -> Runnable:
        from smalti.frontend.hook import run_pipeline

        run_pipeline(call.module, self.target, self.pipeline, dump_to=self.dump_to, name=call.name, any_dmas=True)
        return Runnable(Program(call.module.operation), signature, self._numerics, guards)

    def _compile(self, call: KernelCall, kernel: Runnable, axes: dict[str, int]) -> Sequence[ir.Value] | None:
        wanted = self.compiled
        if not (call.is_exported or is_worth_compiling(kernel, self.runs_once) if wanted is None else wanted):
            return None
        watch, devices = functools.partial(self._watch, call), int(np.prod(list(axes.values())))
        try:
            return call.lower_with(lambda *operands: run_compiled(kernel, operands, device_id(axes), watch, devices))
        except Unsupported as error:
            if wanted:
                found = error.diagnostics[0]
                reason = found.message.replace("cannot be executed", "cannot be compiled")
                message = f"{reason}, so {call.name} runs on the NumPy executor"
                warnings.warn(str(dataclasses.replace(found, severity="warning", message=message)), ExecutorWarning, 1)
            return None

    def _run(self, forms: _Forms, watch: Watch, operands: dict[int, Sequence[Array]], devices: int) -> Outcome:
        if self.checks or self.nans:
            return run_checked(forms.written, forms.final, operands, devices, self.nans, self.waive, watch)
        make = CountingMachine if self.count_flops else EagerMachine
        with Cluster(forms.final, operands, make, devices, watch=watch) as cluster:
            outcome = cluster.run()
            if self.count_flops:
                self.count_flops(sum(getattr(machine, "matmul_flops", 0) for machine in cluster.machines.values()))
        return outcome


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """The executor is traced under JAX's defaults, however strict the user's settings are."""
    with (
        intercept(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.check_tracer_leaks(False),
        jax.default_matmul_precision("highest"),
    ):
        yield

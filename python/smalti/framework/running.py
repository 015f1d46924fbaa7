"""Runs steps in MLIR's pass manager, with verification and instrumentation around each."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import ExternalPass, PassManager

from smalti.framework.analyses import Analyses, Preserved
from smalti.framework.comparisons import UnorderedNotEqual
from smalti.framework.diagnostics import Collector, CompileError, Diagnostic, PassError
from smalti.framework.dialects import admit_declared, verify_declared
from smalti.framework.mistakes import run_guarded
from smalti.framework.passes import Pass


class NativePass(NamedTuple):
    """One of the C++ passes in jaxlib."""

    name: str
    text: str

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Step:
    """A pass in a pipeline, and the names of the ops that lead from the module down to where it runs."""

    action: Pass | NativePass
    nesting: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.action.name

    def __str__(self) -> str:
        return "".join(f"{name}(" for name in self.nesting) + str(self.action) + ")" * len(self.nesting)


class Instrumentation:
    """Observes a run. Each method gets the whole module, and may fail the run by raising PassError.

    One that changes no IR says `preserves = "all"`, as a pass does. Otherwise analyses last for one pass only.
    """

    preserves: ClassVar[Preserved] = ()

    def before_pass(self, step: Step, module: ir.Operation) -> None:
        pass

    def after_pass(self, step: Step, module: ir.Operation) -> None:
        pass

    def after_pass_failed(self, step: Step, module: ir.Operation) -> None:
        """Called in place of `after_pass`. The module may not verify."""


STEP_WATCHERS: list[Callable[[Step], None]] = []
"""Each is told of every step of every pipeline in the process, before it runs."""


class PipelineRun:
    """One run of a sequence of steps on one module. Calling it runs them, and returns the warnings and remarks."""

    def __init__(self, module: ir.Operation, instruments: Sequence[Instrumentation], verify_each: bool) -> None:
        self.module = self.anchor = module
        self.instruments = instruments
        self.verify_each = verify_each
        self.collector = Collector()
        self.unfinished: Step | None = None
        self.exception: BaseException | None = None
        self.analyses = Analyses(module)
        self.allows_unknown_ops = module.context.allow_unregistered_dialects

    def __call__(self, steps: Sequence[Step]) -> list[Diagnostic]:
        context = self.module.context
        admit_declared(context)
        manager = PassManager(self.module.name, context)
        manager.enable_verifier(False)  # `_after` verifies, once for each step.
        for number, step in enumerate(steps, 1):
            before = functools.partial(self._before, step)
            after = functools.partial(self._after, step, self.verify_each or number == len(steps))
            if isinstance(step.action, NativePass):
                not_equal = UnorderedNotEqual()
                if step.name == "cse":  # It folds nothing.
                    self._add(manager, "before", before)
                else:
                    self._add(manager, "before", before, not_equal.hide)
                manager.add(str(step))
                self._add(manager, "after", not_equal.restore, after)
            else:
                run = functools.partial(self._run_pass, step.action, step.nesting)
                self._add(manager, step.name, before, run, after)
        try:
            with context, self.module.location, self.collector.collecting(context), self.analyses.serving():
                manager.run(self.module)
            return self.collector.diagnostics
        except ir.MLIRError as error:
            self.collector.add_native(error)
        if self.exception is not None and not isinstance(self.exception, Exception):
            raise self.exception
        if not self.collector.failed:
            self._error(self.module, f"{self.unfinished} failed")
        if self.unfinished:
            for instrument in reversed(self.instruments):
                try:
                    instrument.after_pass_failed(self.unfinished, self.module)
                except PassError as error:
                    self.collector.diagnostics.append(error.diagnostic)
        raise CompileError(self.collector.diagnostics) from self.exception

    def _before(self, step: Step, module: ir.Operation) -> None:
        for instrument in self.instruments:
            instrument.before_pass(step, module)
            self.analyses.keep_only_for(instrument)
        for watcher in STEP_WATCHERS:
            watcher(step)
        self.analyses.start(step.action)
        self.collector.counts.clear()
        self.unfinished = step

    def _run_pass(self, action: Pass, nesting: tuple[str, ...], module: ir.Operation) -> None:
        """Runs a Python pass on each op that it is nested under, which MLIR's bindings cannot do by themselves."""
        run_guarded(action.name, action.run, self._anchors(module, nesting))

    def _anchors(self, op: ir.Operation, nesting: tuple[str, ...]) -> Iterator[ir.Operation]:
        if not nesting:
            self.anchor = op
            yield op
            self.anchor = self.module
            return
        for child in [child.operation for child in op.regions[0].blocks[0].operations]:
            if child.name == nesting[0] and len(child.regions[0].blocks):
                yield from self._anchors(child, nesting[1:])

    def _after(self, step: Step, verify: bool, module: ir.Operation) -> None:
        self.analyses.keep_only_for(step.action)
        errors = self._verification_errors(module) if verify else []
        for error in errors:
            culprit = step.name if self.verify_each else "the pipeline"
            note = Diagnostic("note", f"the IR does not verify after {culprit}", error.location)
            self.collector.diagnostics.append(dataclasses.replace(error, notes=(*error.notes, note)))
        if errors:
            return
        self.unfinished = None
        for instrument in reversed(self.instruments):
            instrument.after_pass(step, module)
            self.analyses.keep_only_for(instrument)

    def _verification_errors(self, module: ir.Operation) -> list[Diagnostic]:
        try:
            module.verify()
            verify_declared(module, self.allows_unknown_ops)
        except ir.MLIRError as error:
            return list(map(Diagnostic.from_mlir, error.error_diagnostics))
        except PassError as error:
            return [error.diagnostic]
        return []

    def _add(self, manager: PassManager, name: str, *functions: Callable[[ir.Operation], None]) -> None:
        """Adds Python functions as one pass. Exceptions become diagnostics, since none may unwind through C++."""

        def guarded(op: ir.Operation, handle: ExternalPass) -> None:
            try:
                with op.context.attach_diagnostic_handler(self.collector.take):
                    for function in functions:
                        if not self.collector.failed:
                            function(op)
            except PassError as error:
                self.collector.diagnostics.append(error.diagnostic)
            except CompileError as error:
                self.collector.diagnostics += error.diagnostics
                self.exception = error.__cause__
            except BaseException as error:
                self._crashed(self.anchor, error)
            if self.collector.failed:
                handle.signal_pass_failure()

        manager.add(guarded, name, name)

    def _crashed(self, op: ir.Operation, error: BaseException) -> None:
        """Reports an exception that is not a PassError, unless it is one that `Operation.walk` has wrapped."""
        latest = self.collector.latest_error
        if latest and isinstance(error, RuntimeError) and latest.message in str(error):
            self.collector.diagnostics.append(latest)
            return
        self.exception = error
        culprit = self.unfinished.name if self.unfinished else "an instrumentation"
        self._error(op, f"{culprit} raised {traceback.format_exception_only(error)[0].strip()}")

    def _error(self, op: ir.Operation, message: str) -> None:
        self.collector.diagnostics.append(Diagnostic("error", message, op.location))

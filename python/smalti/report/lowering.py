"""Records what the pipeline does to a kernel: the IR after each pass, the vector layouts, and the diagnostics."""

import dataclasses

from jaxlib.mlir import ir

from smalti.framework import CompileError, Diagnostic, Instrumentation, Pipeline, Step, source_line, walk
from smalti.layout import OUT_LAYOUT
from smalti.mosaic.custom_call import copy_module, is_lowered, is_sparse_core
from smalti.targets import Target

MAX_IR_LINES = 1500


@dataclasses.dataclass(frozen=True)
class Stage:
    """The first lines of the IR after one pass. `text` is None if the pass changed nothing."""

    name: str
    text: str | None
    line_count: int


@dataclasses.dataclass(frozen=True)
class VectorValue:
    """A vector in the IR with its layout. `name` is its SSA name in the last stage that has layouts."""

    name: str
    op: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    file: str
    line: int
    sublanes: int

    @property
    def kind(self) -> tuple[tuple[int, ...], str, str]:
        """The shape, element type and layout, which together decide how the value is drawn."""
        return self.shape, self.dtype, self.layout

    @property
    def type(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclasses.dataclass(frozen=True)
class Remark:
    """A diagnostic of the lowering, at the user's source line."""

    severity: str
    message: str
    file: str
    line: int


@dataclasses.dataclass(frozen=True)
class LoweringTrace:
    """Everything that a report shows of one kernel's lowering."""

    stages: tuple[Stage, ...] = ()
    values: tuple[VectorValue, ...] = ()
    named_after: str = ""
    """The pass whose output uses the names in `values`."""
    remarks: tuple[Remark, ...] = ()


def trace_lowering(kernel: ir.Module, pipeline: Pipeline, chip: Target) -> LoweringTrace:
    """Lowers a copy of the kernel and records each pass. If that fails, the errors are among the remarks."""
    module = copy_module(kernel)
    recorder = _Recorder(chip.sublanes)
    recorder.record("input", module.operation)
    diagnostics: list[Diagnostic] = []
    if not is_lowered(module) and not is_sparse_core(module):
        try:
            diagnostics += pipeline.run(module, [recorder], verify_each=False)
        except CompileError as error:
            if error.__cause__:
                raise
            diagnostics += error.diagnostics
    remarks = (Remark(found.severity, found.message, *(found.source or ("", 0))[:2]) for found in diagnostics)
    return LoweringTrace(tuple(recorder.stages), recorder.values, recorder.named_after, tuple(dict.fromkeys(remarks)))


class _Recorder(Instrumentation):
    """Keeps the IR after each pass, and the latest vector layouts."""

    preserves = "all"

    def __init__(self, sublanes: int) -> None:
        self.stages: list[Stage] = []
        self.values: tuple[VectorValue, ...] = ()
        self.named_after = ""
        self._previous = ""
        self._sublanes = sublanes

    def after_pass(self, step: Step, module: ir.Operation) -> None:
        self.record(step.name, module)

    def record(self, name: str, module: ir.Operation) -> None:
        text = module.get_asm()
        changed = text != self._previous
        self._previous = text
        start = "\n".join(text.split("\n", MAX_IR_LINES)[:MAX_IR_LINES])
        self.stages.append(Stage(name, start if changed else None, text.count("\n")))
        if changed and OUT_LAYOUT in text:
            self.values = _values(module, self._sublanes)
            self.named_after = name


def _values(module: ir.Operation, sublanes: int) -> tuple[VectorValue, ...]:
    """Lists the vectors that have a layout."""
    names = ir.AsmState(module)
    values = []
    for op in walk(module):
        if OUT_LAYOUT in op.attributes:
            file, line, _ = source_line(op.location) or ("", 0, 0)
            for result, layout in zip(op.results, op.attributes[OUT_LAYOUT], strict=True):
                if isinstance(result.type, ir.VectorType) and layout.value != "none":
                    shape, dtype = tuple(result.type.shape), str(result.type.element_type)
                    name = result.get_name(names)
                    values.append(VectorValue(name, op.name, shape, dtype, layout.value, file, line, sublanes))
    return tuple(values)

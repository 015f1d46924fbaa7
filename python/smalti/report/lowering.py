"""What becomes of a kernel on its way through the pipeline: its IR, its values' layouts, and the remarks."""

import dataclasses

from jaxlib.mlir import ir

from smalti.framework import CompileError, Diagnostic, Instrumentation, Pipeline, Step, source_line, walk
from smalti.layout import OUT_LAYOUT
from smalti.mosaic.custom_call import copy_module, is_lowered, is_sparse_core

MAX_IR_LINES = 1500


@dataclasses.dataclass(frozen=True)
class Stage:
    """The start of the IR after a pass, which has no text if the pass changed nothing."""

    name: str
    text: str | None
    line_count: int


@dataclasses.dataclass(frozen=True)
class Value:
    """A vector in the IR, under the name that it has in the last stage with layouts."""

    name: str
    op: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    file: str
    line: int

    @property
    def kind(self) -> tuple[tuple[int, ...], str, str]:
        return self.shape, self.dtype, self.layout

    @property
    def type(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclasses.dataclass(frozen=True)
class Remark:
    severity: str
    message: str
    file: str
    line: int


@dataclasses.dataclass(frozen=True)
class Lowering:
    stages: tuple[Stage, ...] = ()
    values: tuple[Value, ...] = ()
    named_after: str = ""
    """The pass after which the values have their names."""
    remarks: tuple[Remark, ...] = ()


def trace_lowering(kernel: ir.Module, pipeline: Pipeline) -> Lowering:
    """Lowers a copy of the kernel. If that fails, the errors are among the remarks."""
    module = copy_module(kernel)
    recorder = _Recorder()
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
    return Lowering(tuple(recorder.stages), recorder.values, recorder.named_after, tuple(dict.fromkeys(remarks)))


class _Recorder(Instrumentation):
    preserves = "all"

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.values: tuple[Value, ...] = ()
        self.named_after = ""
        self._previous = ""

    def after_pass(self, step: Step, module: ir.Operation) -> None:
        self.record(step.name, module)

    def record(self, name: str, module: ir.Operation) -> None:
        text = module.get_asm()
        changed, self._previous = text != self._previous, text
        start = "\n".join(text.split("\n", MAX_IR_LINES)[:MAX_IR_LINES])
        self.stages.append(Stage(name, start if changed else None, text.count("\n")))
        if changed and OUT_LAYOUT in text:
            self.values, self.named_after = _values(module), name


def _values(module: ir.Operation) -> tuple[Value, ...]:
    names, values = ir.AsmState(module), []
    for op in walk(module):
        if OUT_LAYOUT in op.attributes:
            file, line, _ = source_line(op.location) or ("", 0, 0)
            for result, layout in zip(op.results, op.attributes[OUT_LAYOUT], strict=True):
                if isinstance(result.type, ir.VectorType) and layout.value != "none":
                    shape, dtype = tuple(result.type.shape), str(result.type.element_type)
                    values.append(Value(result.get_name(names), op.name, shape, dtype, layout.value, file, line))
    return tuple(values)

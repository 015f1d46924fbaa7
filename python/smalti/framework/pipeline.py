"""Pipelines: sequences of passes that can be parsed, printed, edited and run."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Self, TypeAlias

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from smalti.framework import registry
from smalti.framework.diagnostics import Diagnostic
from smalti.framework.dialects import new_context
from smalti.framework.options import call_with_options, suggestion
from smalti.framework.passes import MODULE, Pass
from smalti.framework.running import Instrumentation, NativePass, PipelineRun, Step
from smalti.framework.syntax import Element, PipelineError, format_element, parse_elements
from smalti.targets import Target, get_target

Piece: TypeAlias = "str | Pass | Pipeline"

_ANCHORS = (MODULE, "func.func")
_scratch_context = functools.cache(new_context)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """An immutable sequence of steps. Each step runs on the whole module before the next begins.

    The edits return a new pipeline. They act on the first pass of the given name; `occurrence` picks another, as a
    list index does.
    """

    steps: tuple[Step, ...] = ()

    @classmethod
    def parse(cls, *pieces: Piece) -> Self:
        """Joins pipeline texts, passes and pipelines. Named pipelines expand; `builtin.module(...)` is optional."""
        return cls(tuple(step for piece in pieces for step in _steps(piece)))

    @property
    def names(self) -> list[str]:
        return [step.name for step in self.steps]

    def insert_before(self, name: str, piece: Piece, *, occurrence: int = 0) -> Self:
        index = self._index(name, occurrence)
        return self._splice(index, index, piece)

    def insert_after(self, name: str, piece: Piece, *, occurrence: int = 0) -> Self:
        index = self._index(name, occurrence) + 1
        return self._splice(index, index, piece)

    def replace(self, name: str, piece: Piece, *, occurrence: int = 0) -> Self:
        index = self._index(name, occurrence)
        return self._splice(index, index + 1, piece)

    def remove(self, name: str, *, occurrence: int = 0) -> Self:
        return self.replace(name, "", occurrence=occurrence)

    def for_target(self, target: str | Target) -> Self:
        """Returns the pipeline with each pass set to this chip. Raises ValueError if a pass names another chip."""
        chip = get_target(target)
        bound = (step.action.for_target(chip) if isinstance(step.action, Pass) else step.action for step in self.steps)
        return type(self)(tuple(Step(action, step.nesting) for action, step in zip(bound, self.steps, strict=True)))

    def run(
        self,
        module: "ir.Module | ir.Operation",
        instrumentation: Iterable[Instrumentation] = (),
        *,
        verify_each: bool = True,
    ) -> list[Diagnostic]:
        """Transforms the module in place, and returns the warnings and remarks. Raises CompileError on failure.

        The module is verified after each pass, or without `verify_each` only after the last.
        """
        op = module.operation
        if op.name != MODULE:
            raise PipelineError(f"a pipeline runs on a {MODULE}, not on a {op.name}")
        registry.load_installed_plugins()
        return PipelineRun(op, tuple(instrumentation), verify_each)(self.steps)

    def __str__(self) -> str:
        return f"{MODULE}({_format(self.steps, 0)})"

    def _index(self, name: str, occurrence: int) -> int:
        found = [index for index, step in enumerate(self.steps) if step.name == name]
        if not found:
            raise PipelineError(f"{self} has no pass '{name}'{suggestion(name, self.names)}")
        if not -len(found) <= occurrence < len(found):
            raise PipelineError(f"'{name}' has no occurrence {occurrence}: the pipeline runs it {len(found)} time(s)")
        return found[occurrence]

    def _splice(self, start: int, stop: int, piece: Piece) -> Self:
        return type(self)((*self.steps[:start], *_steps(piece), *self.steps[stop:]))


def is_known(name: str) -> bool:
    """Returns whether a pass or a pipeline has this name, in Python or in jaxlib."""
    try:
        if not registry.lookup(name):
            PassManager(MODULE, _scratch_context()).add(name)
    except ValueError as error:
        return "does not refer to a registered pass" not in str(error)
    return True


def _format(steps: Iterable[Step], depth: int) -> str:
    parts = []
    for nest, group in itertools.groupby(steps, lambda step: step.nesting[depth : depth + 1]):
        if nest:
            parts.append(f"{nest[0]}({_format(group, depth + 1)})")
        else:
            parts += [str(step.action) for step in group]
    return ",".join(parts)


def _steps(piece: object, nesting: tuple[str, ...] = (), expanding: Sequence[str] = ()) -> Iterator[Step]:
    """Flattens a piece into steps. `expanding` has the named pipelines that lead here, to catch recursion."""
    if isinstance(piece, Pass):
        yield _nest(piece, nesting)
    elif isinstance(piece, Pipeline):
        yield from (Step(step.action, nesting + step.nesting) for step in piece.steps)
    elif isinstance(piece, str):
        for element in parse_elements(piece):
            inner = element.nesting[1:] if element.nesting[:1] in ((MODULE,), ("any",)) else element.nesting
            yield from _resolve(element._replace(nesting=nesting + inner), expanding)
    else:
        raise TypeError(f"expected the text of a pipeline, an instance of a pass or a Pipeline, not {piece!r}")


def _resolve(element: Element, expanding: Sequence[str]) -> Iterator[Step]:
    for anchor in element.nesting:
        if anchor not in _ANCHORS:
            raise PipelineError(f"passes nest under {' or '.join(_ANCHORS)}, not under '{anchor}'")
    if element.name in expanding:
        raise PipelineError(f"the pipeline {element.name} contains itself")
    if entry := registry.lookup(element.name):
        piece = call_with_options(element.name, entry.factory, element.options)
        yield from _steps(piece, element.nesting, (*expanding, element.name))
    else:
        yield _native(element)


def _nest(action: Pass, nesting: tuple[str, ...]) -> Step:
    """Returns the step for a Python pass, nested under its anchor."""
    enclosing = nesting[-1] if nesting else MODULE
    if action.anchor == enclosing:
        return Step(action, nesting)
    if enclosing != MODULE:
        raise PipelineError(f"{action.name} runs on a {action.anchor}, so it cannot be nested under {enclosing}")
    return Step(action, (*nesting, action.anchor))


def _native(element: Element) -> Step:
    """Returns the step for one of jaxlib's passes, after MLIR has checked its name and options."""
    step = Step(NativePass(element.name, format_element(element.name, element.options)), element.nesting)
    try:
        PassManager(MODULE, _scratch_context()).add(str(step))
    except ValueError as error:
        if not is_known(element.name):
            hint = suggestion(element.name, [*registry.registered(), *registry.NATIVE_PASSES])
            raise PipelineError(f"unknown pass '{element.name}'{hint}") from None
        reason = re.sub(r"^<Pass-Options-Parser>: ", "", str(error).strip().partition("\n")[0])
        raise PipelineError(f"{step.action}: {reason}") from None
    return step

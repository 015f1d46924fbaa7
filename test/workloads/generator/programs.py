"""Represents a kernel as steps of source text, and shrinks one to the steps that make it fail."""

import dataclasses
import re
import textwrap
import zlib

import numpy as np

from workloads.generator.reference import Value


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A kernel's argument. In a kernel's source it is that argument's annotation."""

    dtype: str
    shape: tuple[int, ...]
    space: str = "vmem"

    def __str__(self):
        changed = [field.name for field in dataclasses.fields(self)[2:] if getattr(self, field.name) != field.default]
        options = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        return f"{type(self).__name__}({self.dtype}, {self.shape}{options})"

    @property
    def is_blocked(self):
        """Whether each step of a grid has a block of its own."""
        return self.space == "vmem" and len(self.shape) >= 2


@dataclasses.dataclass(frozen=True)
class Input(Buffer):
    between: tuple[int, int] | None = None
    """Holds random integers in this closed range. Without one it holds 0, 1, 2 and so on."""

    def contents(self, name, step=0):
        if self.between is None:
            return Value(np.arange(self.shape[0]), self.dtype)
        rng = np.random.default_rng([zlib.crc32(name.encode()), step if self.is_blocked else 0])
        return Value(rng.integers(*self.between, self.shape, endpoint=True), self.dtype)


class Output(Buffer):
    pass


class Scratch(Buffer):
    pass


@dataclasses.dataclass(frozen=True)
class Variable:
    name: str
    dtype: str
    shape: tuple[int, ...]
    between: tuple[int, int] = (0, 1)

    rank = property(lambda self: len(self.shape))

    def __str__(self):
        return self.name


@dataclasses.dataclass(frozen=True)
class Step:
    """Statements that define one variable, and write only to buffers of their own."""

    kind: str
    result: Variable
    lines: tuple["str | Indented", ...]

    def __str__(self):
        return "\n".join(map(str, self.lines))


@dataclasses.dataclass(frozen=True)
class Indented:
    steps: tuple[Step, ...]

    def __str__(self):
        return textwrap.indent("\n".join(map(str, self.steps)), "    ")


def _all_steps(steps):
    for step in steps:
        for line in step.lines:
            yield from _all_steps(line.steps) if isinstance(line, Indented) else ()
        yield step


def _rewritten(steps, rewrite):
    """Replaces each step, at every depth, by what `rewrite` returns for it, or drops it for None."""

    def inside(line):
        return Indented(_rewritten(line.steps, rewrite)) if isinstance(line, Indented) else line

    kept = filter(None, map(rewrite, steps))
    return tuple(dataclasses.replace(step, lines=tuple(map(inside, step.lines))) for step in kept)


def names_in(text):
    return re.findall(r"\b[a-z]\d*\b", text)


def loaded(variable, name):
    """Returns an input that holds something like the variable, and the expression that reads it."""
    between = tuple(int(np.clip(bound, -(2**31), 2**32 - 1)) for bound in variable.between)
    if variable.rank:
        return Input(variable.dtype, variable.shape, between=between), f"{name}[...]"
    return Input(variable.dtype, (1, 1), between=between), f"{name}[...].reshape(())"


@dataclasses.dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    buffers: dict[str, Buffer]
    results: tuple[Variable, ...]
    grid: int | None = None
    dynamic_grid: bool = False

    def all_steps(self):
        return list(_all_steps(self.steps))

    @property
    def source(self):
        lines, buffers = [str(step) for step in self.steps], dict(self.buffers)
        for result in self.results:
            name = f"o{result.name[1:]}"
            if result.rank:
                buffers[name], store = Output(result.dtype, result.shape), f"[...] = {result}"
            elif result.dtype in ("f32", "i32"):
                buffers[name], store = Output(result.dtype, (1,), "smem"), f"[0] = {result}"
            else:
                buffers[name], store = Output(result.dtype, (1, 1)), f"[...] = {result}.reshape((1, 1))"
            lines.append(name + store)
        body = "\n".join(lines)
        used = [name for role in (Input, Output, Scratch) for name in buffers if isinstance(buffers[name], role)]
        arguments = "".join(f"    {name}: {buffers[name]},\n" for name in used if name in names_in(body))
        grid = f"grid, dynamic_grid = {self.grid}, {self.dynamic_grid}\n" if self.grid else ""
        return f"{grid}def kernel(\n{arguments}):\n{textwrap.indent(body, '    ')}\n"

    def pruned(self):
        """Returns the program without the steps that no result needs."""
        text = "\n".join(map(str, [*self.steps, *self.results]))
        unused = {
            step.result
            for step in self.all_steps()
            if names_in(text).count(step.result.name) == names_in(str(step)).count(step.result.name)
        }
        steps = _rewritten(self.steps, lambda step: None if step.result in unused else step)
        return dataclasses.replace(self, steps=steps).pruned() if unused else self

    def _smaller(self):
        for step in self.steps:
            if self.results != (step.result,):
                yield dataclasses.replace(self, results=(step.result,))
        if self.grid and "program_id" not in self.source:
            yield dataclasses.replace(self, grid=None)
        for step in reversed(self.all_steps()):
            name = f"y{step.result.name[1:]}"
            buffer, expression = loaded(step.result, name)
            if step.kind != "input":
                load = Step("input", step.result, (f"{step.result} = {expression}",))
                steps = _rewritten(self.steps, lambda other, step=step, load=load: load if other == step else other)
                yield dataclasses.replace(self, steps=steps, buffers=self.buffers | {name: buffer})


def shrink(program, still_fails):
    """Returns a smallest program that still fails: no result can be dropped, and no step replaced by an input."""
    tried = {program.source}
    while True:
        for candidate in map(Program.pruned, program._smaller()):
            size = (len(candidate.results), sum(step.kind != "input" for step in candidate.all_steps()))
            if candidate.source in tried or size > (len(program.results), len(program.all_steps())):
                continue
            tried.add(candidate.source)
            if still_fails(candidate.source):
                program = candidate
                break
        else:
            return program

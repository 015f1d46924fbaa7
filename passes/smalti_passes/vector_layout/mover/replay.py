"""Emits the ops that the mover's plans call for."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from smalti.layout import VectorLayout
from smalti_passes.vector_layout.mover import patterns
from smalti_passes.vector_layout.mover.memory import Memory
from smalti_passes.vector_layout.mover.moves import Shape, View
from smalti_passes.vector_layout.mover.planner import Plan, PlanStep
from smalti_passes.vector_layout.mover.schedule import is_splat, schedule
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.vregs import Vregs


@dataclasses.dataclass(eq=False, slots=True)
class VregArray:
    """A vector in vregs, which are listed in the row-major order of its vreg grid."""

    shape: Shape
    element: str
    layout: VectorLayout
    vregs: list[Node]

    @property
    def placement(self) -> VectorLayout:
        return self.layout

    @property
    def view(self) -> View:
        return View.of(self, self.shape)

    @property
    def grid(self) -> np.ndarray:
        """A new array of the vregs, in the shape of the vreg grid."""
        return as_grid(self.vregs, self.layout.vreg_grid(self.shape))


def as_grid(vregs: Sequence[Node], shape: Sequence[int]) -> np.ndarray:
    """Returns the vregs as an array of this shape. That is much quicker than `np.array`, which inspects each."""
    return np.fromiter(vregs, object, len(vregs)).reshape(shape)


def element_in(view: View) -> str:
    """Returns the element type of a view of vregs or of memory."""
    source = view.sources[0]
    assert isinstance(source, VregArray | Memory)
    return source.element


def materialize(vregs: Vregs, view: View, layout: VectorLayout, element: str = "", unsigned: bool = False) -> VregArray:
    """Puts a view in vregs. With `element`, also rounds its floats, or extends or truncates its integers, to that."""
    first, placements = view.sources[0], view.placements
    if isinstance(first, VregArray) and not element:
        if view.is_source and first.layout == layout:
            return first
        if is_splat(view.move, placements, layout):
            return VregArray(view.shape, first.element, layout, first.vregs * math.prod(layout.vreg_grid(view.shape)))
    found = schedule(view.move, placements, layout, vregs.chip, bool(element))
    vregs.reserve(found.least_ops)
    replay = _Replay(vregs, view, layout, element, unsigned)
    made = []
    for plan, anchors in found.runs:
        made += replay.run(plan, anchors)
    return VregArray(view.shape, replay.element, layout, made)


class _Replay:
    """Emits plans for one view in one layout."""

    def __init__(self, vregs: Vregs, view: View, layout: VectorLayout, element: str, unsigned: bool) -> None:
        self.vregs = vregs
        self.sources = view.sources
        self.layout = layout
        self.unsigned = unsigned
        self.converts_floats = element[:1] in ("f", "b")
        self.element = element or element_in(view)
        self.type = vregs.type(self.element, layout.bitwidth)
        self.word = "f32" if self.converts_floats or self.element == "f32" else "i32"
        self.word_type = vregs.word_type(self.word)
        self.packed = self.element if self.converts_floats else f"i{layout.bitwidth}"
        self.patterns: dict[patterns.Recipe, Node] = {}

    def run(self, plan: Plan | None, anchors: list[int]) -> list[Node]:
        """Emits the plan once for each anchor, and returns the vregs."""
        type_, cast = self.type, self.vregs.cast
        if plan is None:
            return [self.vregs.zero(type_)] * len(anchors)
        return [vreg if vreg.type == type_ else cast(vreg, type_) for vreg in self.results(plan, anchors)]

    def results(self, plan: Plan, anchors: list[int]) -> Iterable[Node]:
        """Emits the plan lazily, so that each vreg is finished before the next begins."""
        *steps, result = plan.steps
        fetched = {number: self.fetch(step, anchors) for number, step in enumerate(steps) if not step.inputs}
        if len(steps) == 1:
            return fetched[0]
        last = steps[-1]
        only_packs = (
            last.name == "pack" and last.inputs == tuple(range(len(fetched))) and len(steps) == len(fetched) + 1
        )
        if only_packs and (pack := self.vregs.packer(last.argument, self.packed)):  # The usual narrowing, made quick.
            cast, word = self.vregs.cast, self.word_type
            groups = zip(*fetched.values(), strict=True)
            return (pack(tuple([one if one.type == word else cast(one, word) for one in group])) for group in groups)
        return (self.once(steps, fetched)[result.inputs[0]] for _ in anchors)

    def fetch(self, step: PlanStep, anchors: list[int]) -> Iterator[Node]:
        """Yields the vreg that a "take" or a "load" gets from its source, for each anchor."""
        number, offset, *form = step.argument
        source = self.sources[number]
        if isinstance(source, VregArray):
            size, vregs = source.layout.rows * source.layout.lanes, source.vregs
            return iter([vregs[anchor // size + offset] for anchor in anchors])
        assert isinstance(source, Memory)
        word_row = 32 * self.layout.lanes // source.placement.bitwidth
        return source.loads(self.vregs, [anchor // word_row + offset for anchor in anchors], *form)

    def once(self, steps: list[PlanStep], fetched: dict[int, Iterator[Node]]) -> list[Node]:
        """Emits each step for the next anchor."""
        made: list[Node] = []
        for number, step in enumerate(steps):
            made.append(self.emit(step, [made[at] for at in step.inputs]) if step.inputs else next(fetched[number]))
        return made

    def emit(self, step: PlanStep, inputs: list[Node]) -> Node:
        vregs = self.vregs
        name, _, argument = step
        if name == "unpack":
            number, part = argument
            source = self.sources[number]
            assert isinstance(source, VregArray)
            packed = source.element if self.converts_floats else f"i{source.layout.bitwidth}"
            return vregs.unpack(vregs.cast(inputs[0], vregs.type(packed)), part, self.word, self.unsigned)
        words = [vregs.cast(vreg, self.word_type) for vreg in inputs]
        match name:
            case "pack":
                parts = dict(zip(argument, words, strict=True))
                return vregs.pack([parts.get(part) for part in range(self.layout.packing)], self.packed)
            case "select":
                return vregs.select(self.pattern(argument), *words)
            case "sublanes" | "lanes":
                return vregs.rotate(words[0], argument, 1 if name == "lanes" else 0)
            case "pick":
                return vregs.pick_sublanes(words[0], argument)
            case "gather" | "gather-sublanes":
                return vregs.gather(words[0], self.pattern(argument), 1 if name == "gather" else 0)
            case "diagonal":
                return vregs.diagonal(words[0], argument)
            case "shift":
                return vregs.arith("shli" if argument > 0 else "shrui", words[0], abs(argument))
        return vregs.blend(self.pattern(argument), words[0], words[1], self.layout.bitwidth)

    def pattern(self, recipe: patterns.Recipe) -> Node:
        if recipe not in self.patterns:
            self.patterns[recipe] = patterns.build(self.vregs, recipe)
        return self.patterns[recipe]

"""Carries out the mover's plans."""

import dataclasses
import math
from typing import Any

import numpy as np

from smalti.layout import VectorLayout
from smalti_passes.vector_layout.mover import patterns
from smalti_passes.vector_layout.mover.moves import Shape, View
from smalti_passes.vector_layout.mover.planner import Plan
from smalti_passes.vector_layout.mover.schedule import is_splat, schedule
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.vregs import Vregs


@dataclasses.dataclass(eq=False, slots=True)
class Tensor:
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
        return np.fromiter(self.vregs, object, len(self.vregs)).reshape(self.layout.vreg_grid(self.shape))


def materialize(vregs: Vregs, view: View, layout: VectorLayout, element: str = "", unsigned: bool = False) -> Tensor:
    """Puts a view in vregs. With `element`, its floats are rounded or its integers extended or cut to that type."""
    first, converts = view.sources[0], bool(element)
    if view.move.name == "source" and first.placement == layout and not converts:
        return first  # type: ignore[no-any-return]
    placements = tuple(source.placement for source in view.sources)
    if not converts and is_splat(view.move, placements, layout):
        return Tensor(view.shape, first.element, layout, first.vregs * math.prod(layout.vreg_grid(view.shape)))
    found = schedule(view.move, placements, layout, vregs.chip, converts)
    vregs.reserve(found.least_ops)
    replay = _Replay(vregs, view.sources, layout, element, unsigned)
    made = [vreg for plan, anchors in found.runs for vreg in replay.run(plan, anchors)]
    return Tensor(view.shape, element or first.element, layout, made)


class _Replay:
    def __init__(self, vregs: Vregs, sources: Any, layout: VectorLayout, element: str, unsigned: bool) -> None:
        self.vregs, self.sources, self.layout, self.unsigned = vregs, sources, layout, unsigned
        self.converts_floats = element[:1] in ("f", "b")
        self.element = element or sources[0].element
        self.type = vregs.type(self.element, layout.bitwidth)
        self.word = "f32" if self.converts_floats or self.element == "f32" else "i32"
        self.word_type = vregs.type(self.word)
        self.patterns: dict[Any, Node] = {}

    def run(self, plan: Plan | None, anchors: list[int]) -> list[Node]:
        """A vreg for each anchor."""
        if plan is None:
            return [self.vregs.zero(self.type)] * len(anchors)
        *steps, (_, (last,), _) = plan.steps
        fetched = [self.fetched(name, anchors, argument) for name, _, argument in steps]
        results = fetched[0] if len(steps) == 1 else (self.once(steps, fetched)[last] for _ in anchors)
        return [vreg if vreg.type == self.type else self.vregs.cast(vreg, self.type) for vreg in results]

    def fetched(self, name: str, anchors: list[int], argument: Any) -> Any:
        """An iterator of what a step gets from its source for each anchor, or None if it has other steps as inputs."""
        if name not in ("take", "load"):
            return None
        source, offset = self.sources[argument[0]], argument[1]
        if name == "take":
            size = source.layout.rows * source.layout.lanes
            return iter([source.vregs[anchor // size + offset] for anchor in anchors])
        bits, word_row = source.placement.bitwidth, 32 * self.layout.lanes
        return source.loads(self.vregs, [anchor * bits // word_row + offset for anchor in anchors], *argument[2:])

    def once(self, steps: list[tuple[str, tuple[int, ...], Any]], fetched: list[Any]) -> list[Node]:
        made: list[Node] = []
        for (name, inputs, argument), ready in zip(steps, fetched, strict=True):
            made.append(next(ready) if ready else self.step(name, [made[number] for number in inputs], argument))
        return made

    def step(self, name: str, inputs: list[Node], argument: Any) -> Node:
        vregs = self.vregs
        if name == "unpack":
            source = self.sources[argument[0]]
            packed = source.element if self.converts_floats else f"i{source.layout.bitwidth}"
            return vregs.unpack(vregs.cast(inputs[0], vregs.type(packed)), argument[1], self.word, self.unsigned)
        words = [vregs.cast(vreg, self.word_type) for vreg in inputs]
        match name:
            case "pack":
                parts = dict(zip(argument, words, strict=True))
                packed = self.element if self.converts_floats else f"i{self.layout.bitwidth}"
                return vregs.pack([parts.get(part) for part in range(self.layout.packing)], packed)
            case "select":
                return vregs.select(self.pattern(argument), *words)
            case "sublanes" | "lanes":
                return vregs.rotate(words[0], argument, int(name == "lanes"))
            case "pick":
                return vregs.pick_sublanes(words[0], argument)
            case "gather" | "gather-sublanes":
                return vregs.gather(words[0], self.pattern(argument), int(name == "gather"))
            case "diagonal":
                return vregs.diagonal(words[0], argument)
            case "shift":
                return vregs.arith("shli" if argument > 0 else "shrui", words[0], abs(argument))
        return vregs.blend(self.pattern(argument), words[0], words[1], self.layout.bitwidth)

    def pattern(self, recipe: patterns.Recipe) -> Node:
        if recipe not in self.patterns:
            self.patterns[recipe] = patterns.build(self.vregs, recipe)
        return self.patterns[recipe]

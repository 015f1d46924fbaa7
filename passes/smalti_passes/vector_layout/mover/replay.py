"""Carries out the mover's plans."""

import dataclasses
import math
from typing import Any

import numpy as np

from smalti.layout import VectorLayout
from smalti.mosaic.graph import Op
from smalti_passes.vector_layout.mover import patterns
from smalti_passes.vector_layout.mover.moves import Buffer, Shape, View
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


@dataclasses.dataclass(eq=False, slots=True)
class Memory:
    """What a load sees. `base` is the run-time part of the row of `flat`; loads are placed at `site`."""

    placement: Buffer
    element: str
    flat: Node
    base: Node | None
    site: Op

    def row(self, vregs: Vregs, offset: int) -> Node:
        return vregs.scalar(offset, "index") if self.base is None else vregs.arith("addi", self.base, offset)

    def load(self, vregs: Vregs, row: int, stride: int, sublanes: tuple[bool, ...]) -> Node:
        # An address cannot be negative, even if the sublanes that it would serve are not loaded.
        skipped = sublanes.index(True) if row < 0 else 0
        here, cause, vregs.site, vregs.cause = vregs.site, vregs.cause, self.site, self.site
        enabled = sublanes[skipped:] + sublanes[:skipped]
        vreg = vregs.load(self.flat, self.row(vregs, row + skipped * stride), stride, enabled)
        vregs.site, vregs.cause = here, cause
        return vregs.rotate(vreg, skipped, 0) if skipped else vreg


def materialize(vregs: Vregs, view: View, layout: VectorLayout, element: str = "", unsigned: bool = False) -> Tensor:
    """Puts a view in vregs. With `element`, its floats are rounded or its integers extended or cut to that type."""
    first, converts = view.sources[0], bool(element)
    if view.move.name == "source" and first.placement == layout and not converts:
        return first  # type: ignore[no-any-return]
    placements = tuple(source.placement for source in view.sources)
    if not converts and is_splat(view.move, placements, layout):
        return Tensor(view.shape, first.element, layout, first.vregs * math.prod(layout.vreg_grid(view.shape)))
    found = schedule(view.move, placements, layout, vregs.chip, converts)
    vregs.reserve(int(found.estimate(lambda plan: len(plan.steps) / 2 - 1)))
    replay = _Replay(vregs, view.sources, layout, element, unsigned)
    made = [
        replay.run(found.plan(pattern), anchor) for pattern, anchor in zip(found.patterns, found.anchors, strict=True)
    ]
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

    def run(self, plan: Plan | None, anchor: int) -> Node:
        if plan is None:
            return self.vregs.zero(self.type)
        made: list[Node] = []
        for name, inputs, argument in plan.steps[:-1]:
            if name == "take":
                source = self.sources[argument[0]]
                made.append(source.vregs[anchor // (source.layout.rows * source.layout.lanes) + argument[1]])
            elif name == "load":
                source = self.sources[argument[0]]
                row = anchor * source.placement.bitwidth // (32 * self.layout.lanes) + argument[1]
                made.append(source.load(self.vregs, row, argument[2], argument[3]))
            else:
                made.append(self.step(name, [made[number] for number in inputs], argument))
        return self.vregs.cast(made[plan.steps[-1][1][0]], self.type)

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
                return vregs.op("tpu.broadcast_in_sublanes", words[0], lane=f"{argument} : i32")
            case "shift":
                return vregs.arith("shli" if argument > 0 else "shrui", words[0], abs(argument))
        return blend(vregs, self.pattern(argument), *words)

    def pattern(self, recipe: patterns.Recipe) -> Node:
        if recipe not in self.patterns:
            self.patterns[recipe] = patterns.build(self.vregs, recipe)
        return self.patterns[recipe]


def blend(vregs: Vregs, bits: Node, chosen: Node, other: Node) -> Node:
    """A select of single bits."""
    return vregs.arith("xori", other, vregs.arith("andi", vregs.arith("xori", chosen, other), bits))

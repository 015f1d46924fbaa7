"""Chooses a layout for every vector of a function, by price.

An op that only moves elements has nothing to choose: its result is a view of the results of ops that do, and the
mover prices putting that view in whatever layout a user wants. So the function is a graph of choices joined by priced
edges. Stores pass their wishes backwards; a forward sweep finds what each option costs with the best of all that leads
to it; a backward sweep then picks, knowing what the users have picked. This is exact on a tree.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from smalti.framework import PassError
from smalti.layout import VectorLayout
from smalti.mosaic.graph import Carry, Op, Value, carried
from smalti_passes.vector_layout.annotations import LaidOut
from smalti_passes.vector_layout.mover import Placed, Unmappable, View, can_hold, natural_layouts, price_of_view
from smalti_passes.vector_layout.program import over_budget
from smalti_passes.vector_layout.rule import Option, Rule, Setting, rule_for, vectors, vreg_count
from smalti_passes.vector_layout.rules.control import Yield

_MOST_OFFERS = 3
_HOPELESS_TIMES, _HOPELESS_MARGIN = 4, 64
"""An option that by itself is so much dearer than another with its operands' movement is not priced further."""


@dataclasses.dataclass(eq=False, slots=True)
class _Choice:
    """`options` are those still open, best first; `costs` say how much dearer each is than the best."""

    weight: float
    options: list[Option] = dataclasses.field(default_factory=list)
    costs: list[float] = dataclasses.field(default_factory=list)
    demands: dict[tuple[View, VectorLayout], float] = dataclasses.field(default_factory=dict)

    def rank(self, options: Sequence[Option], costs: Sequence[float]) -> None:
        """Of two that cost the same, the more replicated is never worse."""
        if len(options) == 1:
            self.options, self.costs = list(options), [0]
            return
        spread = [sum(layout.offsets.count(None) for layout in option.results) for option in options]
        order = sorted(range(len(options)), key=lambda at: (costs[at], -spread[at]))
        order = [at for at in order if costs[at] < math.inf] or order
        self.options = [options[at] for at in order]
        self.costs = [costs[at] - costs[order[0]] if costs[at] < math.inf else 0 for at in order]

    def close(self) -> Option:
        del self.options[1:], self.costs[1:]
        return self.options[0]


@dataclasses.dataclass(eq=False, slots=True)
class _Result:
    """A source of views: one result of a choice. `share` spreads its cost among its users."""

    choice: _Choice
    position: int
    share: float

    @property
    def placement(self) -> VectorLayout:
        return self.choice.options[0].results[self.position]


class Solver(Setting):
    """With `greedy`, each op takes what is cheapest given the ops before it, and keeps to that."""

    def __init__(self, function: LaidOut, budget: int, greedy: bool = False) -> None:
        super().__init__(function)
        self.budget, self.greedy = budget, greedy
        self.rules = {op: rule_for(op) for op in self.graph.vector_ops()}
        self.views: dict[Value, View] = {}
        self.wanted: dict[Value, list[VectorLayout]] = defaultdict(list)
        self.choices: dict[Op, _Choice] = {}
        self.carries: dict[tuple[Op, int], tuple[Carry, _Choice]] = {}
        for op in self.rules:
            for carry in carried(op) if op.regions else ():
                self.carries |= dict.fromkeys(carry.uses, (carry, _Choice(carry.values[0].scope.weight)))

    def run(self) -> None:
        """Sets `layout` on every vector, and `in_layouts` on every op that has vectors."""
        forwards, backwards = list(self.rules), list(reversed(self.rules))
        sweeps = [(self.measure, forwards), (self.wish, backwards), (self.weigh, forwards), (self.pick, backwards)]
        for step, ops in (*(sweeps[::2] if self.greedy else sweeps), (self.settle, forwards)):
            for op in ops:
                try:
                    step(op)
                except Unmappable as error:
                    raise PassError(op.ir, str(error)) from None
        for op in backwards:
            if op not in self.choices and not isinstance(self.rules[op], Yield):
                self.label(op)
        for op in forwards:
            op.in_layouts = op.in_layouts or [value.layout for value in op.operands]

    def measure(self, op: Op) -> None:
        for value in op.results:
            if value.shape is not None and vreg_count(value.shape, self.native(value)) > self.budget:
                raise over_budget(op, self.budget)

    def wish(self, op: Op) -> None:
        rule, wanted = self.rules[op], [layout for value in op.results for layout in self.wanted.get(value, ())]
        if isinstance(rule, Yield) or (op.results and not wanted):
            return
        operands = vectors(op.operands)
        if op.name in ("vector.shape_cast", "tpu.reshape"):
            layouts = wanted if operands[0].shape[-2:] == op.result.shape[-2:] else []
            wishes: list[tuple[VectorLayout, ...]] = [(layout,) for layout in layouts]
        elif rule.passes_wishes:
            options = sorted(rule.options(op, self, (), wanted), key=lambda option: option.price)
            wishes = [option.operands for option in options[: _MOST_OFFERS if op.results else 1]]
        else:
            return
        for wish in wishes:
            for value, layout in zip(operands, wish, strict=True):
                own = self.wanted[value]
                if layout != self.native(value) and layout not in own and len(own) < _MOST_OFFERS:
                    own.append(layout)

    def weigh(self, op: Op) -> None:
        rule = self.rules[op]
        if isinstance(rule, Yield):
            return self.weigh_carries(op)
        operands = vectors(op.operands)
        view = rule.as_view(op, self, [self.views[value] for value in operands])
        if view is not None:
            self.views[op.result] = view
            return
        choice = self.choices[op] = _Choice(op.scope.weight)
        self.rank(op, rule, choice, [layout for value in vectors(op.results) for layout in self.wanted.get(value, ())])
        for position, value in enumerate(vectors(op.results)):
            self.define(value, choice, position)
        if self.greedy:
            choice.close()

    def rank(self, op: Op, rule: Rule, choice: _Choice, wanted: Sequence[VectorLayout]) -> None:
        operands, weight = vectors(op.operands), choice.weight
        offered = (
            list(dict.fromkeys(layout for value in operands for layout in self.offers(value))) if rule.adapts else []
        )
        options = list(rule.options(op, self, offered, wanted))
        costs = [option.price * weight for option in options]
        hopeless = math.inf
        for at, option in enumerate(options if len(options) > 1 else ()):
            if costs[at] > hopeless:
                costs[at] = math.inf
                continue
            for value, layout in zip(operands, option.operands, strict=True):
                costs[at] += self.edge(self.views[value], layout, weight)
            if option.results and operands and None not in option.operands[0].offsets:
                hopeless = min(hopeless, _HOPELESS_TIMES * costs[at] + _HOPELESS_MARGIN * weight)
        choice.rank(options, costs)

    def weigh_carries(self, op: Op) -> None:
        for position, value in enumerate(op.operands):
            if (op, position) in self.carries:
                carry, choice = self.carries[op, position]
                if not choice.options:
                    wanted = (layout for own in carry.values for layout in self.wanted.get(own, ()))
                    layouts = _carriable([*self.offers(value), *wanted, self.native(value)], value.shape)
                    choice.options = [Option((), (layout,)) for layout in layouts]
                    choice.costs = [vreg_count(value.shape, layout) * choice.weight for layout in layouts]
                    for own in carry.values:
                        self.define(own, choice, 0)
                edges = [self.edge(self.views[value], one.results[0], op.scope.weight) for one in choice.options]
                choice.rank(choice.options, [sum(pair) for pair in zip(choice.costs, edges, strict=True)])
                if self.greedy:
                    choice.close()

    def define(self, value: Value, choice: _Choice, position: int) -> None:
        self.views[value] = View.of(_Result(choice, position, 1 / max(len(value.uses), 1)), value.shape)

    def offers(self, value: Value) -> Iterable[VectorLayout]:
        view = self.views[value]
        first = view.sources[0]
        if view.move.name == "source" and isinstance(first, _Result):
            return [option.results[first.position] for option in first.choice.options[:_MOST_OFFERS]]
        native = VectorLayout.native(first.placement.bitwidth, len(view.shape), self.chip.sublanes, self.chip.lanes)
        return natural_layouts(view.move, tuple(source.placement for source in view.sources), native)

    def edge(self, view: View, layout: VectorLayout, weight: float) -> float:
        """The least that it takes to have a view in a layout."""
        first = view.sources[0]
        if isinstance(first, Placed) or len(view.sources) > 1:
            return weight * price_of_view(view.move, tuple(one.placement for one in view.sources), layout, self.chip)
        # What does not change in a loop is moved once, outside it.
        best, weight = math.inf, min(weight, first.choice.weight)
        for option, cost in zip(first.choice.options[: _MOST_OFFERS + 1], first.choice.costs, strict=False):
            if view.move.name == "source" and option.results[first.position] == layout:
                return float(cost * first.share)
        for option, cost in zip(first.choice.options[:_MOST_OFFERS], first.choice.costs, strict=False):
            if cost * first.share < best:
                price = price_of_view(view.move, (option.results[first.position],), layout, self.chip)
                best = min(best, cost * first.share + weight * price)
        return best

    def pick(self, op: Op) -> None:
        if op in self.choices:
            layouts = self.picked(self.choices[op]).operands
        else:
            carries = (self.carries.get((op, position)) for position in range(len(op.operands)))
            layouts = tuple(self.picked(carry[1]).results[0] for carry in carries if carry)
        for value, layout in zip(vectors(op.operands), layouts, strict=False):
            view = self.views[value]
            for source in view.sources:
                if isinstance(source, _Result) and len(source.choice.options) > 1:
                    source.choice.demands[view, layout] = min(op.scope.weight, source.choice.weight)

    def picked(self, choice: _Choice) -> Option:
        options, costs, best = choice.options, list(choice.costs), math.inf
        if len(options) == 1:
            return options[0]
        for at, option in enumerate(options):
            choice.options = [option]
            for (view, layout), weight in choice.demands.items():
                if costs[at] > best:
                    break
                placements = tuple(source.placement for source in view.sources)
                costs[at] += weight * price_of_view(view.move, placements, layout, self.chip)
            best = min(best, costs[at])
        choice.rank(options, costs)
        return choice.close()

    def settle(self, op: Op) -> None:
        """Two users may have counted on different options of one op. Then the later chooses again."""
        choice = self.choices.get(op)
        if choice is None:
            if isinstance(self.rules[op], Yield):
                carries = [self.carries.get((op, position)) for position in range(len(op.operands))]
                op.in_layouts = [carry and carry[1].options[0].results[0] for carry in carries]
                for carry, own in filter(None, carries):
                    for value in carry.values:
                        value.layout = own.options[0].results[0]
            return
        for value, layout in zip(vectors(op.operands), choice.options[0].operands, strict=True):
            view = self.views[value]
            if None in layout.offsets and not can_hold(view.move, tuple(one.placement for one in view.sources), layout):
                self.rank(op, self.rules[op], choice, ())
                break
        option = choice.close()
        layouts = iter(option.operands)
        op.in_layouts = [None if value.shape is None else next(layouts) for value in op.operands]
        for value, layout in zip(vectors(op.results), option.results, strict=True):
            value.layout = layout

    def label(self, op: Op) -> None:
        """A view is said to have the layout in which it is first needed."""
        needs = (user.in_layouts[position] for user, position in op.result.uses if user.in_layouts)
        op.result.layout = next(needs, None) or self.native(op.result)


def _carriable(layouts: Sequence[VectorLayout], shape: Sequence[int]) -> list[VectorLayout]:
    """What a loop will hand back is not known yet, so only a dimension of size 1 is sure to stay replicated."""
    found = []
    for layout in layouts:
        (rows, columns), (row, column) = layout.expand(shape)[-2:], layout.concrete.offsets
        spreads = rows == 1 and layout.tiling[0] == layout.rows
        found += [
            layout._replace(offsets=(None if spreads else row, None if columns == 1 else column)),
            layout.concrete,
        ]
        if len(shape) == 1:
            found.append(
                VectorLayout.native(layout.bitwidth, 2, *layout[-2:])._replace(offsets=(0, None), implicit=(-1,))
            )
    return list(dict.fromkeys(found))

"""Chooses a layout for every vector of a function, by cost.

An op that only moves elements has nothing to choose: its result is a view of the results of ops that do, and the mover
says what it costs to put that view in the layout that a user needs. So the function is a graph of choices, with a cost
on each edge. Stores pass their preferred layouts backwards. A forward sweep finds what each option costs with the best
of all that leads to it. A backward sweep then picks, knowing what the users have picked. This is exact on a tree.

For example, take `out[:, 5:105] = iota + 1` on vectors of 64 by 100:

1. The store prefers its value at lane offset 5, where it needs no rotation. The addition passes that on to the iota.
2. Going forwards, the iota and the addition each have two options, at offsets 0 and 5, and both take 8 vregs. The store
   finds that it is free to get its value at offset 5.
3. Going backwards, the store picks offset 5. For the addition, offset 0 would now add 8 rotations, so it picks offset
   5, and the iota does the same. Nothing is rotated.

A greedy choice would make the iota at offset 0, since it knows nothing of the store.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

from smalti.framework import PassError
from smalti.layout import VectorLayout
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.analysis import Loops
from smalti.mosaic.graph import Carry, Op, Value, carried
from smalti_passes.vector_layout.annotations import LaidOut
from smalti_passes.vector_layout.mover import Unmappable, View, can_hold, cost_of_view, natural_layouts
from smalti_passes.vector_layout.program import over_budget
from smalti_passes.vector_layout.rule import Option, Rule, RuleContext, rule_for, vectors, vreg_count
from smalti_passes.vector_layout.rules.control import Yield

_RESHAPES = ops_with(Trait.RESHAPE)
_MOST_OFFERS = 3
_HOPELESS_TIMES, _HOPELESS_MARGIN = 4, 64
"""An option that by itself is so much slower than another, with that one's movement included, is dropped."""


@dataclasses.dataclass(eq=False, slots=True)
class _Choice:
    """The layouts to be chosen for one op, or for one vector that a loop or a branch carries.

    Attributes:
        weight: About how often it runs.
        options: Those that are still open, best first.
        costs: How much more each option costs than the best.
        demands: The views of its results that users have picked a layout for, each with how often it is needed.
    """

    weight: float
    options: list[Option] = dataclasses.field(default_factory=list)
    costs: list[float] = dataclasses.field(default_factory=list)
    demands: dict[tuple[View, VectorLayout], float] = dataclasses.field(default_factory=dict)

    def rank(self, options: Sequence[Option], costs: Sequence[float]) -> None:
        """Sorts the options by cost. Of two that cost the same, the more replicated comes first: it is never worse."""
        if len(options) == 1:
            self.options, self.costs = list(options), [0]
            return
        spread = [sum(layout.offsets.count(None) for layout in option.results) for option in options]
        order = sorted(range(len(options)), key=lambda at: (costs[at], -spread[at]))
        order = [at for at in order if costs[at] < math.inf] or order
        self.options = [options[at] for at in order]
        self.costs = [costs[at] - costs[order[0]] if costs[at] < math.inf else 0 for at in order]

    def close(self) -> Option:
        """Keeps only the best option, and returns it."""
        del self.options[1:], self.costs[1:]
        return self.options[0]


@dataclasses.dataclass(eq=False, slots=True)
class _Result:
    """One result of a choice, as the source of views. Each of its users is charged `share` of its cost."""

    choice: _Choice
    position: int
    share: float

    @property
    def placement(self) -> VectorLayout:
        return self.choice.options[0].results[self.position]


class Solver(RuleContext):
    """Chooses a function's layouts. With `greedy`, each op takes what is cheapest given only the ops before it."""

    def __init__(self, function: LaidOut, budget: int, greedy: bool = False) -> None:
        super().__init__(function)
        self.budget = budget
        self.greedy = greedy
        self.weight = functools.cache(Loops.of(self.graph).weight)
        self.rules = {op: rule_for(op, self.chip) for op in self.graph.vector_ops()}
        self.operands = {op: vectors(op.operands) for op in self.rules}
        self.views: dict[Value, View] = {}
        self.wanted: dict[Value, tuple[VectorLayout, ...]] = {}
        self.choices: dict[Op, _Choice] = {}
        self.carries: dict[tuple[Op, int], tuple[Carry, _Choice]] = {}
        for op in self.rules:
            for carry in carried(op) if op.regions else ():
                self.carries |= dict.fromkeys(carry.uses, (carry, _Choice(self.weight(carry.values[0].scope))))

    def run(self) -> None:
        """Sets `layout` on every vector, and `in_layouts` on every op that has vectors."""
        forwards = list(self.rules)
        backwards = forwards[::-1]
        if self.greedy:
            sweeps = [(self.weigh, forwards)]
        else:
            sweeps = [(self.prefer, backwards), (self.weigh, forwards), (self.pick, backwards)]
        self.check_sizes()
        for step, ops in [*sweeps, (self.settle, forwards)]:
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

    def check_sizes(self) -> None:
        """Rejects a vector that alone is over the budget, before time is spent on planning it."""
        too_large = {kind for kind in self.graph.types.values() if kind.vregs(self.chip) > self.budget}
        for op in self.rules if too_large else ():
            if any(value.type in too_large for value in op.results):
                raise over_budget(op, self.budget)

    def prefer(self, op: Op) -> None:
        """Tells the op's operands which layouts would suit it, given those that its users prefer."""
        if len(op.results) == 1 and op.results[0] not in self.wanted:
            return
        rule = self.rules[op]
        wanted = self.wanted_of(op.results)
        if isinstance(rule, Yield) or (op.results and not wanted):
            return
        operands = self.operands[op]
        preferences: list[tuple[VectorLayout, ...]] = []
        if op.name in _RESHAPES:
            if operands[0].shape[-2:] == op.result.shape[-2:]:
                preferences = [(layout,) for layout in wanted]
        elif rule.propagates_preferences:
            options = sorted(rule.options(op, self, (), wanted), key=lambda option: option.price)
            preferences = [option.operands for option in options[: _MOST_OFFERS if op.results else 1]]
        for preference in preferences:
            for value, layout in zip(operands, preference, strict=True):
                own = self.wanted.get(value, ())
                if layout != self.native(value) and layout not in own and len(own) < _MOST_OFFERS:
                    self.wanted[value] = (*own, layout)

    def wanted_of(self, values: Iterable[Value]) -> list[VectorLayout]:
        """Returns the layouts that the users of these values prefer."""
        return [layout for value in values for layout in self.wanted.get(value, ())]

    def weigh(self, op: Op) -> None:
        """Gives the op's results their views. If the op has a choice, ranks its options."""
        rule = self.rules[op]
        if isinstance(rule, Yield):
            return self.weigh_carries(op)
        operands = self.operands[op]
        view = rule.as_view(op, self, [self.views[value] for value in operands])
        if view is not None:
            self.views[op.result] = view
            return
        choice = self.choices[op] = _Choice(self.weight(op.scope))
        self.rank(op, rule, choice, self.wanted_of(op.results))
        for position, value in enumerate(vectors(op.results)):
            self.define(value, choice, position)
        if self.greedy:
            choice.close()

    def rank(self, op: Op, rule: Rule, choice: _Choice, wanted: Sequence[VectorLayout]) -> None:
        """Lists the op's options, and sorts them by their own cost plus that of bringing the operands there."""
        operands = self.operands[op]
        offered = [layout for value in operands for layout in self.offers(value)] if rule.uses_offers else []
        options = list(rule.options(op, self, list(dict.fromkeys(offered)), wanted))
        if len(options) == 1:
            choice.options, choice.costs = options, [0]
            return
        weight = choice.weight
        costs = [option.price * weight for option in options]
        hopeless = math.inf
        for at, option in enumerate(options):
            if costs[at] > hopeless:
                costs[at] = math.inf
                continue
            for value, layout in zip(operands, option.operands, strict=True):
                costs[at] += self.edge(self.views[value], layout, weight)
            if option.results and operands and None not in option.operands[0].offsets:
                hopeless = min(hopeless, _HOPELESS_TIMES * costs[at] + _HOPELESS_MARGIN * weight)
        choice.rank(options, costs)

    def weigh_carries(self, op: Op) -> None:
        """Adds to the cost of each carried vector's options that of bringing this op's operand into them."""
        for position, value in enumerate(op.operands):
            if (op, position) in self.carries:
                carry, choice = self.carries[op, position]
                if not choice.options:
                    wanted = self.wanted_of(carry.values)
                    layouts = _carriable([*self.offers(value), *wanted, self.native(value)], value.shape)
                    choice.options = [Option((), (layout,)) for layout in layouts]
                    choice.costs = [vreg_count(value.shape, layout) * choice.weight for layout in layouts]
                    for own in carry.values:
                        self.define(own, choice, 0)
                edges = [self.edge(self.views[value], one.results[0], self.weight(op.scope)) for one in choice.options]
                choice.rank(choice.options, [sum(pair) for pair in zip(choice.costs, edges, strict=True)])
                if self.greedy:
                    choice.close()

    def define(self, value: Value, choice: _Choice, position: int) -> None:
        self.views[value] = View.of(_Result(choice, position, 1 / max(len(value.uses), 1)), value.shape)

    def offers(self, value: Value) -> Iterable[VectorLayout]:
        """Returns the layouts in which a vector is likely to be cheap to get."""
        view = self.views[value]
        first = view.sources[0]
        if view.is_source and isinstance(first, _Result):
            return [option.results[first.position] for option in first.choice.options[:_MOST_OFFERS]]
        native = VectorLayout.native(first.placement.bitwidth, len(view.shape), self.chip.sublanes, self.chip.lanes)
        return natural_layouts(view.move, view.placements, native)

    def edge(self, view: View, layout: VectorLayout, weight: float) -> float:
        """Returns the least cost of having a view in a layout, over the options that its source still has."""
        first = view.sources[0]
        if not isinstance(first, _Result) or len(view.sources) > 1:
            return weight * cost_of_view(view.move, view.placements, layout, self.chip)
        # What does not change in a loop is moved once, outside it.
        weight = min(weight, first.choice.weight)
        best = math.inf
        for option, cost in zip(first.choice.options[: _MOST_OFFERS + 1], first.choice.costs, strict=False):
            if view.is_source and option.results[first.position] == layout:
                return cost * first.share
        for option, cost in zip(first.choice.options[:_MOST_OFFERS], first.choice.costs, strict=False):
            if cost * first.share < best:
                moving = cost_of_view(view.move, (option.results[first.position],), layout, self.chip)
                best = min(best, cost * first.share + weight * moving)
        return best

    def pick(self, op: Op) -> None:
        """Fixes the op's choice, and tells the sources of its operands which layouts it needs."""
        if op in self.choices:
            layouts = self.picked(self.choices[op]).operands
        elif isinstance(self.rules[op], Yield):
            carries = (self.carries.get((op, position)) for position in range(len(op.operands)))
            layouts = tuple(self.picked(carry[1]).results[0] for carry in carries if carry)
        else:
            return
        for value, layout in zip(self.operands[op], layouts, strict=False):
            view = self.views[value]
            for source in view.sources:
                if isinstance(source, _Result) and len(source.choice.options) > 1:
                    source.choice.demands[view, layout] = min(self.weight(op.scope), source.choice.weight)

    def picked(self, choice: _Choice) -> Option:
        """Closes a choice on the option that is cheapest with the demands of its users included."""
        options = choice.options
        if len(options) == 1:
            return options[0]
        costs = list(choice.costs)
        best = math.inf
        for at, option in enumerate(options):
            choice.options = [option]
            for (view, layout), weight in choice.demands.items():
                if costs[at] > best:
                    break
                costs[at] += weight * cost_of_view(view.move, view.placements, layout, self.chip)
            best = min(best, costs[at])
        choice.rank(options, costs)
        return choice.close()

    def settle(self, op: Op) -> None:
        """Writes the op's layouts to the graph.

        Two users may have counted on different options of one op. If this op lost a replicated operand that way, it
        chooses again.
        """
        choice = self.choices.get(op)
        if choice is None:
            if isinstance(self.rules[op], Yield):
                carries = [self.carries.get((op, position)) for position in range(len(op.operands))]
                op.in_layouts = [carry and carry[1].options[0].results[0] for carry in carries]
                for carry, own in filter(None, carries):
                    for value in carry.values:
                        value.layout = own.options[0].results[0]
            return
        for value, layout in zip(self.operands[op], choice.options[0].operands, strict=True):
            view = self.views[value]
            if None in layout.offsets and not can_hold(view.move, view.placements, layout):
                self.rank(op, self.rules[op], choice, ())
                break
        option = choice.close()
        layouts = iter(option.operands)
        op.in_layouts = [None if value.shape is None else next(layouts) for value in op.operands]
        for value, layout in zip(vectors(op.results), option.results, strict=True):
            value.layout = layout

    def label(self, op: Op) -> None:
        """Gives a view, which has no layout of its own, the layout in which it is first needed."""
        needs = (user.in_layouts[position] for user, position in op.result.uses if user.in_layouts)
        op.result.layout = next(needs, None) or self.native(op.result)


def _carriable(layouts: Sequence[VectorLayout], shape: Sequence[int]) -> list[VectorLayout]:
    """Returns the forms of these layouts that a loop can carry.

    What the loop will yield is not known yet, so only a dimension of size 1 is sure to stay replicated.
    """
    found = []
    for layout in layouts:
        rows, columns = layout.expand(shape)[-2:]
        row, column = layout.concrete.offsets
        spreads = rows == 1 and layout.tiling[0] == layout.rows
        found += [
            layout._replace(offsets=(None if spreads else row, None if columns == 1 else column)),
            layout.concrete,
        ]
        if len(shape) == 1:
            native = VectorLayout.native(layout.bitwidth, 2, layout.sublanes, layout.lanes)
            found.append(native._replace(offsets=(0, None), implicit=(-1,)))
    return list(dict.fromkeys(found))

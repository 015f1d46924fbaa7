"""Plans a cheap way to make one vreg, given the address that each of its elements comes from."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from smalti_passes.prices import RECIPE_SHARE, STEP_PRICES
from smalti_passes.vector_layout.mover import patterns
from smalti_passes.vector_layout.mover.moves import OFFSET_BITS, SOURCE_SHIFT

BIAS = 1 << (SOURCE_SHIFT - 1)
"""The address of a vreg's anchor. Plans see addresses relative to the anchor, and this keeps them positive."""

Layer = tuple[int, np.ndarray]
"""The number of a step, and the words of the vreg that it gets right."""


class SourceKind(NamedTuple):
    """What the planner knows about a source. `any_row` and `any_lane` say along what it is replicated."""

    bitwidth: int
    in_memory: bool = False
    any_row: bool = False
    any_lane: bool = False


class PlanContext(NamedTuple):
    """Everything but the addresses that a plan depends on: the sources, the result's width, and the chip's abilities.

    `converts` means that elements change their type on the way, as they must if they change their width.
    """

    sources: tuple[SourceKind, ...]
    bitwidth: int
    converts: bool
    sublanes: int
    lanes: int
    gathers_sublanes: bool
    masks_subelements: bool


class PlanStep(NamedTuple):
    """One step of a plan, whose inputs are the numbers of earlier steps.

    name                     argument
    take                     the source, and which of its vregs
    load                     the source, the first row, the stride, and the enabled sublanes
    unpack                   the source, and which part
    pack                     which parts the inputs are
    sublanes, lanes          the amount to rotate by
    pick                     the source of each sublane
    gather, gather-sublanes  the recipe for the indices
    diagonal                 the first lane
    shift                    the bits to shift left by, or right if negative
    select, blend            the recipe for the words, or the bits, that come from the first input
    result                   none; its input is the finished vreg
    """

    name: str
    inputs: tuple[int, ...]
    argument: Any


class Plan:
    """The steps that make a vreg, in order. The last is its "result"."""

    def __init__(self) -> None:
        self.steps: list[PlanStep] = []
        self.recipes: set[patterns.Recipe] = set()
        self.cost = 0.0
        self._numbers: dict[PlanStep, int] = {}

    def add(self, name: str, inputs: tuple[int, ...], argument: object, cost: float | None = None) -> int:
        """Adds a step unless the plan has it already, and returns its number."""
        step = PlanStep(name, inputs, argument)
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
            self.cost += STEP_PRICES.get(name, 1.0) if cost is None else cost
            if name in ("select", "blend", "gather", "gather-sublanes"):
                self.recipes.add(step.argument)
        return self._numbers[step]

    @property
    def rank(self) -> float:
        """What plans are compared by: the cost, plus a share of making the masks and tables."""
        return self.cost + RECIPE_SHARE * sum(map(patterns.size, self.recipes))


def plan(where: np.ndarray, context: PlanContext) -> Plan:
    """Plans one vreg. `where` has an address for each of its rows and lanes; if negative, any value will do."""
    planner = _Planner(context)
    if found := planner.by_rows(where):
        return found
    if context.converts:
        return planner.best(where, planner.by_parts)
    if context.bitwidth == 32:
        return planner.best(where, planner.by_subelements)
    first = planner.best(where, planner.by_subelements)
    if first.cost <= 2 or any(kind.in_memory for kind in context.sources):
        return first
    return min(first, planner.best(where, planner.by_parts), key=lambda found: found.rank)


@functools.lru_cache(1 << 8)
def _tables(context: PlanContext) -> tuple[np.ndarray, ...]:
    replicated = np.array([(kind.any_row, kind.any_lane) for kind in context.sources]).T
    return np.arange(context.sublanes)[:, None], np.arange(context.lanes), *replicated


class _Planner:
    """Tries the ways to make one vreg. Most methods add steps to `plan`, and return the number of the last.

    A word's place is its lane and its row of words, which is counted through the source's vregs or buffer.
    """

    def __init__(self, context: PlanContext) -> None:
        self.context = context
        self.sublanes, self.lanes = context.sublanes, context.lanes
        self.sublane, self.lane, self.any_row, self.any_lane = _tables(context)
        self.plan = Plan()
        self.lanes_first = self.unpacks = self.many_layers = False

    def best(self, where: np.ndarray, method: Callable[[np.ndarray], int]) -> Plan:
        """Plans with a method, by moving rows first. If one sublane draws on many rows, also tries lanes first."""
        plans = []
        self.unpacks = method == self.by_parts
        self.many_layers = False
        for self.lanes_first in (False, True):
            self.plan = Plan()
            try:
                self.plan.add("result", (method(where),), None, 0)
                plans.append(self.plan)
            except _Hopeless:
                pass
            if not self.many_layers:
                break
        return min(plans, key=lambda found: found.rank)

    def by_rows(self, where: np.ndarray) -> Plan | None:
        """Plans the usual case, in which whole rows of words stay in their lanes. Returns None for any other."""
        sources = self.context.sources
        self.unpacks = self.context.converts
        length = self.lanes * (1 if self.unpacks else 32 // self.context.bitwidth)
        starts = where.reshape(-1, length)[:, :1]
        firsts = starts.ravel().tolist()
        if any(first % length or sources[first >> SOURCE_SHIFT].any_row for first in firsts if first >= 0):
            return None
        if np.where(starts < 0, -1, starts + np.arange(length)).tobytes() != where.tobytes():
            return None
        rows = [-1 if first < 0 else first & ~OFFSET_BITS | (first & OFFSET_BITS) // length for first in firsts]
        step = self.packed(lambda cut: self.assemble(rows[cut]), [row >= 0 for row in rows])
        self.plan.add("result", (step,), None, 0)
        return self.plan

    def split(self, where: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the source, row and lane of each address. From a source that is the same in all lanes, none moves."""
        source = np.maximum(where >> SOURCE_SHIFT, 0)
        row, lane = np.divmod(where & OFFSET_BITS, self.lanes)
        return source, row, np.where(self.any_lane[source], self.lane, lane) if self.any_lane.any() else lane

    def by_parts(self, where: np.ndarray) -> int:
        """Widens the sources to words, moves those, and packs the result."""
        source, row, lane = self.split(where)
        rows = np.where(where < 0, -1, source << SOURCE_SHIFT | row)
        return self.packed(lambda cut: self.words(rows[cut], lane[cut]), (rows.max(1) >= 0).tolist())

    def packed(self, words: Callable[[slice], int], needed: list[bool]) -> int:
        """Packs the parts of the result. `words` makes a slice of the rows, widened; `needed` says which matter."""
        cuts = [slice(start, start + self.sublanes) for start in range(0, len(needed), self.sublanes)]
        parts = {part: words(cut) for part, cut in enumerate(cuts) if any(needed[cut])}
        if len(cuts) == 1:
            return parts[0]
        return self.plan.add("pack", tuple(parts.values()), tuple(parts), len(cuts) - 1)

    def by_subelements(self, where: np.ndarray) -> int:
        """Moves whole words, shifts them, and takes from each the subelements that are then in place."""
        bits = self.context.bitwidth
        packing = 32 // bits
        source, row, lane = self.split(where)
        if packing == 1:
            return self.words(np.where(where < 0, -1, source << SOURCE_SHIFT | row), lane)
        places = np.where(where < 0, -1, (source << SOURCE_SHIFT | row // packing) * self.lanes + lane)
        wanted = np.arange(len(where))[:, None] % packing
        shifts = np.where(self.any_row[source], 0, wanted - row % packing)
        layers: list[tuple[int, np.ndarray, np.ndarray]] = []
        for subelement in range(packing):
            own_places, own_shifts = places[subelement::packing], shifts[subelement::packing]
            for shift in sorted(set(own_shifts[own_places >= 0].tolist())):
                new = np.where(own_shifts == shift, own_places, -1)
                field = (new >= 0) * ((1 << bits) - 1 << subelement * bits)
                for other_shift, other, fields in layers:
                    if other_shift == shift and ((other == new) | (other < 0) | (new < 0)).all():
                        np.maximum(other, new, out=other)
                        fields |= field
                        break
                else:
                    layers.append((shift, new, field))
        result, filled = -1, np.zeros((self.sublanes, self.lanes), np.int64)
        for shift, layer, fields in layers:
            step = self.words(*np.divmod(layer, self.lanes))
            step = self.plan.add("shift", (step,), shift * bits) if shift else step
            result = step if result < 0 else self.blend(step, fields, result, filled)
            filled = filled | fields
        return result

    def blend(self, new: int, new_bits: np.ndarray, old: int, old_bits: np.ndarray) -> int:
        """Joins two steps, given the bits of each word that each gets right."""
        shared = (new_bits != 0) & (old_bits != 0)
        if not shared.any():
            return self.select(new, new_bits != 0, old, old_bits != 0)
        everywhere = int(np.bitwise_or.reduce(new_bits, None))
        varies = (old_bits & everywhere).any()
        recipe = patterns.table_recipe(new_bits, (new_bits | old_bits) != 0) if varies else everywhere
        return self.plan.add("blend", (new, old), recipe, 1 if self.context.masks_subelements else 3)

    def select(self, new: int, new_area: np.ndarray, old: int, old_area: np.ndarray) -> int:
        """Joins two steps, given the words that each gets right."""
        if not patterns.rectangle(new_area, old_area) and (recipe := patterns.rectangle(old_area, new_area)):
            return self.plan.add("select", (old, new), recipe)
        return self.plan.add("select", (new, old), patterns.mask_recipe(new_area, old_area))

    def merge(self, layers: Iterable[Layer]) -> int:
        """Joins layers by selects."""
        remaining = iter(layers)
        result, filled = next(remaining)
        for step, area in remaining:
            result = self.select(step, area, result, filled)
            filled = filled | area
        return result

    def words(self, rows: np.ndarray, lanes: np.ndarray) -> int:
        """Makes a vreg in which each word comes from the given row and lane."""
        if self.any_row.any():
            free = (rows >= 0) & self.any_row[np.maximum(rows >> SOURCE_SHIFT, 0)]
            rows = np.where(free, rows - rows % self.sublanes + self.sublane, rows)
        return self.merge(self.lane_layers(rows, lanes) if self.lanes_first else self.row_layers(rows, lanes))

    def row_layers(self, rows: np.ndarray, lanes: np.ndarray) -> Iterator[Layer]:
        """Brings one source row into each sublane, and then moves its lanes."""
        remaining = rows >= 0
        count = 0
        while remaining.any():
            count += 1
            self.many_layers |= count > 2
            if count == 3 and len(set(rows[0].tolist())) > 4 * len(set((rows[0] // self.sublanes).tolist())):
                raise _Hopeless
            chosen = np.where(remaining.any(1), rows[self.sublane[:, 0], remaining.argmax(1)], -1)
            area = remaining & (rows == chosen[:, None])
            own = chosen.tolist()
            yield self.diagonal(own, lanes, area) or self.move_lanes(self.assemble(own), lanes, area), area
            remaining = remaining & ~area

    def lane_layers(self, rows: np.ndarray, lanes: np.ndarray) -> Iterator[Layer]:
        """Brings each word into its lane while it stays in its sublane, and then moves it along that lane."""
        remaining = rows >= 0
        vreg, sublane = np.divmod(rows, self.sublanes)
        wanted = vreg * self.lanes + lanes
        lane = np.broadcast_to(self.lane, rows.shape)
        while remaining.any():
            staged = np.full(rows.shape, -1)
            staged[sublane[remaining], lane[remaining]] = wanted[remaining]
            area = remaining & (staged[sublane, lane] == wanted)
            staged_vreg, staged_lane = np.divmod(staged, self.lanes)
            areas = {number: staged_vreg == number for number in sorted(set(staged_vreg[staged >= 0].tolist()))}
            step = self.merge(
                (self.move_lanes(self.fetch(number * self.sublanes, own.any(1).tolist()), staged_lane, own), own)
                for number, own in areas.items()
            )
            first = sublane[self.sublane[:, 0], area.argmax(1)]
            if (sublane == first[:, None])[area].all():
                yield self.move_sublanes(step, np.where(area.any(1), first, -1).tolist()), area
            else:
                cost = 2 if self.context.gathers_sublanes else 2 * self.sublanes
                recipe = patterns.table_recipe(sublane, area, self.sublanes)
                yield self.plan.add("gather-sublanes", (step,), recipe, cost), area
            remaining = remaining & ~area

    def diagonal(self, rows: list[int], lanes: np.ndarray, area: np.ndarray) -> int | None:
        """Turns adjacent lanes of one row into a column. The op for it needs that row in every sublane."""
        last = max(rows)
        used = [row for row in rows if row >= 0]
        spread = self.any_row[last >> SOURCE_SHIFT]
        if len(used) < 2 or len({row // self.sublanes if spread else row for row in used}) > 1:
            return None
        starts = (lanes - self.sublane)[area]
        if starts.min() != starts.max() or not 0 <= starts[0] <= self.lanes - self.sublanes:
            return None
        return self.plan.add("diagonal", (self.assemble(rows if spread else [last] * self.sublanes),), int(starts[0]))

    def move_lanes(self, step: int, lanes: np.ndarray, area: np.ndarray) -> int:
        """Brings each word in the area from the given lane: by a rotation if that does it, else by a gather."""
        amounts = ((self.lane - lanes) % self.lanes)[area]
        if amounts.min() == amounts.max():
            return self.plan.add("lanes", (step,), int(amounts[0])) if amounts[0] else step
        return self.plan.add("gather", (step,), patterns.table_recipe(lanes, area, self.lanes))

    def move_sublanes(self, step: int, sources: list[int]) -> int:
        """Brings each sublane from the given one: by a rotation if that does it, else by a pick."""
        amounts = {(sublane - source) % self.sublanes for sublane, source in enumerate(sources) if source >= 0}
        if len(amounts) == 1:
            return self.plan.add("sublanes", (step,), amounts.pop()) if 0 not in amounts else step
        filler = max(sources)
        cost = 1 if len({*sources} - {-1}) == 1 else 2
        return self.plan.add("pick", (step,), tuple(filler if source < 0 else source for source in sources), cost)

    def assemble(self, rows: list[int]) -> int:
        """Makes a vreg that has these rows in its sublanes."""
        layers = []
        while max(rows) >= 0:
            first = next(row for row in rows if row >= 0)
            in_memory = self.context.sources[first >> SOURCE_SHIFT].in_memory
            if in_memory:
                start = min(row for row in rows if abs(row - first) < self.sublanes)
            else:
                start = first - first % self.sublanes
            near = [row - start if row >= 0 and 0 <= row - start < self.sublanes else -1 for row in rows]
            done = [source >= 0 for source in near]
            base, stride, strided = progression(rows) if in_memory else (0, 0, [])
            if sum(strided) >= sum(done):
                step, done = self.load(first >> SOURCE_SHIFT, base, stride, strided), strided
            else:
                step = self.move_sublanes(self.fetch(start, [at in near for at in range(self.sublanes)]), near)
            layers.append((step, done))
            rows = [-1 if taken else row for row, taken in zip(rows, done, strict=True)]
        if len(layers) == 1:
            return layers[0][0]
        return self.merge((step, np.array(done)[:, None].repeat(self.lanes, 1)) for step, done in layers)

    def fetch(self, row: int, needed: list[bool]) -> int:
        """Takes or loads the vreg that starts at this row."""
        source = row >> SOURCE_SHIFT
        kind = self.context.sources[source]
        if kind.in_memory:
            return self.load(source, row, 1, needed)
        packing = 32 // kind.bitwidth
        vreg, part = divmod((row & OFFSET_BITS) // self.sublanes, packing if self.unpacks else 1)
        step = self.plan.add("take", (), (source, vreg - BIAS // (self.lanes * self.sublanes * packing)))
        if self.unpacks and packing > 1:
            return self.plan.add("unpack", (step,), (source, 0 if kind.any_row else part))
        return step

    def load(self, source: int, row: int, stride: int, sublanes: list[bool]) -> int:
        anchor = (source << SOURCE_SHIFT) + BIAS * self.context.sources[source].bitwidth // (32 * self.lanes)
        return self.plan.add("load", (), (source, row - anchor, stride, tuple(sublanes)))


class _Hopeless(Exception):
    """Raised when moving rows first is sure to lose to moving lanes first."""


def progression(rows: list[int], least_stride: int = 0) -> tuple[int, int, list[bool]]:
    """Finds the base and the stride that fit the first of these rows and most of the others, and says which they fit.

    For the rows [1, 3, 5, 20], it returns (1, 2, [True, True, True, False]).
    """
    wanted = [(sublane, row) for sublane, row in enumerate(rows) if row >= 0]
    sublane, first = wanted[0]
    strides = [(row - first) // (other - sublane) for other, row in wanted[1:] if 0 <= row - first < BIAS]
    best: tuple[int, int, list[bool]] = 0, 0, []
    for stride in dict.fromkeys([*(stride for stride in strides if stride >= least_stride), 1]):
        base = first - sublane * stride
        fits = [row >= 0 and row == base + at * stride for at, row in enumerate(rows)]
        if sum(fits) > sum(best[2]):
            best = base, stride, fits
    return best

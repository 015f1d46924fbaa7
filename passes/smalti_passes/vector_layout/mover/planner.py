"""The cheapest way found to make one vreg, given the address that each of its elements comes from."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from smalti_passes.prices import RECIPE_SHARE, STEP_PRICES
from smalti_passes.vector_layout.mover import patterns
from smalti_passes.vector_layout.mover.moves import OFFSET_BITS, SOURCE_SHIFT

BIAS = 1 << (SOURCE_SHIFT - 1)
"""Plans see addresses relative to an anchor, which has this one."""


class Kind(NamedTuple):
    """What the planner knows about a source."""

    bitwidth: int
    in_memory: bool = False
    any_row: bool = False
    any_lane: bool = False


class Setting(NamedTuple):
    """`converts` means that elements change their type on the way, as they must if they change their width."""

    sources: tuple[Kind, ...]
    bitwidth: int
    converts: bool
    sublanes: int
    lanes: int
    gathers_sublanes: bool
    masks_subelements: bool


class Plan:
    """Steps in order, each a name, the numbers of its input steps, and an argument. The last gives the vreg."""

    def __init__(self) -> None:
        self.steps: list[tuple[str, tuple[int, ...], Any]] = []
        self.recipes: set[patterns.Recipe] = set()
        self.price = 0.0
        self._numbers: dict[Any, int] = {}

    def add(self, name: str, inputs: tuple[int, ...], argument: Any, price: float | None = None) -> int:
        step = name, inputs, argument
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
            self.price += STEP_PRICES.get(name, 1.0) if price is None else price
            if name in ("select", "blend", "gather", "gather-sublanes"):
                self.recipes.add(argument)
        return self._numbers[step]

    @property
    def rank(self) -> float:
        return self.price + RECIPE_SHARE * sum(map(patterns.size, self.recipes))


def plan(where: np.ndarray, setting: Setting) -> Plan:
    """`where` has an address for each row and lane of the vreg; a negative one means that any value will do."""
    planner = _Planner(setting)
    if found := planner.by_rows(where):
        return found
    if setting.converts:
        return planner.best(where, planner.by_parts)
    if setting.bitwidth == 32:
        return planner.best(where, planner.by_subelements)
    first = planner.best(where, planner.by_subelements)
    if first.price <= 2 or any(kind.in_memory for kind in setting.sources):
        return first
    return min(first, planner.best(where, planner.by_parts), key=lambda found: found.rank)


@functools.lru_cache(1 << 8)
def _tables(setting: Setting) -> tuple[np.ndarray, ...]:
    replicated = np.array([(kind.any_row, kind.any_lane) for kind in setting.sources]).T
    return np.arange(setting.sublanes)[:, None], np.arange(setting.lanes), *replicated


class _Planner:
    """A word's place is its row (of words, counted through the source's vregs or buffer) and its lane."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.sublanes, self.lanes = setting, setting.sublanes, setting.lanes
        self.sublane, self.lane, self.any_row, self.any_lane = _tables(setting)
        self.plan = Plan()
        self.lanes_first = self.unpacks = self.many_layers = False

    def best(self, where: np.ndarray, method: Callable[[np.ndarray], int]) -> Plan:
        """Rows first is nearly always best, but not when one sublane draws on many rows."""
        plans = []
        self.unpacks, self.many_layers = method == self.by_parts, False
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
        """The usual case, in which whole rows of words stay in their lanes, needs only the address of each row."""
        sources, self.unpacks = self.setting.sources, self.setting.converts
        length = self.lanes * (1 if self.unpacks else 32 // self.setting.bitwidth)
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
        """The source, row and lane of each address; the lane wanted, if any will do."""
        source = np.maximum(where >> SOURCE_SHIFT, 0)
        row, lane = np.divmod(where & OFFSET_BITS, self.lanes)
        return source, row, np.where(self.any_lane[source], self.lane, lane) if self.any_lane.any() else lane

    def by_parts(self, where: np.ndarray) -> int:
        """Widens the sources to words, moves those, and packs the result."""
        source, row, lane = self.split(where)
        rows = np.where(where < 0, -1, source << SOURCE_SHIFT | row)
        return self.packed(lambda cut: self.words(rows[cut], lane[cut]), (rows.max(1) >= 0).tolist())

    def packed(self, words: Callable[[slice], int], needed: list[bool]) -> int:
        """`words` makes a vreg of some of the rows, widened. `needed` says which rows hold anything."""
        cuts = [slice(start, start + self.sublanes) for start in range(0, len(needed), self.sublanes)]
        parts = {part: words(cut) for part, cut in enumerate(cuts) if any(needed[cut])}
        if len(cuts) == 1:
            return parts[0]
        return self.plan.add("pack", tuple(parts.values()), tuple(parts), len(cuts) - 1)

    def by_subelements(self, where: np.ndarray) -> int:
        """Moves whole words, shifts them, and takes from each the subelements that are then in place."""
        bits = self.setting.bitwidth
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
        shared = (new_bits != 0) & (old_bits != 0)
        if not shared.any():
            return self.select(new, new_bits != 0, old, old_bits != 0)
        everywhere = int(np.bitwise_or.reduce(new_bits, None))
        varies = (old_bits & everywhere).any()
        recipe = patterns.table_recipe(new_bits, (new_bits | old_bits) != 0) if varies else everywhere
        return self.plan.add("blend", (new, old), recipe, 1 if self.setting.masks_subelements else 3)

    def select(self, new: int, new_area: np.ndarray, old: int, old_area: np.ndarray) -> int:
        if not patterns.rectangle(new_area, old_area) and (recipe := patterns.rectangle(old_area, new_area)):
            return self.plan.add("select", (old, new), recipe)
        return self.plan.add("select", (new, old), patterns.mask_recipe(new_area, old_area))

    def merge(self, layers: Any) -> int:
        """Each layer is a step and the area where it is right."""
        result, filled = -1, None
        for step, area in layers:
            result, filled = (
                (step, area) if filled is None else (self.select(step, area, result, filled), filled | area)
            )
        return result

    def words(self, rows: np.ndarray, lanes: np.ndarray) -> int:
        if self.any_row.any():
            free = (rows >= 0) & self.any_row[np.maximum(rows >> SOURCE_SHIFT, 0)]
            rows = np.where(free, rows - rows % self.sublanes + self.sublane, rows)
        return self.merge(self.lane_layers(rows, lanes) if self.lanes_first else self.row_layers(rows, lanes))

    def row_layers(self, rows: np.ndarray, lanes: np.ndarray) -> Any:
        """Brings one source row into each sublane, and then moves its lanes."""
        remaining, count = rows >= 0, 0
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

    def lane_layers(self, rows: np.ndarray, lanes: np.ndarray) -> Any:
        """Brings each word into its lane while it stays in its sublane, and then moves it along that lane."""
        remaining = rows >= 0
        vreg, sublane = np.divmod(rows, self.sublanes)
        wanted, lane = vreg * self.lanes + lanes, np.broadcast_to(self.lane, rows.shape)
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
                price = 2 if self.setting.gathers_sublanes else 2 * self.sublanes
                recipe = patterns.table_recipe(sublane, area, self.sublanes)
                yield self.plan.add("gather-sublanes", (step,), recipe, price), area
            remaining = remaining & ~area

    def diagonal(self, rows: list[int], lanes: np.ndarray, area: np.ndarray) -> int | None:
        """Turns adjacent lanes of one row into a column. The op for it needs that row in every sublane."""
        last, used = max(rows), [row for row in rows if row >= 0]
        spread = self.any_row[last >> SOURCE_SHIFT]
        if len(used) < 2 or len({row // self.sublanes if spread else row for row in used}) > 1:
            return None
        starts = (lanes - self.sublane)[area]
        if starts.min() != starts.max() or not 0 <= starts[0] <= self.lanes - self.sublanes:
            return None
        return self.plan.add("diagonal", (self.assemble(rows if spread else [last] * self.sublanes),), int(starts[0]))

    def move_lanes(self, step: int, lanes: np.ndarray, area: np.ndarray) -> int:
        amounts = ((self.lane - lanes) % self.lanes)[area]
        if amounts.min() == amounts.max():
            return self.plan.add("lanes", (step,), int(amounts[0])) if amounts[0] else step
        return self.plan.add("gather", (step,), patterns.table_recipe(lanes, area, self.lanes))

    def move_sublanes(self, step: int, sources: list[int]) -> int:
        amounts = {(sublane - source) % self.sublanes for sublane, source in enumerate(sources) if source >= 0}
        if len(amounts) == 1:
            return self.plan.add("sublanes", (step,), amounts.pop()) if 0 not in amounts else step
        filler = max(sources)
        price = 1 if len({*sources} - {-1}) == 1 else 2
        return self.plan.add("pick", (step,), tuple(filler if source < 0 else source for source in sources), price)

    def assemble(self, rows: list[int]) -> int:
        """A vreg that has these rows in its sublanes."""
        layers = []
        while max(rows) >= 0:
            first = next(row for row in rows if row >= 0)
            in_memory = self.setting.sources[first >> SOURCE_SHIFT].in_memory
            start = (
                min(row for row in rows if abs(row - first) < self.sublanes)
                if in_memory
                else first - first % self.sublanes
            )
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
        """The vreg that starts at this row."""
        source = row >> SOURCE_SHIFT
        kind = self.setting.sources[source]
        if kind.in_memory:
            return self.load(source, row, 1, needed)
        packing = 32 // kind.bitwidth
        vreg, part = divmod((row & OFFSET_BITS) // self.sublanes, packing if self.unpacks else 1)
        step = self.plan.add("take", (), (source, vreg - BIAS // (self.lanes * self.sublanes * packing)))
        return (
            self.plan.add("unpack", (step,), (source, part * (not kind.any_row)))
            if self.unpacks and packing > 1
            else step
        )

    def load(self, source: int, row: int, stride: int, sublanes: list[bool]) -> int:
        anchor = (source << SOURCE_SHIFT) + BIAS * self.setting.sources[source].bitwidth // (32 * self.lanes)
        return self.plan.add("load", (), (source, row - anchor, stride, tuple(sublanes)))


class _Hopeless(Exception):
    """This method is sure to lose to the next."""


def progression(rows: list[int], least_stride: int = 0) -> tuple[int, int, list[bool]]:
    """The base and the stride that fit the first of these rows and most of the others, and which those are."""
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

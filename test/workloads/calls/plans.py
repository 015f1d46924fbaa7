"""What a random call does. All values are whole numbers below 64, which every type holds exactly."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

LIMIT = 64
DTYPES = ("int32", "float32", "bfloat16", "int8")


class Formula(NamedTuple):
    """A whole number from a step's place in the grid: one of `count` values."""

    kind: str
    count: int
    axis: int = 0
    table: int = 0
    """Its row in the scalar prefetch, which has an entry for each step."""

    def at(self, point, step, tables, divide=divmod):
        if self.kind == "table":
            return tables[self.table, step]
        if self.kind == "constant" or self.count == 1:
            return self.count - 1
        index = sum(point) if self.kind == "diagonal" else point[self.axis]
        _, index = divide(divide(index, 2)[0] if self.kind == "halved" else index, self.count)
        return self.count - 1 - index if self.kind == "backwards" else index


@dataclasses.dataclass
class Window:
    """An array of slabs of rows, and which block of it each step gets. The slab is squeezed."""

    data: np.ndarray
    dtype: str
    index: tuple[Formula, Formula, Formula]
    alias: int | None = None
    """For an output, the input that it is."""
    when: Formula | None = None
    """For an output, it is updated only where this is zero."""
    first: int = 0
    """For an output, the table that says whether a step is the first of those that share its block."""


@dataclasses.dataclass
class Copy:
    """Rows of an array in HBM, which each step copies in or out by itself."""

    data: np.ndarray
    start: Formula
    rows: Formula | None
    """None for a whole block."""
    early: bool = False
    """It starts in the step before."""


@dataclasses.dataclass
class Plan:
    chip: str
    grid: tuple[int, ...]
    dynamic: tuple[bool, ...]
    parallel: bool
    """Whether the first axis is."""
    block: tuple[int, int]
    tables: list[np.ndarray] = dataclasses.field(default_factory=list)
    inputs: list[Window] = dataclasses.field(default_factory=list)
    outputs: list[Window] = dataclasses.field(default_factory=list)
    gather: Copy | None = None
    scatter: Copy | None = None
    has_scratch: bool = False
    """A running sum in VMEM, and a count in SMEM."""
    trips: Formula | None = None
    """Of a loop in each step."""

    @property
    def points(self):
        return list(itertools.product(*map(range, self.grid)))

    @property
    def run_length(self):
        """The steps along which scratch memory is carried."""
        return math.prod(self.grid[self.parallel :])

    def table_array(self):
        """With a spare column, and a spare row so that it is never empty."""
        return np.array([[*table, 0] for table in (*self.tables, [0] * len(self.points))], np.int32)

    def indices(self, window):
        tables = self.table_array()
        return [tuple(int(f.at(p, step, tables)) for f in window.index) for step, p in enumerate(self.points)]


def draw(random):
    def chance(share):
        return random.random() < share

    def pick(*choices):
        return choices[random.integers(len(choices))]

    grid = tuple(0 if chance(0.03) else pick(1, 2, 2, 3, 3, 4, 5) for _ in range(pick(0, 1, 1, 1, 2, 2, 2, 3)))
    dynamic = tuple(size == 0 or chance(0.2) for size in grid)
    block = pick(8, 8, 16, 32), pick(128, 128, 256)
    plan = Plan(pick("v4", "v5e", "v5p", "v6e", "7x"), grid, dynamic, bool(grid) and chance(0.25), block)
    steps = len(plan.points)

    def table(values):
        plan.tables.append(np.asarray(values, np.int32))
        return len(plan.tables) - 1

    def formula(count, rising=False):
        kind = pick("constant", "plain", "plain", "halved", "backwards", "diagonal", "table") if grid else "constant"
        if kind != "table":
            return Formula(kind, count, int(random.integers(len(grid) or 1)))
        values = random.integers(count, size=steps)
        return Formula(kind, count, table=table(np.sort(values) if rising else values))

    def window(like=None):
        counts = [pick(1, 1, 2, 3, *grid) or 1 if grid else 1 for _ in range(3)]
        short = [pick(0, 0, 1, size // 2, size - 1) if grid else 0 for size in block]
        shape = counts[0], counts[1] * block[0] - short[0], counts[2] * block[1] - short[1]
        data, dtype = (like.data, like.dtype) if like else (random.integers(LIMIT, size=shape), pick(*DTYPES))
        counts = [-(-size // each) for size, each in zip(data.shape, (1, *block), strict=True)]
        return Window(data, dtype, tuple(formula(count, rising=True) for count in counts))

    def output():
        """Most random index maps come back to a block, so it takes a few tries."""
        for _ in range(20):
            kept, found = len(plan.tables), window()
            runs = [index for index, _ in itertools.groupby(plan.indices(found))]
            if len(runs) == len(set(runs)):
                break
            del plan.tables[kept:]
        else:
            found = window(like=Window(np.zeros((1, *block), int), "int32", ()))
        indices = plan.indices(found)
        found.first = table([step == 0 or indices[step - 1] != index for step, index in enumerate(indices)])
        found.when = formula(2) if chance(0.4) else None
        if len(set(indices)) < math.prod(f.count for f in found.index) or chance(0.3):
            found.alias = len(plan.inputs)
            plan.inputs.append(Window(found.data, found.dtype, found.index) if chance(0.5) else window(like=found))
        return found

    def copy(**options):
        count = pick(2, 3, 5)
        rows = formula(block[0] + 1) if chance(0.4) else None
        return Copy(random.integers(LIMIT, size=(count * block[0], block[1])), formula(count), rows, **options)

    plan.inputs += [window() for _ in range(pick(0, 0, 1, 1, 2))]
    plan.outputs += [output() for _ in range(pick(1, 1, 1, 2, 2, 3))]
    plan.gather = copy(early=chance(0.5)) if chance(0.35) else None
    plan.scatter = copy() if chance(0.25) else None
    plan.has_scratch, plan.trips = chance(0.4), formula(3) if chance(0.25) else None
    return plan

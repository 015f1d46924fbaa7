"""Grows a kernel step by step, running each step on the reference to learn its type and that it is well defined."""

import contextlib
import itertools
import math
import random

import ml_dtypes

from workloads.generator.cases import run_reference
from workloads.generator.programs import Indented, Input, Output, Program, Scratch, Step, Variable, loaded, names_in
from workloads.generator.reference import DTYPES, Machine, Undefined, is_float, limits

KINDS = {}
"""Each kind of step: its weight, and a function of a Builder and an operand that gives the step's source."""

_COUNTING = 1024
_SMALL = [1, 1, 2, 2, 3, 4, 5]
_ROWS = [1, 1, 2, 3, 4, 5, 7, 8, 8, 9, 10, 12, 16, 16, 17, 18, 24, 31, 32, 32, 40, 64, 128, 130]
_LANES = [1, 2, 3, 4, 8, 12, 20, 32, 36, 64, 96, 100, 127, 128, 128, 128, 129, 192, 200, 256, 256, 300, 384]


def kind(weight):
    """Registers a kind of step. It returns an expression, or lines in which `result` is assigned."""

    def register(function):
        KINDS[function.__name__] = weight, function
        return function

    return register


def need(condition):
    """Gives up a step that does not suit its operand."""
    if not condition:
        raise Undefined("an unsuitable operand")


def vregs(shape):
    *leading, rows, lanes = (1, 1, *shape)
    return math.prod(leading) * -(-rows // 8) * -(-lanes // 128)


class Builder(random.Random):
    """Builds one random kernel. It is also the source of randomness, and the steps call it `g`."""

    def __init__(self, seed, kinds, dtypes, max_vregs):
        super().__init__(seed)
        self.kinds, self.dtypes, self.max_vregs = kinds, dtypes, max_vregs
        self.numbers = itertools.count(1)
        self.machine = Machine()
        self.scope = dict(self.machine.names)
        self.buffers, self.steps, self.visible = {}, [], []
        self.counters = []
        """Run-time scalars that start at 0 and stay under 3: the enclosing loops' indices, and the grid's."""
        self.depth = 0
        self.declare(Input("i32", (_COUNTING,), "smem"), "n")

    def chance(self, probability):
        return self.random() < probability

    def name(self, letter):
        return f"{letter}{next(self.numbers)}"

    def dtype(self, accepts=lambda dtype: True):
        """Returns a random type that passes `accepts`. The common types come up more often."""
        choices = [dtype for dtype in self.dtypes if accepts(dtype)]
        need(choices)
        return self.choices(choices, [{"f32": 4, "bf16": 3, "i32": 2, "i8": 2}.get(dtype, 1) for dtype in choices])[0]

    def size(self, axis, rank):
        return self.choice(_LANES if axis == rank - 1 else _ROWS if axis == rank - 2 else _SMALL)

    def shape(self, rank=None):
        rank = self.choices(range(6), [1, 3, 12, 6, 2, 1])[0] if rank is None else rank
        while True:
            shape = tuple(self.size(axis, rank) for axis in range(rank))
            if vregs(shape) <= self.max_vregs // 2:
                return shape

    def factors(self, size, rank):
        """Returns a random shape with `size` elements."""
        shape = []
        for _ in range(rank - 1):
            divisors = [d for d in range(1, min(size, 512) + 1) if size % d == 0]
            weights = [1 if shape else d**0.5 * (1 + 3 * (d % 128 == 0)) for d in divisors]
            shape.insert(0, self.choices(divisors, weights)[0])
            size //= shape[0]
        return (size, *shape)

    def scalar(self, value, slack=0):
        """Returns an expression for `value` that is known only at run time. In a loop it may grow by up to `slack`."""
        need(value < _COUNTING)
        if self.counters and slack >= 2 and self.chance(0.7):
            return f"{self.choice(self.counters)} * {self.randint(1, slack // 2)} + {value}"
        if value and value % 8 == 0 and self.chance(0.7):
            multiple = 128 if value % 128 == 0 else 8
            return self.choice([f"pl.multiple_of(n[{value}], {multiple})", f"n[{value // multiple}] * {multiple}"])
        return f"n[{value}]"

    def range_for(self, dtype):
        """Returns a range for inputs. Wide ranges tell elements apart, and narrow ones keep sums and casts exact."""
        low, high = limits(dtype)
        if is_float(dtype):
            high = min(high, 2 ** (ml_dtypes.finfo(DTYPES[dtype]).nmant + 1) if self.chance(0.2) else 100)
            low = -high
        reach = self.choice([3, 100, high - low, high - low])
        return max(low, -reach), min(high, reach)

    def declare(self, buffer, name=None):
        name = name or self.name({Input: "x", Output: "r", Scratch: "s"}[type(buffer)])
        self.buffers[name] = buffer
        contents = buffer.contents(name) if isinstance(buffer, Input) else None
        self.scope[name] = self.machine.allocate(buffer.shape, buffer.dtype, contents)
        return name

    def input(self, dtype, shape, space="vmem"):
        need(vregs(shape) <= 2 * self.max_vregs)
        return self.declare(Input(dtype, tuple(shape), space, self.range_for(dtype)))

    def load(self, dtype, shape, between=None):
        name = self.name("x")
        buffer, expression = loaded(Variable("", dtype, tuple(shape), between or self.range_for(dtype)), name)
        need(vregs(shape) <= self.max_vregs)
        self.declare(buffer, name)
        return self.add("input", expression)

    def operand(self, dtype, shape):
        """Returns a variable of that type: an earlier one, or a new one that arrives in one of several layouts."""
        shape = tuple(shape)
        need(vregs(shape) <= self.max_vregs)
        earlier = [variable for variable in self.visible if (variable.dtype, variable.shape) == (dtype, shape)]
        ways = ["load", "load", "slice", "broadcast"]
        if earlier:
            ways += ["earlier", "earlier"]
        way = self.choice(ways)
        if way == "earlier":
            return self.choice(earlier)
        if way == "slice" and shape:
            starts = [self.choice([0, 1, 3]) if axis >= len(shape) - 2 else 0 for axis in range(len(shape))]
            ref = self.input(dtype, [start + size for start, size in zip(starts, shape, strict=True)])
            return self.add("load", f"{ref}[{', '.join(f'{start}:' for start in starts)}]")
        if way == "broadcast" and shape:
            thin = self.load(dtype, [self.choice([1, size]) for size in shape])
            return self.add("broadcast", f"jnp.broadcast_to({thin}, {shape})")
        return self.load(dtype, shape)

    def add(self, kind, source):
        """Runs a step, and keeps it."""
        name = self.name("v")
        lines = [f"result = {source}"] if isinstance(source, str) else source
        lines = tuple(line.replace("result", name) if isinstance(line, str) else line for line in lines)
        exec("\n".join(map(str, lines)), self.scope)
        value = self.scope[name]
        need(len(value.shape) <= 5 and vregs(value.shape) <= self.max_vregs)
        between = math.floor(value.data.min()), math.ceil(value.data.max())
        self.visible.append(Variable(name, value.dtype, value.shape, between))
        self.steps.append(Step(kind, self.visible[-1], lines))
        return self.visible[-1]

    def grow(self, x):
        """Adds a step of a random kind on `x`, if one can be found."""
        for _ in range(6):
            (name,) = self.choices(self.kinds, [KINDS[name][0] for name in self.kinds])
            for _ in range(4):
                saved = list(self.steps), list(self.visible), self.machine.signs_of_zeros_known
                try:
                    return self.add(name, KINDS[name][1](self, x))
                except Undefined:
                    self.steps, self.visible, self.machine.signs_of_zeros_known = saved
        return x

    @contextlib.contextmanager
    def nested(self, counter=None):
        """Collects the steps of a body. Yields a function that returns them."""
        need(self.depth < 2)
        saved = self.steps, self.visible, self.counters, self.depth
        self.steps, self.visible, self.depth = [], list(self.visible), self.depth + 1
        if counter:
            self.counters, self.scope[counter] = [*self.counters, counter], self.scope["n"][0]
        try:
            yield lambda: Indented(tuple(self.steps))
        finally:
            self.steps, self.visible, self.counters, self.depth = saved


def generate(seed, *, kinds=None, dtypes=None, max_vregs=32, steps=None):
    """Returns the `Program` of a seed. `kinds` and `dtypes` limit what it uses, and `steps` fixes its length."""
    for attempt in itertools.count():
        builder = Builder(f"{seed}/{attempt}", list(kinds or KINDS), list(dtypes or DTYPES), max_vregs)
        grid = builder.randint(2, 3) if builder.chance(0.15) else None
        builder.counters += ["pl.program_id(0)"] if grid else []
        with contextlib.suppress(Undefined):
            x = builder.operand(builder.dtype(), builder.shape())
            for _ in range(steps or builder.randint(2, 6)):
                x = builder.grow(x if builder.chance(0.8) else builder.choice(builder.visible))
            made = builder.steps
            used = {name for step in made for name in names_in(str(step)) if name != step.result.name}
            results = tuple(step.result for step in made if step.result.name not in used)
            program = Program(tuple(made), builder.buffers, results, grid, builder.chance(0.3))
            run_reference(program.source)
            return program

"""The analysis of integer ranges holds every value that a kernel can compute."""

import random

import numpy as np
import pytest

from smalti.framework import parse_module
from smalti.mosaic import Graph
from smalti.mosaic.analysis import Ranges

BYTES = np.arange(-128, 128, dtype=np.int8)


def unsigned(combine):
    return lambda x, y: combine(x.view(np.uint8), y.view(np.uint8)).view(np.int8)


BY_POSITIVE = {
    "divsi": lambda x, y: (x - np.fmod(x, y)) // y,
    "remsi": np.fmod,
    "divui": unsigned(np.floor_divide),
    "remui": unsigned(np.remainder),
    "shrsi": np.right_shift,
    "shrui": unsigned(np.right_shift),
}
BY_ANY = {
    "addi": np.add,
    "subi": np.subtract,
    "muli": np.multiply,
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "minui": unsigned(np.minimum),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
}
TESTS = {"slt": np.less, "sge": np.greater_equal, "ne": np.not_equal, "eq": np.equal, "ult": unsigned(np.less)}


def analysed(lines):
    module = parse_module("\n".join(["func.func @f(%v0: i8) {", *lines, "return }"]))
    graph = Graph(module.body.operations[0].operation)
    return [Ranges.of(graph)[op.result] for op in graph.ops[:-1]]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_stay_in_their_ranges(seed):
    rng, lines, values, words = random.Random(seed), [], [BYTES], [0]

    def add(text, value, is_word=True):
        lines.append(f"%v{len(values)} = arith.{text} : i8")
        words.extend([len(values)] if is_word else [])
        values.append(value)
        return len(values) - 1

    def constant(low, high):
        number = rng.randint(low, high)
        return add(f"constant {number}", np.full_like(BYTES, number))

    for _ in range(40):
        x, y, name = rng.choice(words[-6:]), rng.choice(words), rng.choice([*BY_POSITIVE, *BY_ANY, *TESTS])
        y = constant(1, 7) if name in BY_POSITIVE else constant(-9, 40) if rng.random() < 0.5 else y
        if name in TESTS:
            test = add(f"cmpi {name}, %v{x}, %v{y}", TESTS[name](values[x], values[y]), is_word=False)
            chosen = rng.choice(words[-6:])
            add(f"select %v{test}, %v{chosen}, %v{x}", np.where(values[test], values[chosen], values[x]))
        else:
            add(f"{name} %v{x}, %v{y}", (BY_POSITIVE | BY_ANY)[name](values[x], values[y]))
    for line, found, value in zip(lines, analysed(lines), values[1:], strict=True):
        assert found.least <= value.min() and value.max() <= found.most, line


def test_a_select_is_followed_for_each_sign():
    lines = [
        "%zero = arith.constant 0 : i8",
        "%ten = arith.constant 10 : i8",
        "%rest = arith.remsi %v0, %ten : i8",
        "%negative = arith.cmpi slt, %rest, %zero : i8",
        "%wrapped = arith.addi %rest, %ten : i8",
        "%index = arith.select %negative, %wrapped, %rest : i8",
    ]
    assert [(each.least, each.most) for each in analysed(lines)[2:]] == [(-9, 9), (0, 1), (1, 19), (0, 9)]

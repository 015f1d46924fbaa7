"""Computes masks and tables of integers from iotas, since the back end accepts no constant but a splat.

A pattern gives a number for each word of a vreg, or none where any will do. Its recipe is found once, as a small
expression over the sublane and lane numbers. For example, the lane indices 0, 2, 4, ... have the recipe
`("shli", LANE, 1)`.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.vregs import Vregs

Recipe: TypeAlias = int | tuple[Any, ...]
"""One of these:

- a number, which is in every word
- ("iota", dimension)
- ("rectangle", top, left, bottom, right), which is a mask
- ("runs", first, ((mask, recipe), ...)), in which each later recipe takes over where its mask is true
- (name, left, right), for an `arith` op or a comparison
"""

SUBLANE, LANE = ("iota", 0), ("iota", 1)
_MOST_RUNS = 6


def build(vregs: Vregs, recipe: Recipe) -> Node:
    """Emits the ops of a recipe."""
    if isinstance(recipe, int):
        return vregs.word(recipe)
    name, *arguments = recipe
    if name == "iota":
        return vregs.iota(*arguments)
    if name == "rectangle":
        return vregs.rectangle(*arguments)
    if name == "runs":
        result = build(vregs, arguments[0])
        for mask, part in arguments[1]:
            result = vregs.select(build(vregs, mask), build(vregs, part), result)
        return result
    operands = [build(vregs, argument) for argument in arguments]
    return vregs.compare(name, *operands) if name in ("eq", "ne", "ult") else vregs.op(f"arith.{name}", *operands)


def size(recipe: Recipe) -> int:
    """Returns about how many instructions a recipe takes."""
    if isinstance(recipe, int):
        return 0
    if recipe[0] == "runs":
        return size(recipe[1]) + sum(1 + size(mask) + size(part) for mask, part in recipe[2])
    return 1 + sum(map(size, recipe[1:]))


def mask_recipe(true: np.ndarray, false: np.ndarray) -> Recipe:
    """Returns the recipe for a mask that is set wherever `true` is, and clear wherever `false` is."""
    if box := rectangle(true, false):
        return box
    for recipe, table in _diagonals(*true.shape):
        numbers = table[true]
        if (numbers == numbers[0]).all() and not (table[false] == numbers[0]).any():
            return "eq", recipe, int(numbers[0])
    return "ne", table_recipe(true.astype(np.int64), true | false), 0


def rectangle(true: np.ndarray, false: np.ndarray) -> Recipe | None:
    """Returns the mask as one rectangle if it can be. It grows to the edges where it may, so that more are alike."""
    return _rectangle(true.tobytes(), false.tobytes(), true.shape)


@functools.lru_cache(1 << 11)
def _rectangle(true_bytes: bytes, false_bytes: bytes, shape: tuple[int, int]) -> Recipe | None:
    true, false = (np.frombuffer(area, bool).reshape(shape) for area in (true_bytes, false_bytes))
    rows, columns = np.flatnonzero(true.any(1)), np.flatnonzero(true.any(0))
    top, bottom, left, right = int(rows[0]), int(rows[-1]) + 1, int(columns[0]), int(columns[-1]) + 1
    if false[top:bottom, left:right].any():
        return None
    height, width = true.shape
    left = left if false[top:bottom, :left].any() else 0
    right = right if false[top:bottom, right:].any() else width
    top = top if false[:top, left:right].any() else 0
    bottom = bottom if false[bottom:, left:right].any() else height
    return "rectangle", top, left, bottom, right


@functools.cache
def _diagonals(sublanes: int, lanes: int) -> list[tuple[Recipe, np.ndarray]]:
    """Returns cheap tables that are constant along stripes or diagonals, each with its recipe."""
    sublane, lane = np.indices((sublanes, lanes))
    periodic = [(("andi", LANE, (1 << bits) - 1), lane % (1 << bits)) for bits in range(1, lanes.bit_length() - 1)]
    return [*periodic, (("subi", LANE, SUBLANE), lane - sublane), (("andi", SUBLANE, 1), sublane % 2)]


def table_recipe(numbers: np.ndarray, needed: np.ndarray, modulus: int = 0) -> Recipe:
    """Returns the recipe for a vreg that holds `numbers` where `needed`. With a modulus, all lie in range(modulus)."""
    numbers = np.where(needed, numbers, 0).astype(np.int64)
    return _table(numbers.tobytes(), needed.tobytes(), numbers.shape, modulus)


@functools.lru_cache(4096)
def _table(number_bytes: bytes, needed_bytes: bytes, shape: tuple[int, int], modulus: int) -> Recipe:
    numbers = np.frombuffer(number_bytes, np.int64).reshape(shape)
    needed = np.frombuffer(needed_bytes, bool).reshape(shape)
    rows = np.flatnonzero(needed.any(1))
    if not len(rows):
        return 0
    if split := _as_sum(numbers, needed, rows, modulus):
        sublane_terms, lanes, lane_terms = split
        by_sublane = _line(rows, sublane_terms, 0, shape, modulus)
        total = _add(_line(lanes, lane_terms, 1, shape, modulus), by_sublane)
        if modulus and isinstance(total, int):
            return total % modulus
        in_range = not modulus or (total == SUBLANE and shape[0] <= modulus) or (total == LANE and shape[1] <= modulus)
        return total if in_range else _wrap(total, modulus)
    lines = [_line(np.flatnonzero(needed[row]), numbers[row][needed[row]], 1, shape, modulus) for row in rows]
    total = _runs([(int(row), line) for row, line in zip(rows, lines, strict=True)], 0, shape)
    return _wrap(total, modulus) if modulus else total


def _wrap(recipe: Recipe, modulus: int) -> Recipe:
    return "andi", recipe, modulus - 1


def _as_sum(
    numbers: np.ndarray, needed: np.ndarray, rows: np.ndarray, modulus: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Splits a table into a term for each sublane plus one for each lane, if it can be.

    Returns the terms for the sublanes in `rows`, the lanes in use, and the terms for those.
    """
    by_lane, known = np.zeros(numbers.shape[1], np.int64), np.zeros(numbers.shape[1], bool)
    by_sublane = []
    for row in rows:
        differences = (numbers[row] - by_lane)[needed[row] & known]
        differences = differences % modulus if modulus else differences
        offset = int(differences[0]) if len(differences) else 0
        if (differences != offset).any():
            return None
        by_sublane.append(offset)
        by_lane = np.where(needed[row] & ~known, numbers[row] - offset, by_lane)
        known |= needed[row]
    return np.array(by_sublane), np.flatnonzero(known), by_lane[known]


def _line(places: np.ndarray, numbers: np.ndarray, dimension: int, shape: tuple[int, int], modulus: int) -> Recipe:
    """Returns the shortest recipe found for a function of the sublane or of the lane, which is given at some places."""
    pieces = list(_straight_pieces(places, numbers, ("iota", dimension), modulus))
    if len(pieces) <= 2:
        return _runs(pieces, dimension, shape)
    candidates = [_runs(pieces, dimension, shape), *_staircases(places, numbers, ("iota", dimension), modulus)]
    if len(candidates) == 1 and len(pieces) > _MOST_RUNS and numbers.min() >= 0 and numbers.max() < 1 << 16:
        candidates.append(_look_up(places, numbers, dimension, shape))
    return min(candidates, key=size)


def _straight_pieces(
    places: np.ndarray, numbers: np.ndarray, iota: Recipe, modulus: int
) -> Iterator[tuple[int, Recipe]]:
    """Cuts a function into straight lines, and yields where each starts, with its recipe."""
    xs, ys = places.tolist(), numbers.tolist()
    start = 0
    wrap = modulus or 1 << 32
    while start < len(xs):
        stop, slope = start + 1, 0
        if stop < len(xs):
            slope = (ys[stop] - ys[start]) // (xs[stop] - xs[start])
            while stop < len(xs) and (ys[start] + slope * (xs[stop] - xs[start]) - ys[stop]) % wrap == 0:
                stop += 1
        if abs(slope) > 1 and stop - start <= 2 < len(xs):  # Two points are not worth a multiplication.
            stop, slope = start + 1, 0
        if stop == start + 1:
            slope = 0
        yield xs[start], _add(_times(iota, slope), ys[start] - slope * xs[start])
        start = stop


def _staircases(places: np.ndarray, numbers: np.ndarray, iota: Recipe, modulus: int) -> Iterator[Recipe]:
    """Fits `slope * x + jump * ((x + phase) // period) + base`, which is what reshapes and strides give."""
    wrap = modulus or 1 << 32
    adjacent = np.flatnonzero(np.diff(places) == 1)
    steps = np.diff(numbers)[adjacent] % wrap
    for slope in list(dict.fromkeys(steps.tolist()))[:2] if len(steps) else [0]:
        rest = (numbers - slope * places) % wrap
        changes = np.flatnonzero(np.diff(rest)) + 1
        if len(changes) < 2:
            continue
        period = int(places[changes[1]] - places[changes[0]])
        jump = int(rest[changes[0]] - rest[0]) % wrap
        phase = -int(places[changes[0]]) % period
        base = (rest - jump * ((places + phase) // period)) % wrap
        if (base == base[0]).all():
            stairs = _times(_divided(_add(iota, phase), period), jump)
            yield _add(_add(_times(iota, slope), stairs), int(base[0]))


def _look_up(places: np.ndarray, numbers: np.ndarray, dimension: int, shape: tuple[int, int]) -> Recipe:
    """Packs small numbers into a few words, from which each lane shifts out its own."""
    width = 1 << (max(int(numbers.max()).bit_length(), 1) - 1).bit_length()
    per_word = 32 // width
    words: dict[int, int] = {}
    for place, number in zip(places.tolist(), numbers.tolist(), strict=True):
        first = place - place % per_word
        words[first] = words.get(first, 0) | number << place % per_word * width
    shift = _times(("andi", ("iota", dimension), per_word - 1), width)
    return "andi", ("shrui", _runs(list(words.items()), dimension, shape), shift), (1 << width) - 1


def _runs(pieces: list[tuple[int, Recipe]], dimension: int, shape: tuple[int, int]) -> Recipe:
    """Joins pieces by selects. Each piece holds from its place until the next one's."""
    later = tuple(
        (("rectangle", start * (1 - dimension), start * dimension, *shape), recipe)
        for (_, before), (start, recipe) in itertools.pairwise(pieces)
        if recipe != before
    )
    return ("runs", pieces[0][1], later) if later else pieces[0][1]


def _add(left: Recipe, right: Recipe) -> Recipe:
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    if right == 0:
        return left
    return right if left == 0 else ("addi", left, right)


def _times(recipe: Recipe, factor: int) -> Recipe:
    if factor in (0, 1):
        return recipe if factor else 0
    if factor in (-1, (1 << 32) - 1):
        return "subi", 0, recipe
    if factor > 0 and factor.bit_count() == 1:
        return "shli", recipe, factor.bit_length() - 1
    return "muli", recipe, factor


def _divided(recipe: Recipe, divisor: int) -> Recipe:
    """Divides by a multiplication and a shift. That is exact for dividends and divisors below 2048."""
    if divisor.bit_count() == 1:
        return ("shrui", recipe, divisor.bit_length() - 1) if divisor > 1 else recipe
    shift = 11 + divisor.bit_length()
    return "shrui", ("muli", recipe, -(-(1 << shift) // divisor)), shift

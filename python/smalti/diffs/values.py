"""Runs two functions in the executor on the same inputs, and finds where their results first differ."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from smalti.diffs.inputs import on_device, seeded, type_name, why_too_large
from smalti.diffs.tolerances import count_nans, default_tolerance, exceeding, largest_error, rounds_matmuls, widened
from smalti.executor import KernelError
from smalti.framework import Pass, Pipeline
from smalti.frontend.interpret import interpret
from smalti.mosaic.verdicts import PortabilityWarning
from smalti.targets import DEFAULT_TARGET, Target, get_target

Passes = str | Pass | Pipeline | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mismatch:
    """The first element at which two results are further apart than the tolerance.

    Attributes:
        result: The result's path in the pytree, such as "result" or "result[1]['loss']".
        index: The element's index, the first in row-major order.
        count: How many of the result's `size` elements differ.
        region: The smallest slice that holds all of those, as a start and a stop for each axis.
    """

    result: str
    index: tuple[int, ...]
    old: complex
    new: complex
    count: int
    size: int
    region: tuple[tuple[int, int], ...]

    def __str__(self) -> str:
        place = self.result + (f"[{', '.join(map(str, self.index))}]" if self.index else "")
        old, new = (str(value) if isinstance(value, int) else f"{value:.7g}" for value in (self.old, self.new))
        first = f"{place} was {old} and is {new}"
        if self.count == 1:
            return first
        region = ", ".join(f"{start}:{stop}" for start, stop in self.region)
        return f"{first}; {self.count:,} of its {self.size:,} elements differ, all in [{region}]"


@dataclasses.dataclass(frozen=True)
class ValueCheck:
    """Whether two versions compute the same values.

    Attributes:
        match: True or False, or None if the values were not compared.
        details: How close they are, where they differ, or why they were not compared.
        error: The largest difference in any result, relative to that result's largest old value.
        is_identical: Whether every bit is the same.
        difference: Where the values first differ, if they have the same shapes and do.
        has_failed: Whether they were to be compared, and a version could not be run.
    """

    match: bool | None
    details: str
    error: float | None = None
    is_identical: bool = False
    difference: Mismatch | None = None
    has_failed: bool = False

    def __str__(self) -> str:
        verbs = {True: "Values match", False: "Values differ", None: "Values were not compared"}
        return f"{verbs[self.match]}: {self.details}."


def compare_values(
    old: Callable[..., object],
    new: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object] | None = None,
    *,
    target: str | Target = DEFAULT_TARGET,
    seed: int = 0,
    tolerance: float | None = None,
    pipelines: tuple[Passes, Passes] = (None, None),
) -> ValueCheck:
    """Runs both functions, each after its own passes, and compares their results.

    Arguments that are `jax.ShapeDtypeStruct`s get random values from `seed`. A fault in a kernel of `new` counts as a
    mismatch. Any other failure to run is reported in the result, and not raised.
    """
    chip, given = get_target(target), (tuple(args), dict(kwargs or {}))
    if reason := why_too_large(given):
        return ValueCheck(None, f"{reason}, so give smaller shapes for the values")
    results: list[dict[str, np.ndarray]] = []
    for name, function, pipeline in zip(("old", "new"), (old, new), pipelines, strict=True):
        try:
            if not results:
                args, kwargs = seeded(given, seed)
            results.append(_run(function, args, kwargs or {}, chip, pipeline))
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            if name == "new" and isinstance(error, KernelError):
                return ValueCheck(False, f"the new version has a fault: {reason}")
            return ValueCheck(None, f"the {name} version cannot run: {type(error).__name__}: {reason}", has_failed=True)

    @functools.cache
    def has_rounding() -> bool:
        return any(rounds_matmuls(function, args, chip, **(kwargs or {})) for function in (old, new))

    is_seeded = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(given))
    inputs = f"seeded inputs (seed {seed})" if is_seeded else "the given inputs"
    return _compare(results[0], results[1], inputs, tolerance, has_rounding)


def _run(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], chip: Target, passes: Passes
) -> dict[str, np.ndarray]:
    """Returns a function's results by their paths. Kernels are not lowered to vregs, which only takes longer."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PortabilityWarning)  # The verdict says the same.
        results = interpret(function, chip, lowered=False, pipeline=passes)(*on_device(args), **on_device(kwargs))
    leaves = jax.tree.leaves_with_path(results)
    return {f"result{jax.tree_util.keystr(path)}": _as_numbers(leaf) for path, leaf in leaves}


def _as_numbers(leaf: jax.Array) -> np.ndarray:
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def _compare(
    old: Mapping[str, np.ndarray],
    new: Mapping[str, np.ndarray],
    inputs: str,
    tolerance: float | None,
    has_rounding: Callable[[], bool],
) -> ValueCheck:
    if len(old) != len(new):
        return ValueCheck(False, f"the number of results was {len(old)} and is {len(new)}")
    largest, first = 0.0, None
    pairs = list(zip(old, old.values(), new.values(), strict=True))
    for name, before, after in pairs:
        if (before.shape, before.dtype) != (after.shape, after.dtype):
            return ValueCheck(False, f"{name} was {type_name(before)} and is {type_name(after)}")
        error = largest_error(after, before)
        limit = default_tolerance(before.dtype, error, has_rounding) if tolerance is None else tolerance
        largest = max(largest, error)
        if first is None and error > limit:
            first = _first_mismatch(name, before, after, exceeding(after, before, limit))
    if first:
        return ValueCheck(False, str(first), largest, difference=first)
    size = sum(array.size for array in old.values())
    nans = sum(map(count_nans, old.values()))
    if nans == size:
        return ValueCheck(None, f"on {inputs}, the results are empty or all NaN", has_failed=True)
    is_identical = largest == 0 and all(before.tobytes() == after.tobytes() for _, before, after in pairs)
    closeness = "bit for bit" if is_identical else f"to {largest:.2g} of the largest value"
    caveat = f", but {nans:,} of {size:,} are NaN in both versions" if nans else ""
    return ValueCheck(True, f"{closeness}, on {inputs}{caveat}", largest, is_identical)


def _first_mismatch(name: str, old: np.ndarray, new: np.ndarray, differs: np.ndarray) -> Mismatch:
    index = tuple(map(int, np.unravel_index(np.argmax(differs), old.shape)))
    region = []
    for axis in range(old.ndim):
        (places,) = np.any(differs, axis=tuple(other for other in range(old.ndim) if other != axis)).nonzero()
        region.append((int(places[0]), int(places[-1]) + 1))
    before, after = (widened(np.asarray(array[index])).item() for array in (old, new))
    count = int(np.sum(differs))
    return Mismatch(result=name, index=index, old=before, new=after, count=count, size=old.size, region=tuple(region))

"""Fits the few constants of the cost model that a set of measurements determines.

Errors and constants are both taken as logarithms, and the fit minimises the mean absolute error, so that an op that the
model gets wrong for another reason does not pull it far. For the same reason, a slow op counts no more than a fast one.

1. Each constant is nudged, which gives its effect on each prediction.
2. In that linear model, constants are chosen one at a time, for as long as one lowers the mean error enough and does
   not raise the median. One that moves no prediction, or that does what a chosen one does, is left alone.
3. The chosen ones are refined against the real model.
"""

from collections.abc import Callable, Sequence

import numpy as np

from smalti.targets import CalibratedTarget, Target
from smalti.targets.constants import ConstantEntry

MAX_CONSTANTS = 5
MAX_FACTOR = 4
"""A constant stays within this factor of its value. A larger error has a cause that the model lacks."""

_NUDGE = 0.05
_LEAST_EFFECT = 0.25
"""Some prediction must change by this share of a constant's own change."""
_LEAST_GAIN = 0.02
"""A constant is chosen only if the predictions that it moves get this much better, on average."""
_TIED = 0.98
_MEASUREMENTS_PER_CONSTANT = 2
_REFINEMENTS, _REWEIGHTINGS = 8, 30
_EXACT = 1e-3
"""An error that is as good as none."""


def fit(chip: Target, measured: Sequence[float], predict: Callable[[Target], Sequence[float]]) -> CalibratedTarget:
    """Returns `chip` with constants under which `predict` comes closer to `measured`. All times must be positive."""
    entries = [entry for entry in chip.constants.table() if _is_adjustable(entry)]
    lowest = np.full(len(entries), -np.log(MAX_FACTOR))
    highest = np.log([_most(entry) / entry.value for entry in entries])

    def moved(steps: np.ndarray) -> CalibratedTarget:
        pairs = zip(entries, np.exp(steps), strict=True)
        values = {entry.name: float(f"{entry.value * factor:.4g}") for entry, factor in pairs if factor != 1}
        return CalibratedTarget.of(chip, values)

    def errors_at(steps: np.ndarray) -> np.ndarray:
        return np.log(np.divide(measured, predict(moved(steps))))

    def solve(chosen: list[int], errors: np.ndarray, start: np.ndarray) -> np.ndarray:
        """Returns the best steps by the linear model, given the errors at the steps `start`."""
        steps = start.copy()
        steps[chosen] += _least_absolute(
            effects[:, chosen], errors, (lowest - start)[chosen], (highest - start)[chosen]
        )
        return steps

    steps = np.zeros(len(entries))
    errors = errors_at(steps)
    effects = np.transpose([(errors_at(-_NUDGE * unit) - errors) / _NUDGE for unit in np.eye(len(entries))])

    reach = np.abs(effects).sum(axis=0)
    candidates = np.flatnonzero(np.abs(effects).max(axis=0) >= _LEAST_EFFECT).tolist()
    chosen, left = list[int](), np.abs(errors)
    while len(chosen) < min(MAX_CONSTANTS, max(len(measured) // _MEASUREMENTS_PER_CONSTANT, 1)):
        after = {
            k: np.abs(errors - effects @ solve([*chosen, k], errors, steps)) for k in candidates if k not in chosen
        }
        gains = {k: left.sum() - after[k].sum() for k in after if np.median(after[k]) <= np.median(left) + _EXACT}
        gains = {k: gain for k, gain in gains.items() if gain >= _LEAST_GAIN * max(reach[k], 1)}
        if not gains:
            break
        # Of constants that do about equally well, the one with the largest effect has to move the least.
        chosen.append(max((k for k in gains if gains[k] >= _TIED * max(gains.values())), key=reach.__getitem__))
        left = after[chosen[-1]]

    stride = 1.0
    for _ in range(_REFINEMENTS if chosen else 0):
        trial = steps + stride * (solve(chosen, errors, steps) - steps)
        trial_errors = errors_at(trial)
        if np.abs(trial_errors).sum() < np.abs(errors).sum():
            steps, errors = trial, trial_errors
        else:
            stride /= 2
    return moved(steps)


def _is_adjustable(entry: ConstantEntry) -> bool:
    """Returns whether a constant is fitted, an efficiency or a delay, and is no end of `seconds_range`."""
    is_estimate = entry.origin == "fitted" or entry.name.endswith(("_efficiency", "_seconds"))
    return is_estimate and not entry.name.endswith(("_low", "_high"))


def _most(entry: ConstantEntry) -> float:
    """Returns the highest value that a constant may get. No unit runs faster than its peak."""
    is_share = entry.name.endswith(("efficiency", "share")) and entry.value <= 1
    return min(entry.value * MAX_FACTOR, 1) if is_share else entry.value * MAX_FACTOR


def _least_absolute(matrix: np.ndarray, wanted: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Returns the `x` within the bounds that minimises the sum of `abs(wanted - matrix @ x)`.

    It is found by least squares, with each row weighted by one over its last error. An `x` at a bound is held there.
    """
    scales = np.ones(len(wanted))
    for _ in range(_REWEIGHTINGS):
        scaled, goal = matrix * scales[:, None], wanted * scales
        x = np.linalg.lstsq(scaled, goal)[0]
        is_held = (x < lowest) | (x > highest)
        x = np.clip(x, lowest, highest)
        x[~is_held] = np.linalg.lstsq(scaled[:, ~is_held], goal - scaled[:, is_held] @ x[is_held])[0]
        x = np.clip(x, lowest, highest)
        scales = np.maximum(np.abs(wanted - matrix @ x), _EXACT) ** -0.5
    return x

"""The result of `compare`: its tables, and the calibration that follows from them."""

import collections
import dataclasses
import functools
import io
import math
import statistics
from collections.abc import Callable, Sequence

from rich.console import Console, Group, RenderableType

from smalti.cost import Cost, Estimate
from smalti.cost.wording import percent, plural, ratio
from smalti.profiles import rendering
from smalti.profiles.fitting import fit
from smalti.profiles.predicting import OpPredictor
from smalti.profiles.records import Profile, ProfiledOp, ProfileError
from smalti.profiles.rows import ComparedTime, by_gap, by_kernel, by_scope, mean_call, summed, with_cost
from smalti.report.terminal import bullets, section, show
from smalti.targets import CalibratedTarget, System, Target, get_target

_SHORTEST_SECONDS = 1e-7
"""A call that is shorter than this only starts something, or finds it done."""
_LINES, _WIDTH = 8, 160


@dataclasses.dataclass(frozen=True)
class ProfiledWork:
    """The ops of a profile that are compared, and the means to predict them.

    Attributes:
        module: The one module that they are from, if one was chosen.
        estimate: Takes a `target`, and estimates the user's program.
    """

    profile: Profile
    module: str | None
    ops: Sequence[ProfiledOp]
    predictor: OpPredictor
    estimate: Callable[..., Estimate] | None
    notes: Sequence[str]

    @functools.cached_property
    def runs(self) -> int:
        """How often the module ran. If the profile does not say, that is inferred from the calls of its ops."""
        module = self.profile.modules.get(self.module or "")
        return module.runs if module else math.gcd(*(op.calls for op in self.ops))


class ProfileComparison:
    """Measured times beside predicted ones. In `kernels`, `ops` and `scopes`, the largest gaps come first.

    Attributes:
        program: The estimate of the program, if one was given.
    """

    def __init__(self, work: ProfiledWork, system: System) -> None:
        self._work = work
        self.profile, self.system = work.profile, system
        self.program = work.estimate(target=system) if work.estimate else None
        self._kernel_calls = by_kernel(work.ops, self.program)
        self._costs: dict[ProfiledOp, Cost] = {}
        for name, calls in self._kernel_calls.items():
            if self.program and (kernels := [kernel for kernel in self.program.kernels if kernel.name == name]):
                self._costs |= dict.fromkeys(calls, mean_call(kernels))
        self._costs |= work.predictor.predict(system)

    @functools.cached_property
    def total(self) -> ComparedTime:
        """All the ops together. With a program, the prediction is for its runs, which `calls` counts."""
        row = summed(self._work.module or self.profile.device, self._work.ops, self._costs)
        if not self.program:
            return row
        return dataclasses.replace(with_cost(row, self.program, self._work.runs), calls=self._work.runs)

    @functools.cached_property
    def kernels(self) -> tuple[ComparedTime, ...]:
        """The calls of each Pallas kernel."""
        return by_gap(summed(name, calls, self._costs) for name, calls in self._kernel_calls.items())

    @functools.cached_property
    def ops(self) -> tuple[ComparedTime, ...]:
        """Each op of the profile."""
        return by_gap(summed(op.name, [op], self._costs) for op in self._work.ops)

    @functools.cached_property
    def scopes(self) -> tuple[ComparedTime, ...]:
        """The ops in each `jax.named_scope`, with the program's prediction if it has that scope."""
        rows = (summed(name, ops, self._costs) for name, ops in by_scope(self._work.ops).items())
        own, runs = self.program.scopes if self.program else {}, self._work.runs
        return by_gap(with_cost(row, own[row.name], runs) if row.name in own else row for row in rows)

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """What has no prediction, and what the predictions rest on."""
        omitted = collections.defaultdict(list)
        for op, reason in self._work.predictor.unpredicted.items():
            if op not in self._costs:
                omitted[reason].append(op.device_seconds)
        notes = list(self._work.notes)
        for reason, times in sorted(omitted.items(), key=lambda group: -sum(group[1])):
            share = percent(ratio(sum(times), self.total.measured))
            notes.append(f"no prediction for {plural(len(times), 'op')} ({share} of the time): {reason}")
        if self.program:
            notes += [f"{unknown.message}; supply {unknown.remedy}" for unknown in self.program.unknowns]
        return tuple(dict.fromkeys([*notes, *self._work.predictor.notes]))

    @property
    def median_error(self) -> float | None:
        """The median relative error of what has a prediction, and takes 100 ns or more a call."""
        errors = [abs(predicted / measured - 1) for measured, predicted in self._samples]
        return statistics.median(errors) if errors else None

    @functools.cached_property
    def _samples(self) -> list[tuple[float, float]]:
        """The measured and the predicted seconds of each thing that is predicted by itself, in a fixed order."""
        from_hlo = self._work.predictor.costs
        # One name can stand for several of a program's kernels, and then only their sum is predicted.
        groups = [[op] for op in from_hlo]
        groups += (
            [op for op in ops if op in self._costs and op not in from_hlo] for ops in self._kernel_calls.values()
        )
        samples = []
        for ops in filter(None, groups):
            measured = sum(op.device_seconds for op in ops)
            if measured >= _SHORTEST_SECONDS * sum(op.calls for op in ops):
                samples.append((measured, sum(self._costs[op].seconds * op.calls for op in ops)))
        if self.program and self.total.measured:
            samples.append((self.total.measured, self.program.seconds * self._work.runs))
        return samples

    def on(self, chip: Target) -> "ProfileComparison":
        """Returns the same comparison for a variant of the chip, such as a calibrated one."""
        return ProfileComparison(self._work, System(chip, self.system.slices, self.system.topology))

    def calibrated(self) -> CalibratedTarget:
        """Returns the chip, with the few constants that this profile determines fitted to it.

        The result's `fitted` names them, and its `save` writes a file that every `target` accepts.
        """
        used = [at for at, (_, predicted) in enumerate(self._samples) if predicted]
        if not used:
            raise ProfileError("; ".join([f"{self.profile.path} has nothing to calibrate to", *self.notes[:3]]))

        def predict(chip: Target) -> list[float]:
            samples = self.on(chip)._samples
            return [samples[at][1] or _SHORTEST_SECONDS for at in used]  # A wait can shrink to nothing.

        return fit(get_target(self.system), [self._samples[at][0] for at in used], predict)

    def to_json(self) -> dict[str, object]:
        """Returns the figures. Times are in seconds."""

        def as_json(row: ComparedTime) -> dict[str, object]:
            return vars(row) | {"gap": row.gap, "ratio": row.ratio}

        return {
            "schema": "smalti-compare",
            "version": 1,
            "profile": str(self.profile.path),
            "device": self.profile.device,
            "target": self.system.name,
            "total": as_json(self.total),
            "median_error": self.median_error,
            "kernels": list(map(as_json, self.kernels)),
            "ops": list(map(as_json, self.ops)),
            "scopes": list(map(as_json, self.scopes)),
            "notes": list(self.notes),
        }

    def show(self, lines: int = _LINES) -> None:
        """Prints the comparison, with at most `lines` rows in each table."""
        show(*self._parts(lines))

    def __repr__(self) -> str:
        stream = io.StringIO()
        Console(file=stream, width=_WIDTH, force_terminal=False, force_jupyter=False).print(Group(*self._parts(_LINES)))
        return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())

    def _parts(self, lines: int) -> list[RenderableType]:
        runs = f"{plural(self.total.calls, 'run')} of " if self.program else ""
        title = f"{runs}{self.total.name} on {self.system.name}, from {self.profile.path}"
        return [
            *section(title, rendering.headlines(self.total, self.median_error))[1:],
            *rendering.gaps({"kernel": self.kernels, "op": self.ops, "scope": self.scopes}, lines),
            *section("Notes", bullets(self.notes)),
        ]

"""Declares one constant of the cost model, with its value, origin and meaning."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple

Origin = Literal["data sheet", "measured", "fitted", "tuned by hand", "assumed"]
"""Where a value comes from. A "measured" one is read from one published experiment, and a "fitted" one from many."""


class ConstantEntry(NamedTuple):
    """A row of the table of constants."""

    name: str
    value: float
    origin: Origin
    meaning: str


def constant(value: float, origin: Origin, meaning: str, by_chip: Mapping[str, float] | None = None) -> float:
    """Returns a dataclass field that the table lists. `by_chip` has the built-in chips whose value is another."""
    return dataclasses.field(default=value, metadata={"origin": origin, "meaning": meaning, "by_chip": by_chip or {}})

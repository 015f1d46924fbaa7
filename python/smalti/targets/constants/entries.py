"""Declares one constant of the cost model, with its value, origin and meaning."""

import dataclasses
from typing import Literal, NamedTuple

Origin = Literal["data sheet", "measured", "fitted", "tuned by hand", "assumed"]
"""Where a value comes from. A "measured" one is read from one published experiment, and a "fitted" one from many."""


class ConstantEntry(NamedTuple):
    """A row of the table of constants."""

    name: str
    value: float
    origin: Origin
    meaning: str


def constant(value: float, origin: Origin, meaning: str) -> float:
    """Returns a dataclass field that has `value` as its default, and that the table lists."""
    return dataclasses.field(default=value, metadata={"origin": origin, "meaning": meaning})

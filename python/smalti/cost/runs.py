"""Describes what the front end lends to `cost-annotate`, so that it can execute a program."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

CompiledModule = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


@dataclasses.dataclass(frozen=True, eq=False)
class RunInputs:
    """The value of the pass option `execute`, where it is more than `true`.

    Attributes:
        arrays: The values of the entry function's arguments, by position. The others get seeded values.
        compile: Compiles a StableHLO module, or returns None if it cannot. It serves the ops that the cost model
            cannot evaluate itself.
    """

    arrays: Mapping[int, ArrayLike] = dataclasses.field(default_factory=dict)
    compile: Callable[[str], CompiledModule | None] = lambda module: None

    def __str__(self) -> str:
        return "true"

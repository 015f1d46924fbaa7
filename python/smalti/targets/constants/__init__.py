"""The constants of the cost model. Every chip carries them as `Target.constants`, so a calibrated chip has others."""

import dataclasses
from typing import Self

from smalti.targets.constants.entries import ConstantEntry
from smalti.targets.constants.kernels import KernelConstants
from smalti.targets.constants.programs import ProgramConstants
from smalti.targets.constants.sparse_cores import SparseCoreConstants

__all__ = ["ConstantEntry", "Constants"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Constants(ProgramConstants, KernelConstants, SparseCoreConstants):
    """All constants of the cost model. The defaults are those of most chips."""

    @classmethod
    def of_chip(cls, name: str) -> Self:
        """Returns the constants of a built-in chip."""
        fields = dataclasses.fields(cls)
        return cls(**{field.name: field.metadata["by_chip"].get(name, field.default) for field in fields})

    def table(self) -> list[ConstantEntry]:
        """Returns each constant with its value, origin and meaning."""
        return [
            ConstantEntry(field.name, getattr(self, field.name), field.metadata["origin"], field.metadata["meaning"])
            for field in dataclasses.fields(self)
        ]

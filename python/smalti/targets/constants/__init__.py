"""The constants of the cost model. Every chip carries them as `Target.constants`, so a calibrated chip has others."""

import dataclasses

from smalti.targets.constants.entries import ConstantEntry
from smalti.targets.constants.kernels import KernelConstants
from smalti.targets.constants.programs import ProgramConstants

__all__ = ["ConstantEntry", "Constants"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Constants(ProgramConstants, KernelConstants):
    """All constants of the cost model. The built-in chips share the default values."""

    def table(self) -> list[ConstantEntry]:
        """Returns each constant with its value, origin and meaning."""
        fields = dataclasses.fields(self)
        return [ConstantEntry(field.name, getattr(self, field.name), **field.metadata) for field in fields]

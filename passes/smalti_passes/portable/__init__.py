"""The portable subset, and the pass that reports what lies outside it."""

from smalti_passes.portable import arithmetic, memory, movement  # noqa: F401
from smalti_passes.portable.buffers import Buffers
from smalti_passes.portable.checking import CheckMosaic
from smalti_passes.portable.subset import LIMITS, Outside
from smalti_passes.portable.survey import RULES, Departure, Survey

__all__ = ["LIMITS", "RULES", "Buffers", "CheckMosaic", "Departure", "Outside", "Survey"]

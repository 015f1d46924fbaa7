"""The chips that smalti compiles for, and the systems that are made of them."""

from smalti.targets.calibrated import CalibratedTarget
from smalti.targets.chips import BUILT_IN as BUILT_IN
from smalti.targets.chips import DEFAULT_TARGET, TARGETS, Slots, Target, register_target
from smalti.targets.chips import LOADERS as LOADERS
from smalti.targets.constants import Constants
from smalti.targets.subsets import Subset
from smalti.targets.systems import System, get_system, get_target

__all__ = [
    "DEFAULT_TARGET",
    "TARGETS",
    "CalibratedTarget",
    "Constants",
    "Slots",
    "Subset",
    "System",
    "Target",
    "get_system",
    "get_target",
    "register_target",
]

"""Facts about a function's integers, memory and DMAs, for any pass or plugin to use."""

from smalti.mosaic.analysis.dmas import Dmas
from smalti.mosaic.analysis.effects import may_alias
from smalti.mosaic.analysis.ranges import Interval, Ranges

__all__ = ["Dmas", "Interval", "Ranges", "may_alias"]

"""Facts about a function's memory and DMAs, for any pass or plugin to use."""

from smalti.mosaic.analysis.dmas import Dmas
from smalti.mosaic.analysis.effects import may_alias

__all__ = ["Dmas", "may_alias"]

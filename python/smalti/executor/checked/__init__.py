"""The checked mode: the NumPy executor, watching for what goes wrong on a chip."""

from smalti.executor.checked.running import WAIVABLE, run_checked

__all__ = ["WAIVABLE", "run_checked"]

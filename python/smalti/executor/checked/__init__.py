"""The checked mode: the NumPy executor, watching for what goes wrong on a chip."""

from smalti.executor.checked.running import run_checked

__all__ = ["run_checked"]

"""`smalti-opt`: runs passes on MLIR files, as mlir-opt does."""

import gc
import sys
from collections.abc import Sequence

from smalti_tools.supervising import supervise

__all__ = ["main"]


def main(words: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status.

    Without `words` it reads `sys.argv` and owns the process, so it also collects garbage less often, to save time.
    """
    if words is None:
        supervise("smalti-opt")
        gc.set_threshold(200_000)
    from smalti_tools.opt.driver import run

    status = run(sys.argv[1:] if words is None else words)
    if words is None:
        gc.freeze()
    return status

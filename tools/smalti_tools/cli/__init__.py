"""`smalti`: checks, reports on, runs and tunes a JAX function or a .mlir file."""

import importlib
import os
import sys
from collections.abc import Sequence

from smalti_tools.supervising import supervise

__all__ = ["main"]


def main(words: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status. Without `words` it reads `sys.argv` and owns the process."""
    if words is None:
        supervise("smalti")
    from smalti_tools.cli.arguments import parse_arguments
    from smalti_tools.console import exit_status

    def command() -> int:
        arguments = parse_arguments(sys.argv[1:] if words is None else words)
        # Otherwise an installed libtpu would look for a chip, and take it from whoever is using it.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        # Each command has a module, imported only now: some load JAX, which takes a second.
        return importlib.import_module(f"{__name__}.{arguments.command.replace('-', '_')}").main(arguments) or 0

    return exit_status("smalti", command)

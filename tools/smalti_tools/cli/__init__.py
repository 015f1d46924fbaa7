"""`smalti`: checks, reports on, runs and tunes a JAX function or a .mlir file."""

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
    from smalti_tools.cli.devices import showing_devices
    from smalti_tools.console import exit_status

    def command() -> int:
        # Otherwise an installed libtpu would look for a chip, and take it from whoever is using it.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        arguments = parse_arguments(sys.argv[1:] if words is None else words)
        if "devices" not in arguments:
            return arguments.main(arguments) or 0
        with showing_devices(arguments.devices):
            return arguments.main(arguments) or 0

    return exit_status("smalti", command)

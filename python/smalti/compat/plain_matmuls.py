"""Has moved to `emulation.plain_matmuls`."""

from smalti.compat.emulation.plain_matmuls import *  # noqa: F403

"""Has moved to `emulation.analyses`."""

from smalti.compat.emulation.analyses import *  # noqa: F403

"""Defines the exception that `strict=True` raises for a kernel that a chip's compiler would reject."""

import jax

from smalti.compat.private import find
from smalti.mosaic.verdicts import Finding, PortabilityError

__all__ = ["ChipRejection"]

_ERRORS = "jax._src.pallas.mosaic.error_handling"


class _NoMosaicError(Exception):
    """Stands in for Pallas's `MosaicError` in a JAX that has none."""


_MosaicError: type[Exception] = find(f"{_ERRORS}:MosaicError") or _NoMosaicError


class ChipRejection(PortabilityError, _MosaicError, jax.errors.JaxRuntimeError):  # type: ignore[misc, valid-type]
    """A kernel's rejection. It also has the types that JAX raises on a chip, since test suites expect those."""

    def at(self, finding: Finding) -> "ChipRejection":
        """Returns the exception with the kernel's line as its last frame, as on a chip."""
        make_frame, make_traceback = find(f"{_ERRORS}:RawFrame"), find(f"{_ERRORS}:traceback_from_raw_frames")
        if not (finding.file and make_frame and make_traceback):
            return self  # The message has the line too.
        return self.with_traceback(make_traceback([make_frame(finding.kernel, finding.file, finding.line, 0)]))

"""The exception of the strict option."""

import jax
from jax._src.pallas.mosaic.error_handling import MosaicError, RawFrame, traceback_from_raw_frames

from smalti.mosaic.verdicts import Finding, PortabilityError


class ChipRejection(PortabilityError, MosaicError, jax.errors.JaxRuntimeError):
    """It has the types that JAX raises on a chip, which tests expect."""

    def at(self, finding: Finding) -> "ChipRejection":
        """With the kernel's line as its last frame, as there."""
        frames = [RawFrame(finding.kernel, finding.file, finding.line, 0)]
        return self.with_traceback(traceback_from_raw_frames(frames)) if finding.file else self

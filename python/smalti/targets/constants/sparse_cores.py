"""The constants of the model of SparseCore kernels."""

import dataclasses

from smalti.targets.constants.entries import constant


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseCoreConstants:
    """The constants that the time of a SparseCore kernel depends on."""

    sparse_launch_seconds: float = constant(2e-5, "fitted", "Starting a SparseCore kernel, and learning of its end.")

"""A plugin with a chip of its own: a v5e with twice the HBM bandwidth, which also adds bf16 without widening it."""

import dataclasses

from smalti.targets import get_target, register_target

v5e = get_target("v5e")
register_target(
    dataclasses.replace(
        v5e,
        name="wide",
        hbm_bytes_per_second=2 * v5e.hbm_bytes_per_second,
        packed_ops=(*v5e.packed_ops, "arith.addf:bf16"),
    )
)

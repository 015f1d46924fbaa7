"""The TPU chips that smalti compiles for."""

import dataclasses

__all__ = ["DEFAULT_TARGET", "TARGETS", "Target", "get_target"]

MIB = 1 << 20


@dataclasses.dataclass(frozen=True)
class Target:
    """One device as JAX sees it. Rates are for the whole device; memories and units are for one of its cores.

    The figures are those of JAX's TPU info table. They are repeated here so that passes need not import JAX.
    """

    name: str
    device_kind: str
    generation: int
    cores: int
    mxu_size: int
    mxu_count: int
    vmem_bytes: int
    hbm_bytes: float
    hbm_bytes_per_second: float
    bf16_flops_per_second: float
    int8_flops_per_second: float = 0
    fp8_flops_per_second: float = 0
    int4_flops_per_second: float = 0
    sublanes: int = 8
    lanes: int = 128


TARGETS = {
    target.name: target
    for target in (
        Target("v4", "TPU v4", 4, 2, 128, 4, 16 * MIB, 34.4e9, 1.23e12, 2.75e14),
        Target("v5e", "TPU v5 lite", 5, 1, 128, 4, 128 * MIB, 17.2e9, 8.2e11, 1.97e14, 3.94e14, 0, 7.88e14),
        Target("v5p", "TPU v5", 5, 2, 128, 4, 64 * MIB, 103e9, 2.46e12, 4.59e14, 9.18e14, 0, 1.84e15),
        Target("v6e", "TPU v6 lite", 6, 1, 256, 2, 128 * MIB, 34.4e9, 1.64e12, 9.2e14, 1.84e15, 9.2e14, 3.68e15),
        Target("7x", "TPU7x", 7, 1, 256, 2, 64 * MIB, 103e9, 3.7e12, 1.155e15, 0, 2.3e15, 0),
    )
}
DEFAULT_TARGET = "v5e"


def get_target(target: str | Target = DEFAULT_TARGET) -> Target:
    """The chip of that name."""
    if isinstance(target, Target):
        return target
    if target not in TARGETS:
        raise ValueError(f"unknown target {target!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[target]

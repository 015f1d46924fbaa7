"""Reads the flags of XLA that change a chip's limits.

A flag can be set in `LIBTPU_INIT_ARGS`, in `jax.jit`'s `compiler_options`, or in a kernel's `CompilerParams.flags`.
The front end applies the first two, in that order, and the passes apply the last.
"""

import dataclasses
import math
import os
import re
from collections.abc import Mapping

from smalti.targets.chips import Target
from smalti.targets.systems import System

VMEM_FLAG = "xla_tpu_scoped_vmem_limit_kib"
TALL_TILES_FLAG = "xla_tpu_enable_large_2nd_minor_layout_for_x16"

_FLAG = re.compile(r"(?<!\S)--?(\w+)(?:=(\S*)|\s+(\d+)(?!\S))?")
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


def environment_flags() -> dict[str, object]:
    """Returns the flags in `LIBTPU_INIT_ARGS`, by name. The last value of a flag wins."""
    flags: dict[str, object] = {}
    for name, attached, separate in _FLAG.findall(os.environ.get("LIBTPU_INIT_ARGS", "")):
        if name.startswith("noxla_"):
            flags[name.removeprefix("no")] = False
        else:
            flags[name] = attached or separate or True
    return flags


def with_flags(chip: Target, flags: Mapping[str, object]) -> Target:
    """Returns the chip as XLA sets it up under these flags. Raises ValueError if a flag's value is malformed."""
    given = {name.lower(): str(value).strip("\"'").lower() for name, value in flags.items()}
    if (text := given.get(VMEM_FLAG)) is not None:
        if not re.fullmatch(r"-1|\d{1,12}", text, re.ASCII):
            raise ValueError(f"XLA's flag {VMEM_FLAG} must be a number of KiB, not {text!r}")
        chip = dataclasses.replace(chip, flagged_vmem_bytes=int(text) * 1024 if int(text) > 0 else None)
    if (text := given.get(TALL_TILES_FLAG)) is not None:
        if text not in _BOOLEANS:
            raise ValueError(f"XLA's flag {TALL_TILES_FLAG} must be true or false, not {text!r}")
        chip = dataclasses.replace(chip, tall_operands=_BOOLEANS[text])
    return chip


def system_with_flags(system: System, flags: Mapping[str, object]) -> System:
    """Returns the system with `with_flags` applied to its chips, if they are TPUs."""
    if not isinstance(system.chip, Target):
        return system
    return System(with_flags(system.chip, flags), system.slices, system.topology)


def vmem_remedy(needed_bytes: int, capacity_bytes: int) -> str:
    """Says what to do about a kernel that needs more VMEM than its limit, and names the settings that raise it."""
    if needed_bytes > capacity_bytes:
        chip = f"the chip's {capacity_bytes >> 20} MiB"
        return f"use smaller blocks, since neither vmem_limit_bytes nor --{VMEM_FLAG} can give more than {chip}"
    mib = math.ceil(needed_bytes / 2**20)
    flag = f"--{VMEM_FLAG}={mib << 10} in LIBTPU_INIT_ARGS"
    return f"use smaller blocks, or set vmem_limit_bytes={mib << 20} in its CompilerParams (without that, {flag})"

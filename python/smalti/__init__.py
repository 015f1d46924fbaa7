"""An open Mosaic TPU compiler and cost model."""

import importlib
import os
from typing import Any

# JAX quiets XLA's log in this way, which is too late when jaxlib has been loaded first.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")

# Importing JAX takes far longer than a run of `smalti-opt`, so each name loads its subpackage on first use.
_MODULE_OF = {
    "lower": "frontend.lower",
    "check": "frontend.check",
    "hook": "frontend.hook",
    "interpret": "frontend.interpret",
    "as_tpu_kernel": "frontend.package",
    "estimate": "frontend.estimate",
    "estimate_cost": "frontend.estimate",
    "roofline": "frontend.roofline",
    "roofline_and_grad": "frontend.roofline",
    "as_chip": "frontend.lower",
    "Probe": "frontend.probing",
    "tune": "tuning",
    "diff": "diffs.building",
    "read_profile": "profiles",
    "compare": "profiles",
}
_PACKAGES = (
    *("cost", "diffs", "executor", "framework", "gpu", "layout", "mosaic"),
    *("profiles", "report", "targets", "testing", "tuning"),
)

__all__ = sorted([*_MODULE_OF, "gpu"])


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"smalti.{name}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"smalti.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module 'smalti' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

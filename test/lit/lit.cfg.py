# ruff: noqa: F821
"""Configures lit, which provides the name `config`. `lit test/lit` works as it is; CMake adds a build folder."""

from pathlib import Path

import smalti.testing

root = Path(__file__).parents[2]
config.name = "smalti"
config.test_exec_root = lit_config.params.get("output", str(root / "build" / "lit"))
config.environment["OPENBLAS_NUM_THREADS"] = "1"
config.substitutions.append(("%examples", str(root / "examples")))
smalti.testing.configure_lit(config)

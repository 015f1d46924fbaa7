# ruff: noqa: F821
"""Configures lit, which provides the name `config`. `lit test/lit` works as it is; CMake adds a build folder."""

import os
import sys
import sysconfig
from pathlib import Path

import lit.formats

here = Path(__file__).parent
config.name = "smalti"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = str(here)
config.test_exec_root = lit_config.params.get("output", str(here.parent.parent / "build" / "lit"))

# The commands, and filecheck, are those of the Python that runs lit.
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
config.environment.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", OPENBLAS_NUM_THREADS="1")
config.environment.update(TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost")
config.environment.update(ALLOW_MULTIPLE_LIBTPU_LOAD="1")
config.substitutions += [
    (r"\bFileCheck\b", "filecheck"),
    ("%python", f'"{sys.executable}"'),
    ("%examples", str(here.parent.parent / "examples")),
]

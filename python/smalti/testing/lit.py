"""Configures a suite of lit tests."""

import os
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lit.TestingConfig import TestingConfig


def configure_lit(config: "TestingConfig") -> None:
    """Configures lit from a `lit.cfg.py`, which needs nothing else.

    The `.mlir` and `.test` files beside it and below it are tests, except those in folders named `Inputs`.
    Their `RUN:` lines find `smalti-opt`, `smalti`, `FileCheck` and `%python`, all of the Python that runs lit. Settings
    that were made before the call stay.
    """
    import lit.formats

    folder = Path(sys._getframe(1).f_code.co_filename).resolve().parent  # lit does not tell `config` its own file.
    config.name = folder.name if config.name == "<unnamed>" else config.name
    config.test_format = config.test_format or lit.formats.ShTest()
    config.suffixes = {*config.suffixes, ".mlir", ".test"}
    config.excludes = {*config.excludes, "Inputs"}
    config.test_source_root = config.test_source_root or str(folder)
    config.test_exec_root = config.test_exec_root or config.test_source_root
    config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), config.environment.get("PATH", "")])
    config.environment.update({name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ})
    config.environment.setdefault("JAX_PLATFORMS", "cpu")
    config.substitutions += [(r"\bFileCheck\b", "filecheck"), ("%python", f'"{sys.executable}"')]

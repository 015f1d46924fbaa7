"""`smalti-opt`: runs passes on MLIR files, as mlir-opt does."""

from smalti_tools.opt.driver import main

__all__ = ["main"]

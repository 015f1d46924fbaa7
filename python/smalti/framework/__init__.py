"""Passes written in Python, run by MLIR's pass manager. Nothing here imports JAX."""

from smalti.compat.dialects import new_context
from smalti.framework.diagnostics import CompileError, Diagnostic, MissingPass, PassError, remark, warning
from smalti.framework.instruments import PrintIR, Timing
from smalti.framework.kernels import check_kernel
from smalti.framework.locations import SourceLine, source_line
from smalti.framework.passes import Pass, TargetPass, walk
from smalti.framework.pipeline import Pipeline
from smalti.framework.reading import parse_module
from smalti.framework.registry import PluginError, load_plugin, register_lazily, register_pipeline, registered
from smalti.framework.rules import Rules
from smalti.framework.running import Instrumentation, Step
from smalti.framework.syntax import PipelineError

__all__ = [
    "CompileError",
    "Diagnostic",
    "Instrumentation",
    "MissingPass",
    "Pass",
    "PassError",
    "Pipeline",
    "PipelineError",
    "PluginError",
    "PrintIR",
    "Rules",
    "SourceLine",
    "Step",
    "TargetPass",
    "Timing",
    "check_kernel",
    "load_plugin",
    "new_context",
    "parse_module",
    "register_lazily",
    "register_pipeline",
    "registered",
    "remark",
    "source_line",
    "walk",
    "warning",
]

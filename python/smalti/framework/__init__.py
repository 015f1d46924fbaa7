"""Passes written in Python, run by MLIR's pass manager. Nothing here imports JAX."""

from smalti.framework.analyses import analysis
from smalti.framework.builder import Builder
from smalti.framework.diagnostics import CompileError, Diagnostic, MissingPass, PassError, count, remark, warning
from smalti.framework.dialects import new_context
from smalti.framework.instruments import PrintIR, Statistics, Timing
from smalti.framework.kernels import check_kernel
from smalti.framework.locations import SourceLine, source_line
from smalti.framework.passes import Pass, TargetPass
from smalti.framework.pipeline import Pipeline
from smalti.framework.reading import parse_module
from smalti.framework.registry import PluginError, load_plugin, register_lazily, register_pipeline, registered
from smalti.framework.rewriting import PatternPass, pattern
from smalti.framework.rules import Rules
from smalti.framework.running import Instrumentation, Step
from smalti.framework.syntax import PipelineError
from smalti.framework.values import constant_of, producer
from smalti.framework.walking import walk

__all__ = [
    "Builder",
    "CompileError",
    "Diagnostic",
    "Instrumentation",
    "MissingPass",
    "Pass",
    "PassError",
    "PatternPass",
    "Pipeline",
    "PipelineError",
    "PluginError",
    "PrintIR",
    "Rules",
    "SourceLine",
    "Statistics",
    "Step",
    "TargetPass",
    "Timing",
    "analysis",
    "check_kernel",
    "constant_of",
    "count",
    "load_plugin",
    "new_context",
    "parse_module",
    "pattern",
    "producer",
    "register_lazily",
    "register_pipeline",
    "registered",
    "remark",
    "source_line",
    "walk",
    "warning",
]

"""Reads the input, runs the pipeline on each part of it, and writes the result."""

import argparse
import contextlib
import io
import re
import sys
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.framework import (
    CompileError,
    Diagnostic,
    Instrumentation,
    Pipeline,
    PrintIR,
    Statistics,
    Timing,
    new_context,
    parse_module,
)
from smalti.framework.locations import printable
from smalti.framework.options import suggestion
from smalti.framework.reading import BYTECODE_MAGIC, decode, is_blank
from smalti_tools.console import UsageError, exit_status, input_name, print_failure, read_input, write_output
from smalti_tools.opt.arguments import parse_arguments, pass_listing
from smalti_tools.opt.reproducer import Reproducer, split_reproducer
from smalti_tools.supervising import note_activity

_SEPARATOR = re.compile(r"^[ \t]*// -----[ \t]*$|^// -----// IR Dump .*$", re.M)


def run(words: Sequence[str]) -> int:
    """Runs `smalti-opt` with these arguments, and returns its exit status."""
    return exit_status("smalti-opt", lambda: _run(parse_arguments(words)))


def _run(arguments: argparse.Namespace) -> int:
    if arguments.list_passes:
        print(pass_listing())
        return 0
    if arguments.dump_pass_pipeline and not arguments.run_reproducer:
        print(arguments.pipeline, file=sys.stderr)
        if arguments.input == "-" and sys.stdin.isatty():
            return 0
    driver = _Driver(arguments)
    results = [driver.process(part) for part in driver.parts]
    if arguments.mlir_pass_statistics:
        print(driver.statistics, file=sys.stderr)
    if arguments.mlir_timing:
        print(driver.timing, file=sys.stderr)
    if not driver.failed or arguments.output == "-":
        write_output(arguments.output, b"// -----\n".join(results))
    return int(driver.failed)


class _Driver:
    """The state of one run: the parts of the input, the pipeline, and the instrumentation."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.name = input_name(arguments.input)
        self.context = new_context()
        self.failed = False
        self.timing, self.statistics = Timing(), Statistics()
        source, recorded = self._read()
        if arguments.run_reproducer and recorded is None:
            raise UsageError(f"--run-reproducer: {self.name} records no pipeline")
        self.pipeline = Pipeline.parse(recorded or "") if arguments.run_reproducer else arguments.pipeline
        if arguments.run_reproducer and arguments.dump_pass_pipeline:
            print(self.pipeline, file=sys.stderr)
        self.parts = _split(source) if arguments.split_input_file and isinstance(source, str) else [source]
        self.printer = self._printer()
        # The ops of a serialised kernel belong to no dialect. A user who names that pass wants the input as it is.
        serde = [str(step) for step in self.pipeline.steps if step.name == "mosaic-serde"]
        self.deserialize = not (serde and re.search(r"serialize=(false|0)", serde[0], re.I))
        self.allows_unknown_ops = arguments.allow_unregistered_dialect or bool(serde)

    def process(self, part: str | bytes) -> bytes:
        """Runs the pipeline on one part of the input, and returns the output, which is empty on failure."""
        output = b""
        failure = None
        diagnostics: Sequence[Diagnostic]
        self.context.allow_unregistered_dialects = self.allows_unknown_ops
        note_activity(f"while reading {self.name}, which must be malformed")
        try:
            module = parse_module(part, self.context, name=self.name, deserialize=self.deserialize)
            diagnostics = self._transform(module.operation)
            output = self._encode(module.operation)
        except CompileError as error:
            diagnostics, failure = error.diagnostics, error
        if self.arguments.verify_diagnostics and not (failure and failure.__cause__):
            from smalti_tools.opt.expectations import mismatches  # Few runs need it.

            problems = mismatches(part if isinstance(part, str) else "", self.name, diagnostics)
            self.failed |= bool(problems)
            sys.stderr.writelines(f"{printable(problem)}\n" for problem in problems)
        elif failure:
            self.failed = True
            print_failure(failure)
        else:
            sys.stderr.writelines(f"{diagnostic}\n" for diagnostic in diagnostics)
        return output

    def _read(self) -> tuple[str | bytes, str | None]:
        """Returns the input, and the pipeline that it records if it is a reproducer."""
        data = read_input(self.arguments.input)
        if data.startswith(BYTECODE_MAGIC):
            return data, None
        return split_reproducer(decode(data, self.context, self.name))

    def _transform(self, module: ir.Operation) -> list[Diagnostic]:
        arguments = self.arguments
        instruments: list[Instrumentation] = []
        with contextlib.ExitStack() as stack:
            if arguments.reproducer:
                local = arguments.mlir_pass_pipeline_local_reproducer
                reproducer = Reproducer(arguments.reproducer, self.pipeline, local)
                stack.enter_context(reproducer.watching(module))
                instruments.append(reproducer)
            if arguments.verify_execution:
                from smalti.executor import VerifyExecution  # It loads the whole executor.

                instruments.append(VerifyExecution())
            if arguments.mlir_pass_statistics:
                instruments.append(self.statistics)
            instruments += self.printer, self.timing
            return self.pipeline.run(module, instruments, verify_each=arguments.verify_each)

    def _printer(self) -> PrintIR:
        """Builds the instrumentation for the --mlir-print-ir flags."""
        arguments = self.arguments
        for name in arguments.mlir_print_ir_before + arguments.mlir_print_ir_after:
            if name not in self.pipeline.names:
                hint = suggestion(name, self.pipeline.names)
                raise UsageError(f"cannot print the IR around '{name}', which is not in the pipeline{hint}")
        before = arguments.mlir_print_ir_before_all or arguments.mlir_print_ir_before
        after = arguments.mlir_print_ir_after_all or arguments.mlir_print_ir_after
        on_change, on_failure = arguments.mlir_print_ir_after_change, arguments.mlir_print_ir_after_failure
        folder = arguments.mlir_print_ir_tree_dir
        if on_failure and not on_change:
            after = False  # As in mlir-opt, where this flag narrows --mlir-print-ir-after-all.
        elif not after:
            after = on_change or (folder is not None and not before)
        return PrintIR(before, after, on_change, on_failure, folder, self._text)

    def _text(self, module: ir.Operation) -> str:
        return module.get_asm(
            enable_debug_info=self.arguments.mlir_print_debuginfo,
            print_generic_op_form=self.arguments.mlir_print_op_generic,
            use_local_scope=self.arguments.mlir_print_local_scope,
        )

    def _encode(self, module: ir.Operation) -> bytes:
        if not self.arguments.emit_bytecode:
            return (self._text(module).rstrip("\n") + "\n").encode()
        buffer = io.BytesIO()
        module.write_bytecode(buffer)
        return buffer.getvalue()


def _split(text: str) -> list[str]:
    """Splits the input at `// -----`. Each part is padded with empty lines, to keep its line numbers."""
    parts, line = [], 0
    for part in _SEPARATOR.split(text):
        if not is_blank(part) or "expected-" in part:
            parts.append("\n" * line + part)
        line += part.count("\n")
    return parts or [text]

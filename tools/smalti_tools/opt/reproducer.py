"""Crash reproducers: the input of a failing run and its pipeline, in one file of MLIR's format."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

from jaxlib.mlir import ir

from smalti.framework import CompileError, Instrumentation, Pipeline, Step
from smalti_tools.console import write_output

_RECORD = re.compile(
    r'^\{-#\s*external_resources: \{\s*mlir_reproducer: \{\s*pipeline: "((?:[^"\\]|\\.)*)"[^}]*\}\s*\}\s*#-\}', re.M
)


class Reproducer(Instrumentation):
    """Keeps `FILE.pending` up to date during a run, so that even a crash of the process leaves a reproducer."""

    preserves = "all"

    def __init__(self, path: str, pipeline: Pipeline, local: bool) -> None:
        self.path, self.pipeline, self.local = path, pipeline, local
        self.pending = f"{path}.pending"

    def before_pass(self, step: Step, module: ir.Operation) -> None:
        if self.local:
            self._record(module, Pipeline((step,)))

    @contextlib.contextmanager
    def watching(self, module: ir.Operation) -> Iterator[None]:
        """Writes the reproducer to its final path if the enclosed run fails."""
        self._record(module, self.pipeline)
        try:
            yield
        except CompileError:
            with open(self.pending, "rb") as file:
                write_output(self.path, file.read())
            print(f"note: to see this failure again, use --run-reproducer on {self.path}", file=sys.stderr)
            raise
        finally:
            os.remove(self.pending)

    def _record(self, module: ir.Operation, pipeline: Pipeline) -> None:
        quoted = re.sub(r'["\\\n]', lambda special: f"\\{ord(special[0]):02X}", str(pipeline))
        record = (
            f'{{-#\n  external_resources: {{\n    mlir_reproducer: {{\n      pipeline: "{quoted}"\n    }}\n  }}\n#-}}'
        )
        write_output(self.pending, f"{module.get_asm(enable_debug_info=True)}\n{record}\n".encode())


def split_reproducer(text: str) -> tuple[str, str | None]:
    """Returns the text without its reproducer record, and the pipeline in that record if there is one."""
    record = _RECORD.search(text)
    if not record:
        return text, None
    pipeline = re.sub(r"\\([0-9A-F]{2})", lambda escape: chr(int(escape[1], 16)), record[1])
    return text[: record.start()] + text[record.end() :], pipeline

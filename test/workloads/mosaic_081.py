"""Runs Mosaic 0.8.1's passes, to learn whether they accept a kernel and how many vreg ops they emit.

They run in a second process, which executes this file. jaxlib 0.8.1 is installed on first use under build/, or in
the folder that the environment variable OPEN_MOSAIC names.
"""

import base64
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

SERIALISATION = 9
_FREE = "arith.constant", "tpu.roll_vectors", "tpu.unroll_vectors", "tpu.bitcast_vreg", "scf."


class PassResult(NamedTuple):
    """The result of Mosaic 0.8.1's passes on a kernel.

    Attributes:
        status: "accepted" if they accept it, "rejected" if they reject it, or "unreadable" if it has a newer op.
        reason: The first error message, if there is one.
        ops: The counts of the vreg ops that they emit, by name.
    """

    status: str
    reason: str = ""
    ops: Mapping[str, int] = {}

    @property
    def vreg_ops(self):
        return sum(self.ops.values())


def vreg_ops(module):
    """Counts by name the ops that have a vector operand or result, except constants, regrouping and control flow."""
    from jaxlib.mlir import ir

    counts = Counter()

    def visit(op):
        has_vectors = any(str(value.type).startswith("vector") for value in (*op.operands, *op.results))
        counts[op.name] += has_vectors and not op.name.startswith(_FREE)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return +counts


def _serialised(module):
    """Returns the kernel's text in Mosaic 0.8.1's serialisation, or None if that cannot express it."""
    from smalti.framework import CompileError, Pipeline
    from smalti.mosaic.custom_call import copy_module

    copy = copy_module(module)
    copy.context.allow_unregistered_dialects = True
    try:
        Pipeline.parse(f"mosaic-serde{{serialize=true target-version={SERIALISATION}}}").run(copy)
    except CompileError:
        return None
    return copy.operation.get_asm(print_generic_op_form=True)


class Mosaic081:
    """Runs kernels through Mosaic 0.8.1's passes. Its process starts on first use, and again after a crash."""

    def __init__(self):
        default = Path(__file__).parents[2] / "build" / f"jax-0.8.1-py{sys.version_info.minor}"
        folder = Path(os.environ.get("OPEN_MOSAIC", default))
        if not (folder / "jaxlib").exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
            subprocess.run([*install, "jax==0.8.1", "jaxlib==0.8.1"], check=True, stdout=sys.stderr)
        self._environment, self._process = os.environ | {"PYTHONPATH": str(folder)}, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None

    def __call__(self, module, chip):
        """Returns the result for `module`, a kernel before any layout pass, on the `Target` `chip`."""
        if (text := _serialised(module)) is None:
            return PassResult("unreadable")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", __file__], env=self._environment, text=True, **pipes
        )
        request = chip.generation, chip.sublanes, chip.mxu_size, base64.b64encode(text.encode()).decode()
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return PassResult(*json.loads(answer))
        self.__exit__()
        return PassResult("rejected", "an assertion failed in Mosaic 0.8.1's passes")


def _serve():
    """Answers each request on standard input with a line of JSON. This runs under jaxlib 0.8.1."""
    from jax._src.interpreters import mlir
    from jax.experimental.mosaic.dialects import tpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.passmanager import PassManager

    def run_passes(generation, sublanes, mxu, text):
        chip, tidy = f"hardware-generation={generation} sublane-count={sublanes}", "canonicalize,cse"
        sizes = f"mxu-contracting-size={mxu} mxu-noncontracting-size={mxu} max-sublanes-in-scratch=72"
        early = f"pre-canonicalization-optimization{{{chip}}},tpu-canonicalize-mosaic{{{chip}}}"
        late = f"tpu-infer-vector-layout{{{chip}}},tpu-relayout-insertion{{{chip}}}"
        late += f",tpu-apply-vector-layout{{{chip} {sizes}}}"
        status = "unreadable"
        try:
            module = ir.Module.parse(base64.b64decode(text))
            PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(module.operation)
            status = "rejected"
            for passes in (f"tpu-infer-memref-layout{{{chip}}}", early, late):
                PassManager.parse(f"builtin.module(func.func({passes}),{tidy})").run(module.operation)
        except ir.MLIRError as error:
            return PassResult(status, str(next((one.message for one in error.error_diagnostics), error))[:300], {})
        return PassResult("accepted", "", vreg_ops(module))

    for line in sys.stdin:
        with mlir.make_ir_context() as context, ir.Location.unknown():
            tpu.register_dialect(context)
            context.allow_unregistered_dialects = True
            print(json.dumps(run_passes(*json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()

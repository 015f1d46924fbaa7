"""The framework loads parts of jaxlib by itself, and JAX may be imported afterwards."""

import subprocess
import sys

SCRIPT = """
import importlib, sys
from smalti.framework import new_context, registered

new_context(), registered()
assert "jax" not in sys.modules
for wrapper, extension in {"sdy": "_sdy", "stablehlo": "_stablehlo", "chlo": "_chlo", "mhlo": "_mlirHlo"}.items():
    names = {name for name in dir(importlib.import_module(f"jaxlib.mlir._mlir_libs.{extension}")) if name[0] != "_"}
    assert names <= set(dir(importlib.import_module(f"jaxlib.mlir.dialects.{wrapper}"))), wrapper

import jax

assert jax.jit(lambda x: jax.pure_callback(abs, x, x))(-1.0) == 1.0
"""


def test_no_pass_loads_jax_and_jax_works_afterwards():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

"""Versions of one kernel, written to files so that their lines have text."""

import importlib.util

import jax
import jax.numpy as jnp

SOURCE = """import jax, jax.numpy as jnp
from jax.experimental import pallas as pl

def kernel(x_ref, out_ref):
    x = x_ref[...]
    peak = jnp.max(x, axis=1, keepdims=True)
    weights = jnp.exp(x - peak)
    total = jnp.sum(weights, axis=1, keepdims=True)
    out_ref[...] = weights / total

def softmax(x, rows=8):
    block = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    grid = (x.shape[0] // rows,)
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=grid, in_specs=[block], out_specs=block, name="softmax")(x)

def model(x):
    with jax.named_scope("attend"):
        x = softmax(x)
    with jax.named_scope("mix"):
        return jnp.tanh(x @ x.T)
"""  # noqa: E501
FASTER = {
    "rows=8": "rows=32",
    "def kernel": "# Two more lines\n# move everything.\ndef kernel",
    "    peak = jnp.max(x, axis=1, keepdims=True)\n": "",
    "jnp.exp(x - peak)": "jnp.exp(x)",
    "    out_ref[...] = weights / total": "    scale = 1 / total\n    out_ref[...] = weights * scale",
}
WRONG = {"weights / total": "weights / total + jnp.where(pl.program_id(0) == 2, 0.5, 0)"}
REJECTED = {"rows=8": "rows=7"}
X = jax.ShapeDtypeStruct((64, 256), jnp.float32)


def write(file, edits=None):
    """Writes the source with these replacements, and returns the file."""
    text = SOURCE
    for old, new in (edits or {}).items():
        assert old in text
        text = text.replace(old, new)
    file.parent.mkdir(exist_ok=True)
    file.write_text(text, encoding="utf-8")
    return file


def load(file, edits=None):
    """Writes the source with these replacements, and imports it."""
    spec = importlib.util.spec_from_file_location(file.stem, write(file, edits))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module

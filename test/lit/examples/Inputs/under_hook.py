"""Prints the example softmax as XLA gets it, under a hook whose pipeline has the example plugin's pass."""

import runpy
import sys

import jax
import numpy as np

import smalti
from smalti.framework import Pipeline, load_plugin

examples = sys.argv[1]
load_plugin(f"{examples}/plugin.py")
softmax = runpy.run_path(f"{examples}/softmax.py")["softmax"]
x = np.random.default_rng(0).normal(size=(8, 512)).astype(np.float32)

plain = Pipeline.parse("mosaic-pipeline")
for label, pipeline in ("plain", plain), ("edited", plain.insert_after("cse", "divide-once")):
    print(label)
    with smalti.hook(pipeline=pipeline, callback=lambda kernel: print(kernel.module)):
        jax.jit(softmax).trace(x).lower(lowering_platforms=("tpu",))
    np.testing.assert_allclose(smalti.interpret(softmax, pipeline=pipeline)(x), jax.nn.softmax(x), rtol=1e-5)

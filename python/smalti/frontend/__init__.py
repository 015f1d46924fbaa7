"""The JAX front end: a module for each of `lower`, `check`, `estimate`, `hook`, `interpret` and `as_tpu_kernel`.

This file imports nothing, so that pytest and JAX can load the plugins here without loading the rest.
"""

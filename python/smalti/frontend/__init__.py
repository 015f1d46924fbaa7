"""The JAX front end: `lower`, `hook`, `interpret` and `as_tpu_kernel`, a module each.

This file imports nothing, so that pytest and JAX can load the plugins here without loading the rest.
"""

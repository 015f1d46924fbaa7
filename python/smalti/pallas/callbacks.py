"""Reports callbacks in kernels, which have no way to reach the host."""

from smalti.compat.extensions.registry import rejects, warns_of

rejects("io_callback", "pure_callback", reason="a kernel cannot call back to Python")
warns_of("debug_callback", reason="jax.debug.callback is never called in a TPU kernel; use pl.debug_print")

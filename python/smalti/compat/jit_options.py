"""Reads the options that `jax.jit` hands to XLA."""


def compiler_options(fn: object) -> dict[str, object]:
    """Returns the `compiler_options` of a jitted function. Any other function has none."""
    info = getattr(fn, "_jit_info", None)
    return dict(getattr(info, "compiler_options_kvs", ()))

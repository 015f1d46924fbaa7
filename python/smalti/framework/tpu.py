"""The module that MLIR's bindings look for whenever they meet an op, type or attribute of the `tpu` dialect.

They remember only a search that succeeds, and one that fails takes far longer than the op. JAX registers the
dialect's classes itself, so nothing is needed here.
"""

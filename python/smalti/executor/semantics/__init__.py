"""Defines what each built-in op does, once for every mode of the executor. Importing this fills the tables."""

from smalti.executor.semantics import (  # noqa: F401
    arithmetic,
    control,
    definitions,
    lanes,
    matmuls,
    memory,
    random,
    subcores,
    vectors,
    vregs,
)

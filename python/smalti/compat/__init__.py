"""Holds everything that depends on JAX's private modules, or on JAX's version.

Importing a module from here changes nothing in JAX. Each change is a `patches.Patch`, which is applied when its feature
is first used. `interception.patches_for` says which ones an interceptor needs.

| Package | Job | Used by |
|---|---|---|
| `capture` | Takes kernels out of JAX's lowering | Every entry point |
| `as_chip` | Makes JAX describe the target chip, and not the real device | Every entry point |
| `extensions` | Adds smalti's rules to Pallas's lowering | Every entry point |
| `emulation` | Makes the rest of a program behave as on a chip | `interpret` only |
"""

from smalti.compat.versions import check_jax_version

check_jax_version()

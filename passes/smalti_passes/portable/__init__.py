"""Finds what in a kernel is outside the portable subset: the kernels that a TPU's compiler is known to accept.

`analysis.py` follows a function as Mosaic 0.8.1's passes would, with the rules in `arithmetic.py`, `movement.py` and
`memory.py`. `evidence.py` drops what today's compiler is known to accept too, and `findings.py` reports the rest.
"""

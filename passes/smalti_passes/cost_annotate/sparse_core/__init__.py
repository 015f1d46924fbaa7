"""The model of SparseCore kernels. Start with `annotate.py`.

It counts trips and pairs DMAs with their waits by the evaluator of `kernel/`, and has its own costs and DMA engines.
"""

"""Workloads for tests and benchmarks. Each module has `CASES`, a map from a name to a function that builds the case.

`kernels`, `probes`, `reports`, `features`, `gaps` and `shipped` build a `Case`; `costs` builds a function, its
arguments and its FLOPs. `workloads.libtpu` compiles cases with Google's compiler, and `workloads.generator` makes
random ones.
"""

"""Workloads for tests and benchmarks. Each module has `CASES`, a map from a name to a function that builds the case.

Those of `SUITES` build a `Case`; `costs` builds a function, its arguments and its FLOPs. `workloads.executor` checks
the values of cases, and `workloads.generator` makes random ones.
"""

SUITES = ["kernels", "layers", "probes", "reports", "features", "gaps", "primitives", "shipped"]

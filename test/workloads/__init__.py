"""Provides the kernels that the tests and benchmarks share.

Each suite is a module with `CASES`, a map from a name to a function that builds a `Case`:

    kernels     Whole kernels, JAX's attention and grouped matmul among them
    layers      The layers of models, each as one kernel on whole arrays
    shipped     The other forms of the kernels that JAX ships: gradients, masks, quantised caches, all-gather
    probes      One-line data movements, at three shapes and three types
    reports     Patterns from public bug reports against Mosaic
    features    One kernel for each of Pallas's features for memory, control and communication, and each TPU primitive
    primitives  Each elementwise primitive and cast at each type, on vectors of ranks 1 to 5 and on scalars, with NaNs,
                infinities and the types' limits
    gaps        The operations that smalti adds to Pallas (docs/frontend.md, "What kernels may use")

`pytest` runs a sample of them, and `pytest -m slow test/corpus` runs them all. To run some by hand:

    export PYTHONPATH=test
    python -m workloads.executor probes --chip v6e                  # check values
    python -m workloads.executor gaps --only 'sort*' --compiled     # some cases, in the compiled executor
    python -m workloads.generator 0:5000 --chip v4 v5e v5p v6e 7x   # random kernels, against NumPy

`workloads.extensions` sweeps each extension to Pallas, and `workloads.calls` makes random whole calls.
"""

SUITES = ["kernels", "layers", "probes", "reports", "features", "gaps", "primitives", "shipped"]

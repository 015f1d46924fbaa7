"""The built-in passes. Each module or subpackage here is imported when one of its passes is first asked for."""

from smalti.framework import register_lazily

register_lazily(
    __name__,
    {
        "mosaic-layout-pipeline": "mosaic_pipeline",
        "cost-pipeline": "cost_annotate",
        **dict.fromkeys(("infer-vector-layout", "insert-relayouts", "apply-vector-layout"), "vector_layout"),
        **dict.fromkeys(("extract-kernels", "lower-kernels"), "embedded_kernels"),
        **dict.fromkeys(
            ("coarsen-grid", "keep-resident", "reorder-grid", "double-buffer-blocks", "prefetch-dmas", "unroll-loops"),
            "kernel_rewrites.passes",
        ),
    },
)

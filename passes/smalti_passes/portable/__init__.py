"""The portable subset, and the pass that reports what lies outside it. The lowering needs only `buffers`."""

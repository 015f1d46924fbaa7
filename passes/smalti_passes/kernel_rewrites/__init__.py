"""Rewrites that make a kernel faster and keep its results, bit for bit.

Each takes a `CalledKernel` and returns a `Rewrite` that holds a changed copy, or raises `NotApplicable` with the
reason. None of them costs anything: `optimize-mosaic` and the cost model's advice do that.

1. `called.py` describes a kernel with its call, and `editing.py` has the edits that several rewrites need.
2. `independence.py` proves that steps of the grid may change their order.
3. `coarsening.py`, with `growth.py` and `widening.py`, makes blocks larger. `residence.py` makes them whole where
   an index map is in the way of that. `reordering.py` permutes the grid.
4. `buffering.py` overlaps copies with work, and `unrolling.py` unrolls loops.
5. `proposals.py` lists the factors and orders that are worth costing. `narrowing.py` serves only advice.
6. `passes.py` offers each rewrite as a pass.
"""

"""Predicts the cost of a StableHLO program by imitating what XLA does with it.

1. `reading.py` partitions the module with Shardy, inlines it into a graph, and counts each op's work.
2. `layouts.py` gives each array its tiled layout, and adds the copies between layouts.
3. `fusion.py` groups the ops into fusions, and `fusion_costs.py` gives each fusion its time.
4. `run_counts.py` finds how often each loop body, branch and kernel runs.
5. `timing.py` schedules each block, with the prefetches of `vmem.py`, and `memory.py` follows its buffers.
6. `estimate.py` puts the results together, and `ranges.py` says how sure they are.
"""

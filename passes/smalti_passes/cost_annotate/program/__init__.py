"""Predicts the cost of a StableHLO program by imitating what XLA does with it.

1. `reading.py` partitions the module with Shardy, inlines it into a graph, and counts each op's work.
2. `fusion.py` groups the ops into fusions, and `fusion_costs.py` gives each fusion its time.
3. `run_counts.py` finds how often each loop body, branch and kernel runs.
4. `timing.py` schedules each block, and `memory.py` follows its buffers.
5. `estimate.py` puts the results together.
"""

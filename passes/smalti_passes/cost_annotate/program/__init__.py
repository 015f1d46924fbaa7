"""The cost of a StableHLO program."""

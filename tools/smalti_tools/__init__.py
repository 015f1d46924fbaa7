"""The command-line drivers: argument handling and rendering only."""

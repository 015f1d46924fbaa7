"""Compares two versions of a program: their verdicts, their values, and their predicted time and memory."""

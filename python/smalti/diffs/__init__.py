"""Compares two versions of a program: their verdicts, their values, and their predicted time and memory.

Read `building.py` first. It costs each version (`versions`, `stored`), runs both (`values`), and lines up their parts
(`changes`, `matching`). `tables` words the result, which `terminal`, `markdown` and the template diff.html lay out.
"""

from smalti.diffs.budgets import Budget
from smalti.diffs.records import Diff

__all__ = ["Budget", "Diff"]

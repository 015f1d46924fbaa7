"""Rewrites the list of ops in ops.md from the rules. Each item quotes the first line of their docstrings."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

from smalti_passes.canonicalize_mosaic import REWRITES
from smalti_passes.vector_layout import LAYOUT_RULES

PAGE = Path(__file__).with_name("ops.md")


def table() -> str:
    rows = defaultdict(list)
    for name in sorted({*LAYOUT_RULES, *REWRITES}):
        rules = [rule for rule in (LAYOUT_RULES.get(name), REWRITES.get(name)) if rule]
        if all(rule.__module__.startswith("smalti_passes.") for rule in rules):
            summary = " ".join(inspect.cleandoc(rule.__doc__).partition("\n")[0] for rule in rules if rule.__doc__)
            rows[summary].append(f"`{name}`" if name in LAYOUT_RULES else f"`{name}`†")
    return "".join(f"- {', '.join(names)}: {summary}\n" for summary, names in rows.items())


def page() -> str:
    return re.sub(r"^(- `.*\n)+", lambda _: table(), PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

"""Rewrites the table in constants.md from the cost model's constants."""

from pathlib import Path

from smalti.targets import BUILT_IN, Constants

PAGE = Path(__file__).with_name("constants.md")
HEADING = "| Name | Value | Origin | Meaning |\n|---|--:|---|---|\n"


def page() -> str:
    """Returns the page, with its table as the code gives it."""
    rows = []
    for name, value, origin, meaning in Constants().table():
        own = {chip.name: getattr(chip.constants, name) for chip in BUILT_IN.values()}
        values = [f"{value:g}", *(f"{chip}: {other:g}" for chip, other in own.items() if other != value)]
        rows.append(f"| `{name}` | {'; '.join(values)} | {origin} | {meaning} |\n")
    return PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + HEADING + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

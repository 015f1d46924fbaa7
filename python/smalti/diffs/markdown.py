"""Renders a diff as GitHub's Markdown, for a comment on a pull request. The user's text stays text."""

import re
from collections.abc import Iterable, Sequence

from smalti.cost.wording import plural
from smalti.diffs import tables
from smalti.diffs.contents import DiffContents
from smalti.framework.locations import printable

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#]")
_LINKED = re.compile(r"@|#\d|://|www\.|:\w+:", re.I)
"""What GitHub turns into a mention, a link or an emoji, unless it is in a code span."""


def render(diff: DiffContents, count: int) -> str:
    """Returns the summary, and under it a folded section with at most `count` rows in each table."""
    blocks = [
        f"### {_code(tables.title(diff))}",
        f"**{_text(tables.outcome(diff).text)}** {_text(tables.values(diff).text)}",
    ]
    if diff.failures:
        blocks.append("\n".join(f"- **Failed:** {_text(failure.message)}" for failure in diff.failures))
    rows = [[label, *(_text(cell.text) for cell in cells)] for label, cells in tables.overview(diff).items()]
    blocks.append(_table(["", "old", "new", "change"], ["---", "---", "---", "--:"], rows))
    details = []
    for each in tables.tables(diff, count):
        rows = [[*(_text(cell.text) for cell in row[:-1]), _code(row[-1].text, in_table=True)] for row in each.rows]
        details.append(f"#### {each.title} {_code(each.name)}".rstrip())
        details.append(_table(each.headings, [*["--:"] * (len(each.headings) - 1), "---"], rows))
        if each.left_out:
            details.append(f"and {plural(each.left_out, 'more change')}")
    for heading, items in tables.lists(diff).items():
        details += f"#### {heading}", "\n".join(f"- {_text(item)}" for item in items)
    if details:
        blocks += "<details><summary>What changed</summary>", *details, "</details>"
    return "\n\n".join(blocks) + "\n"


def _table(headings: Sequence[str], alignments: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, alignments, *rows))


def _text(words: str) -> str:
    """Escapes plain text. A word that GitHub would link becomes code."""
    return " ".join(
        _code(word) if _LINKED.search(word) else _MARKUP.sub(r"\\\g<0>", word) for word in printable(words).split()
    )


def _code(words: str, in_table: bool = False) -> str:
    """Returns a code span, with more backticks around it than the text has in a row."""
    words = " ".join(printable(words).split())
    if in_table:
        words = words.replace("|", r"\|")
    if "`" not in words:
        return words and f"`{words}`"
    fence = "`" * (1 + max(map(len, re.findall("`+", words))))
    return f"{fence} {words} {fence}"

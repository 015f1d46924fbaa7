"""Builds a listing of the user's source around the lines that have a cost, with syntax colours."""

import dataclasses
import os
from collections.abc import Iterator, Sequence

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Number, String

from smalti.cost import LineCost
from smalti.framework.locations import source_text
from smalti.report.lowering import LoweringTrace, Remark, VectorValue

_CONTEXT = 2
_LONGEST_GAP = 6
_MAX_LINE_LENGTH = 400
_STYLES = {Keyword: "keyword", String: "string", Comment: "comment", Number: "number"}

Tokens = list[tuple[str, str]]


@dataclasses.dataclass
class Row:
    """One line of a listing, with its cost, remarks and vectors."""

    number: int
    tokens: Tokens
    """Pairs of a style and a text. The list is empty if the file cannot be read."""
    after_gap: bool
    cost: LineCost | None
    relayouts: LineCost | None
    remarks: list[Remark]
    values: list[VectorValue]
    calls: LineCost | None = None
    """The cost of the shared functions that it calls."""


def listing(
    lines: Sequence[LineCost],
    relayouts: Sequence[LineCost],
    lowering: LoweringTrace,
    call_sites: Sequence[LineCost] = (),
) -> Iterator[tuple[str, list[Row]]]:
    """Yields each source file with its rows, starting with the file of the slowest line."""
    costs = {(line.file, line.line): line for line in lines}
    relayout_costs = {(line.file, line.line): line for line in relayouts}
    calls = {(site.file, site.line): site for site in call_sites}
    findings: list[Remark | VectorValue] = [*lowering.remarks, *lowering.values]
    marked = [*costs, *calls, *((each.file, each.line) for each in findings)]
    for file in dict.fromkeys(file for file, _ in marked):
        source = source_text(file)
        numbers = _with_context(sorted({line for name, line in marked if name == file}), source)
        tokens = coloured(source[: numbers[-1]], os.path.splitext(file)[1] != ".mlir")
        rows = {
            number: Row(
                number,
                tokens[number - 1] if 0 < number <= len(source) else [],
                number > previous + 1,
                costs.get((file, number)),
                relayout_costs.get((file, number)),
                [],
                [],
                calls.get((file, number)),
            )
            for previous, number in zip([numbers[0], *numbers], numbers, strict=False)
        }
        for remark in (each for each in lowering.remarks if each.file == file):
            rows[remark.line].remarks.append(remark)
        for value in (each for each in lowering.values if each.file == file):
            rows[value.line].values.append(value)
        # Several costs may have no line: the grid's, and that of ops without a location.
        others = [line for line in lines if line.file == file and line is not costs[file, line.line]]
        yield file, [*(Row(line.line, [], False, line, None, [], []) for line in others), *rows.values()]


def _with_context(numbers: list[int], source: list[str]) -> list[int]:
    """Adds the lines around `numbers`, and those that fill a short gap. Blank lines at the edges are left out."""
    shown, length = set(numbers), len(source)
    for number, following in zip(numbers, [*numbers[1:], None], strict=True):
        if not 0 < number <= length:
            continue
        last = number + _CONTEXT
        if following is not None and following - number <= _LONGEST_GAP + 2 * _CONTEXT:
            last = following
        around = range(max(number - _CONTEXT, 1), min(last, length) + 1)
        if written := [each for each in around if source[each - 1].strip()]:
            shown.update(range(written[0], written[-1] + 1))
    return sorted(shown)


def coloured(source: list[str], is_python: bool) -> list[Tokens]:
    """Splits each line into pieces with a style."""
    source = [line if len(line) <= _MAX_LINE_LENGTH else line[:_MAX_LINE_LENGTH] + " ..." for line in source]
    if not is_python:
        return [[("comment" if line.lstrip().startswith("//") else "", line)] for line in source]
    lines: list[Tokens] = [[]]
    for _, kind, text in PythonLexer().get_tokens_unprocessed("\n".join(source) + "\n"):
        style = next((name for family, name in _STYLES.items() if kind in family), "")
        first, *others = text.split("\n")
        lines[-1].append((style, first))
        lines += [[(style, other)] for other in others]
    return lines

"""The user's source around the lines that cost something, with syntax colours."""

import dataclasses
import os
from collections.abc import Iterator, Sequence

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Number, String

from smalti.cost import LineCost
from smalti.framework.locations import source_text
from smalti.report.lowering import Lowering, Remark, Value

_CONTEXT = 2
_LONGEST_GAP = 6
_MAX_LINE_LENGTH = 400
_STYLES = {Keyword: "keyword", String: "string", Comment: "comment", Number: "number"}

Tokens = list[tuple[str, str]]


@dataclasses.dataclass
class Row:
    number: int
    tokens: Tokens
    """Each is a style and a text. There are none if the file cannot be read."""
    after_gap: bool
    cost: LineCost | None
    relayouts: LineCost | None
    remarks: list[Remark]
    values: list[Value]


def listing(
    lines: Sequence[LineCost], relayouts: Sequence[LineCost], lowering: Lowering
) -> Iterator[tuple[str, list[Row]]]:
    """Each file with its rows, the dearest file first."""
    costs = {(line.file, line.line): line for line in lines}
    moves = {(line.file, line.line): line for line in relayouts}
    findings: list[Remark | Value] = [*lowering.remarks, *lowering.values]
    marked = [*costs, *((each.file, each.line) for each in findings)]
    for file in dict.fromkeys(file for file, _ in marked):
        source = source_text(file)
        numbers = _with_context(sorted({line for name, line in marked if name == file}), source)
        tokens = _tokens(source[: numbers[-1]], os.path.splitext(file)[1] != ".mlir")
        rows = {
            number: Row(
                number,
                tokens[number - 1] if 0 < number <= len(source) else [],
                number > previous + 1,
                costs.get((file, number)),
                moves.get((file, number)),
                [],
                [],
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
    """Adds the lines around these, and those that fill a short gap. No stretch starts or ends with a blank line."""
    shown, length = set(numbers), len(source)
    for number, following in zip(numbers, [*numbers[1:], None], strict=True):
        near = following is not None and following - number <= _LONGEST_GAP + 2 * _CONTEXT
        last = following if following is not None and near else number + _CONTEXT
        around = range(max(number - _CONTEXT, 1), min(last, length) + 1) if 0 < number <= length else ()
        if written := [each for each in around if source[each - 1].strip()]:
            shown.update(range(written[0], written[-1] + 1))
    return sorted(shown)


def _tokens(source: list[str], is_python: bool) -> list[Tokens]:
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

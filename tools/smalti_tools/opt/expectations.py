"""`--verify-diagnostics`: compares diagnostics with the `expected-error {{...}}` comments of the input."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

from smalti.framework import Diagnostic
from smalti.framework.locations import frames
from smalti_tools.console import UsageError

_MENTION = re.compile(r"//.*?\bexpected-(?:error|warning|remark|note)(?:-re)?\s*[@{]")
_EXPECTATION = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclasses.dataclass
class _Expectation:
    severity: str
    text: str
    pattern: re.Pattern[str]
    written_at: int
    line: int | None
    met: bool = False


def mismatches(text: str, file: str, diagnostics: Iterable[Diagnostic]) -> list[str]:
    """Returns an error for each diagnostic that was not expected, and for each expectation that was not met."""
    expectations = list(_expectations(text.split("\n"), file))
    problems = []
    for diagnostic in (each for parent in diagnostics for each in (parent, *parent.notes)):
        line = next((frame.line for frame in frames(diagnostic.location) if frame.file == file), None)
        matching = [
            expected
            for expected in expectations
            if (expected.severity, expected.line) == (diagnostic.severity, line)
            and expected.pattern.search(diagnostic.message)
        ]
        if matching:
            min(matching, key=lambda expected: expected.met).met = True
        else:
            where = diagnostic.source or "<unknown>"
            problems.append(f"{where}: error: unexpected {diagnostic.severity}: {diagnostic.message}")
    return problems + [
        f'{file}:{expected.written_at}: error: expected {expected.severity} "{expected.text}" was not produced'
        for expected in expectations
        if not expected.met
    ]


def _expectations(lines: list[str], file: str) -> Iterator[_Expectation]:
    """Parses the `expected-...` comments."""
    comments = {number: line for number, line in enumerate(lines, 1) if _MENTION.search(line)}
    for number, comment in comments.items():
        found = _EXPECTATION.search(comment)
        if not found:
            raise UsageError(f"{file}:{number}: write an expectation as: expected-error @+1 {{{{text}}}}")
        line: int | None = None
        if found["where"] in ("above", "below"):
            step = 1 if found["where"] == "below" else -1
            line = number
            while line in comments:
                line += step
        elif found["where"] != "unknown":
            line = number + int(found["where"] or 0)
        # In the -re form, the parts between inner double braces are regular expressions.
        parts = re.split(r"\{\{(.*?)\}\}", found["text"]) if found["regex"] else [found["text"]]
        try:
            pattern = re.compile("".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(parts)))
        except re.error as error:
            raise UsageError(f"{file}:{number}: bad regular expression: {error.msg}") from None
        yield _Expectation(found["severity"], found["text"], pattern, number, line)

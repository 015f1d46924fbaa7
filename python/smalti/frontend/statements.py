"""Calls a function each time that Python has run a chosen statement, with the variables of the frame that ran it."""

import ast
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from smalti.framework.locations import source_text


class StatementWatch(NamedTuple):
    """The statement at a line of each file for which `is_file` holds, and what to call after it.

    `after` gets the file and the local variables. What the frame returns, if anything, is the variable "return".
    """

    is_file: Callable[[str], bool]
    line: int
    after: Callable[[str, dict[str, object]], None]


@contextlib.contextmanager
def watching(watches: Sequence[StatementWatch]) -> Iterator[None]:
    """Watches this thread's statements. Any other trace function, such as a debugger's, is suspended meanwhile."""

    @functools.cache
    def statements_in(file: str) -> list[tuple[range, StatementWatch]]:
        return [(_statement_at(file, watch.line), watch) for watch in watches if watch.is_file(file)]

    def on_call(frame: FrameType, event: str, argument: object) -> "_FrameWatcher | None":
        statements = statements_in(frame.f_code.co_filename)
        # A lambda or a function that is defined in the statement is only a part of it.
        own = [(lines, watch) for lines, watch in statements if frame.f_code.co_firstlineno not in lines]
        return _FrameWatcher(own) if own else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


class _FrameWatcher:
    """The trace function of one frame. A statement is over when the frame leaves its lines, or returns."""

    def __init__(self, statements: Sequence[tuple[range, StatementWatch]]) -> None:
        self._statements = statements
        self._last_line = 0

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        line = frame.f_lineno if event == "line" else 0
        for lines, watch in self._statements:
            if event != "exception" and self._last_line in lines and line not in lines:
                watch.after(frame.f_code.co_filename, {**frame.f_locals, "return": argument})
        self._last_line = line
        return self


def _statement_at(file: str, line: int) -> range:
    """Returns the lines of the innermost statement that includes a line. A blank line or a comment has none."""
    source = source_text(file)
    if line > len(source) or source[line - 1].strip()[:1] in ("", "#"):
        return range(0)
    statements = (node for node in ast.walk(ast.parse("\n".join(source))) if isinstance(node, ast.stmt))
    return min((lines for lines in map(_lines_of, statements) if line in lines), key=len, default=range(0))


def _lines_of(statement: ast.stmt) -> range:
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    return range(first, (statement.end_lineno or first) + 1)

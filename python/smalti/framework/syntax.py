"""The grammar of textual pipelines, which is MLIR's.

pipeline := element ("," element)*
element  := name | name "{" options "}" | op-name "(" pipeline? ")"
options  := (key | key "=" value)*        separated by spaces; a value may be in quotes or braces
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

MAX_NESTING = 32
NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)

_SPACE = re.compile(r"\s*")
_BARE_VALUE = re.compile(r"""[^\s{}"']*""")
_QUOTED_VALUE = re.compile(r""""([^"]*)"|'([^']*)'|\{([^{}]*)\}""")


class PipelineError(ValueError):
    """A pipeline, or an option in it, is malformed or names something that does not exist."""


class Element(NamedTuple):
    """A pass or a named pipeline as written, with the ops that it is nested under. A bare key has the value None."""

    nesting: tuple[str, ...]
    name: str
    options: dict[str, str | None]


def parse_elements(text: str) -> list[Element]:
    """Parses a pipeline's text into a flat list. Raises PipelineError if it is malformed."""
    parser = _Parser(text)
    elements = list(parser.pipeline(()))
    if parser.position < len(text):
        raise parser.expected("',' or the end of the pipeline")
    return elements


def format_element(name: str, options: Mapping[str, str | None]) -> str:
    """Returns the text of one pass with its options, such as `cse` or `my-pass{size=8}`."""
    words = [key if value is None else f"{key}={_quote(value)}" for key, value in options.items()]
    return f"{name}{{{' '.join(words)}}}" if words else name


def _quote(value: str) -> str:
    if value and _BARE_VALUE.fullmatch(value):
        return value
    for quoted in (f'"{value}"', f"'{value}'", f"{{{value}}}"):
        if _QUOTED_VALUE.fullmatch(quoted):
            return quoted
    raise PipelineError(f"the option value {value!r} holds both kinds of quote and a brace, so it cannot be written")


class _Parser:
    """A recursive-descent parser, with a method for each rule of the grammar."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def pipeline(self, nesting: tuple[str, ...]) -> Iterator[Element]:
        if len(nesting) > MAX_NESTING:
            raise PipelineError(f"the pipeline is nested more than {MAX_NESTING} deep")
        self.match(_SPACE)
        if self.position == len(self.text) or self.text[self.position] == ")":
            return
        while True:
            name = self.name("the name of a pass")
            if self.accept("("):
                yield from self.pipeline((*nesting, name))
                if not self.accept(")"):
                    raise self.expected("',' or ')'")
            else:
                yield Element(nesting, name, self.options() if self.accept("{") else {})
            if not self.accept(","):
                return

    def options(self) -> dict[str, str | None]:
        options: dict[str, str | None] = {}
        while not self.accept("}"):
            key = self.name("the name of an option, or '}'")
            if key in options:
                raise PipelineError(f"the option '{key}' is given twice")
            options[key] = self.value() if self.accept("=") else None
        return options

    def value(self) -> str:
        if quoted := self.match(_QUOTED_VALUE):
            return quoted[0][1:-1]
        bare = self.match(_BARE_VALUE)
        return bare[0] if bare else ""

    def name(self, description: str) -> str:
        self.match(_SPACE)
        if name := self.match(NAME):
            return name[0]
        raise self.expected(description)

    def accept(self, symbol: str) -> bool:
        self.match(_SPACE)
        found = self.text.startswith(symbol, self.position)
        if found:
            self.position += len(symbol)
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def expected(self, description: str) -> PipelineError:
        rest = self.text[self.position :]
        found = repr(rest[:30]) if rest else "the end"
        return PipelineError(f"bad pipeline: expected {description} at column {self.position + 1}, found {found}")

"""Splits HLO text into computations and instructions, and prints them again. Shapes and attributes stay text."""

import codecs
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from smalti.framework.hlo import HloError

STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_NAME = r"%?([\w.\-]+)"
_ARRAY = re.compile(r"(\w+)(\[[^]\n]*\])(\{[^{}\n]*\})?")
_COMMENT = re.compile(r"/\*.*?\*/")
_SPACE = re.compile(r"(?:\s+|//.*|/\*.*?\*/)*+")
_BRACKET = re.compile(rf'{STRING}|[][(){{}}"]')
_VALUE_PART = re.compile(rf'(?:[^][(){{}},"\n]+|{STRING})*+')
_MODULE = re.compile(rf"HloModule\s+{_NAME}")
_TABLE = re.compile(r"(FileNames|FunctionNames|FileLocations|StackFrames)[ \t]*\n((?:[ \t]*\d+ .*\n)*+)")
_COMPUTATION = re.compile(rf"(ENTRY\s+)?{_NAME}")
_ASSIGNMENT = re.compile(rf"(ROOT\s+)?{_NAME}\s*=")
_OPCODE = re.compile(r"([\w-]+)(?=\()")
_KEY = re.compile(r",\s*([\w-]+)=")
_OPERAND = re.compile(r"%?([\w.\-]+(?:#\d{1,9})*)")
_CLOSE, _COMMA, _ARROW = map(re.compile, (r"\)", ",", "->"))
_BEGIN, _END = re.compile(r"\{"), re.compile(r"\}")
_MAX_NESTING = 100


class ArrayShape(NamedTuple):
    """The three parts of `bf16[8,128]{1,0:T(8,128)(2,1)}`. The layout may be empty."""

    dtype: str
    sizes: str
    layout: str


@dataclasses.dataclass(eq=False)
class Instruction:
    """One instruction. Names have no `%`.

    Attributes:
        operand_shapes: The shape that the text gives before each operand, or "".
        literal: What stands between the brackets of a constant or a parameter.
        is_fusion: Whether it is a call that stands for a fusion, or for an asynchronous op with a computation.
        started_by: The start of an asynchronous op.
        part_of: The instruction that it was added for.
    """

    name: str
    shape: str
    opcode: str
    operands: list[str] = dataclasses.field(default_factory=list)
    attributes: dict[str, str] = dataclasses.field(default_factory=dict)
    operand_shapes: list[str] = dataclasses.field(default_factory=list)
    literal: str = ""
    is_root: bool = False
    line: int = 1
    # `legalizing.py` sets these.
    is_fusion: bool = False
    started_by: str = ""
    part_of: str = ""

    def __str__(self) -> str:
        inside = self.literal or ", ".join(f"%{name}" for name in self.operands)
        attributes = "".join(f", {key}={value}" for key, value in self.attributes.items())
        return f"{'ROOT ' if self.is_root else ''}%{self.name} = {self.shape} {self.opcode}({inside}){attributes}"

    @property
    def target(self) -> str:
        """The target of a custom call, or ""."""
        return self.attributes.get("custom_call_target", "").strip('"')

    def callees(self) -> Iterator[str]:
        """Yields the names of the computations that it runs, if it is a fusion, a call, a loop or a branch."""
        keys = ["calls", "body", "condition", "branch_computations", "true_computation", "false_computation"]
        for key in [*keys, "to_apply"] if self.opcode.startswith("call") else keys:
            yield from _OPERAND.findall(self.attributes.get(key, ""))


@dataclasses.dataclass
class HloText:
    """A module.

    Attributes:
        tables: The lines under each of the headings FileNames, FunctionNames, FileLocations and StackFrames.
        computations: The instructions of each computation, after those of the computations that it calls.
    """

    name: str
    attributes: dict[str, str]
    tables: dict[str, str]
    computations: dict[str, list[Instruction]]
    entry: str

    def instructions(self) -> Iterator[Instruction]:
        for body in self.computations.values():
            yield from body


def arrays_of(shape: str) -> list[ArrayShape]:
    """Returns the arrays of a shape, with its tuples flattened."""
    return [ArrayShape(*parts) for parts in _ARRAY.findall(shape)]


@functools.lru_cache(16)
def elements_of(shape: str) -> tuple[str, ...]:
    """Returns the shapes of a tuple's elements. An array has none."""
    scanner = _Scanner(shape[1:-1] if shape.startswith("(") else "")
    elements = []
    while element := scanner.shape():
        elements.append(element)
        scanner.take(_COMMA)
    return tuple(elements)


def without_layouts(shape: str) -> str:
    return _ARRAY.sub(r"\1\2", shape)


def unquoted(string: str) -> str:
    """Returns the text of a string in quotes, in which bytes are escaped as in C."""
    return codecs.escape_decode(string[1:-1].encode(), "replace")[0].decode(errors="replace")


def parse_text(text: str) -> HloText:
    """Parses a whole module. Raises `HloError`."""
    scanner = _Scanner(text)
    heading = scanner.take(_MODULE)
    module = HloText(heading[1] if heading else "module", scanner.attributes(), {}, {}, "")
    while table := scanner.take(_TABLE):
        module.tables[table[1]] = table[2]
    while not scanner.is_done():
        if scanner.take(_MODULE):
            raise HloError("a second HloModule starts here; give one module at a time", scanner.line)
        is_entry, name = scanner.expect(_COMPUTATION, "the name of a computation").groups()
        module.computations[name] = scanner.computation()
        module.entry = name if is_entry else module.entry
    if not module.entry:
        raise HloError("the HLO has no ENTRY computation, so it may have been cut short", scanner.line)
    return module


def parse_instruction(text: str) -> Instruction:
    """Parses one instruction, as a profile gives it. Raises `HloError`."""
    return _Scanner(text).instruction()


def _with_elements(body: list[Instruction]) -> Iterator[Instruction]:
    """Yields the instructions, with a get-tuple-element for each operand that a dump abbreviates as `%tuple#2`."""
    shapes: dict[str, str] = {}
    for each in body:
        for at, operand in enumerate(each.operands):
            name, *indices = operand.split("#")
            for index in indices:
                whole, name = name, f"{name}.element{index}"
                if name not in shapes:
                    shapes[name] = "".join(elements_of(shapes.get(whole, ""))[int(index) :][:1])
                    yield Instruction(
                        name, shapes[name], "get-tuple-element", [whole], {"index": index}, line=each.line
                    )
            each.operands[at] = name
        shapes[each.name] = each.shape
        yield each


class _Scanner:
    """Reads a text from left to right, and skips spaces and comments."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = self._counted = 0
        self._line = 1

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _peek(self) -> str:
        self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
        return self._text[self._at : self._at + 1]

    def is_done(self) -> bool:
        return not self._peek()

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._peek()
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def expect(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if found := self.take(pattern):
            return found
        if self._text.find("}", self._at) < 0:
            raise self._cut()
        seen = self._text[self._at : self._at + 30].partition("\n")[0]
        raise HloError(f"expected {what} in the HLO, and found {seen!r}", self.line)

    def _cut(self) -> HloError:
        return HloError("the HLO is cut short: what starts here has no end", self.line)

    def _group(self) -> str:
        """Reads from an opening bracket to the one that closes it."""
        start, depth = self._at, 0
        for found in _BRACKET.finditer(self._text, start):
            if found[0] == '"':
                break
            depth += (found[0] in "([{") - (found[0] in ")]}")
            if depth > _MAX_NESTING:
                raise HloError(f"the HLO nests brackets deeper than the limit of {_MAX_NESTING}", self.line)
            if not depth:
                self._at = found.end()
                return self._text[start : self._at]
        raise self._cut()

    def attributes(self) -> dict[str, str]:
        """Reads `, key=value` for as long as there are any."""
        attributes = {}
        while key := self.take(_KEY):
            start = self._at
            while True:
                self._at = _VALUE_PART.match(self._text, self._at).end()  # type: ignore[union-attr]
                if not self._text.startswith(("(", "[", "{"), self._at):
                    break
                self._group()
            attributes[key[1]] = self._text[start : self._at].strip()
        return attributes

    def shape(self) -> str:
        """Reads a shape, or returns "" if none comes next."""
        if self._peek() == "(":
            return _COMMENT.sub("", self._group())
        found = self.take(_ARRAY)
        return found[0] if found else ""

    def computation(self) -> list[Instruction]:
        """Reads what follows a computation's name."""
        if self.shape():
            self.expect(_ARROW, "'->'")
            self.shape()
        self.expect(_BEGIN, "'{'")
        body = [self.instruction()]
        while not self.take(_END):
            body.append(self.instruction())
        self.attributes()
        body[-1].is_root |= not any(each.is_root for each in body)
        return list(_with_elements(body))

    def instruction(self) -> Instruction:
        is_root, name = self.expect(_ASSIGNMENT, "an instruction").groups()
        line, shape = self.line, self.shape()
        made = Instruction(name, shape, self.expect(_OPCODE, "an opcode")[1], is_root=bool(is_root), line=line)
        if made.opcode in ("constant", "parameter"):
            made.literal = self._group()[1:-1]
        else:
            self._at += 1
            while not self.take(_CLOSE):
                made.operand_shapes.append(self.shape())
                made.operands.append(self.expect(_OPERAND, "an operand")[1])
                self.take(_COMMA)
        made.attributes = self.attributes()
        return made

"""Reads a module in any form that users meet: text or bytecode, plain or serialised."""

import base64
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator

from jaxlib.mlir import ir

from smalti.compat.dialects import deserialize_stablehlo, new_context
from smalti.framework.diagnostics import CompileError, Diagnostic
from smalti.framework.passes import walk
from smalti.framework.pipeline import Pipeline

MAX_INPUT_BYTES = 256 << 20
MAX_INPUT_NESTING = 200
BYTECODE_MAGIC = b"ML\xefR"

_UNNAMED = "-"  # What MLIR calls text that it parses from memory.
_STRING_OR_COMMENT = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|//.*')
# A kernel copied out of a `tpu_custom_call`: its backend_config, or only the body in it.
_BASE64_BYTECODE = re.compile(
    r'\s*(?:\{.*?"body":\s*"|")?(TUzv(?:[A-Za-z0-9+/]{4})*+(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?)', re.S
)
_BLANK = re.compile(r"(?:\s+|//.*)*+")
_BRACKET_DEPTH = {ord(bracket): 1 for bracket in "([{<"} | {ord(bracket): -1 for bracket in ")]}>"}
_NOT_BRACKETS = bytes(set(range(256)) - set(_BRACKET_DEPTH))


def parse_module(
    source: str | bytes, context: ir.Context | None = None, *, name: str = _UNNAMED, deserialize: bool = True
) -> ir.Module:
    """Parses and verifies a module, in a new context unless one is given. Raises CompileError.

    `name` is the file name for locations. With `deserialize`, a serialised Mosaic kernel (`stable_mosaic` ops) or a
    portable StableHLO artifact (`vhlo` ops) is turned back into ordinary IR.
    """
    context = context or new_context()
    if isinstance(source, bytes) and source.startswith(BYTECODE_MAGIC):
        _check_size(source, context, name)
        serialized = b"stable_mosaic" in source
    else:
        source = decode(source, context, name)
        if embedded := _BASE64_BYTECODE.match(source):
            return parse_module(base64.b64decode(embedded[1]), context, name=name, deserialize=deserialize)
        if is_blank(source):
            raise _refusal(context, name, "the input is empty")
        serialized = '"stable_mosaic.' in source
        _check_nesting(source, context, name)
    try:
        with _allowing_unregistered_dialects(context, serialized):
            module = _parse(source, context, deserialize)
            if name != _UNNAMED and isinstance(source, str):
                _name_locations(module, name)
            if deserialize and "stable_mosaic.version" in module.operation.attributes:
                Pipeline.parse("mosaic-serde{serialize=false}").run(module)
    except ir.MLIRError as error:
        found = [_named(Diagnostic.from_mlir(native), name) for native in error.error_diagnostics]
        raise (CompileError(found) if found else _refusal(context, name, "the input is not valid MLIR")) from None
    return module


def decode(source: str | bytes, context: ir.Context, name: str) -> str:
    """The text of a .mlir file, without a byte-order mark and with plain line ends."""
    _check_size(source, context, name)
    try:
        text = source.decode("utf-8") if isinstance(source, bytes) else source
    except UnicodeDecodeError as error:
        line = source.count(b"\n", 0, error.start) + 1  # type: ignore[arg-type]
        raise _refusal(context, name, "the input is neither UTF-8 text nor MLIR bytecode", line) from None
    if "\0" in text:
        raise _refusal(context, name, "the input is neither UTF-8 text nor MLIR bytecode")
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def is_blank(text: str) -> bool:
    """Whether the text holds nothing but comments."""
    return _BLANK.fullmatch(text) is not None


def _parse(source: str | bytes, context: ir.Context, deserialize: bool) -> ir.Module:
    if deserialize and isinstance(source, bytes) and b"StableHLO_v" in source[:32]:
        ir.Module.parse(source, context)  # Gives a diagnostic for a damaged artifact.
        return deserialize_stablehlo(context, source)
    return ir.Module.parse(source, context)


def _check_size(source: str | bytes, context: ir.Context, name: str) -> None:
    if len(source) > MAX_INPUT_BYTES:
        raise _refusal(context, name, f"the input is larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")


def _check_nesting(text: str, context: ir.Context, name: str) -> None:
    """MLIR's parser recurses at each bracket, and would overflow its stack."""
    brackets = _STRING_OR_COMMENT.sub("", text).replace("->", "").encode().translate(None, _NOT_BRACKETS)
    if max(itertools.accumulate(map(_BRACKET_DEPTH.__getitem__, brackets)), default=0) > MAX_INPUT_NESTING:
        raise _refusal(context, name, f"the input nests brackets deeper than the limit of {MAX_INPUT_NESTING}")


@contextlib.contextmanager
def _allowing_unregistered_dialects(context: ir.Context, allow: bool) -> Iterator[None]:
    before = context.allow_unregistered_dialects
    context.allow_unregistered_dialects = before or allow
    try:
        yield
    finally:
        context.allow_unregistered_dialects = before


def _name_locations(module: ir.Module, name: str) -> None:
    for op in walk(module):
        op.location = _in_file(op.location, name)
        for region in op.regions:
            for block in region:
                for argument in block.arguments:
                    argument.set_location(_in_file(argument.location, name))


def _in_file(location: ir.Location, name: str) -> ir.Location:
    if isinstance(location, ir.FileLineColLoc) and location.filename == _UNNAMED:
        return ir.Location.file(name, location.start_line, location.start_col, context=location.context)
    return location


def _named(diagnostic: Diagnostic, name: str) -> Diagnostic:
    notes = tuple(_named(note, name) for note in diagnostic.notes)
    return dataclasses.replace(diagnostic, location=_in_file(diagnostic.location, name), notes=notes)


def _refusal(context: ir.Context, name: str, message: str, line: int = 1) -> CompileError:
    return CompileError([Diagnostic("error", message, ir.Location.file(name, line, 1, context=context))])

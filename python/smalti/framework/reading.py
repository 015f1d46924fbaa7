"""Reads a module in any form that users meet: text or bytecode, plain or serialised, MLIR or HLO."""

import base64
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator

from jaxlib.mlir import ir

from smalti.framework.diagnostics import Collector, CompileError, Diagnostic, PassError
from smalti.framework.dialects import admit_declared, deserialize_stablehlo, new_context, verify_declared
from smalti.framework.hlo import HloError, is_hlo
from smalti.framework.pipeline import Pipeline
from smalti.framework.registry import load_installed_plugins
from smalti.framework.walking import walk

MAX_INPUT_BYTES = 256 << 20
MAX_INPUT_NESTING = 200
MAX_ALIAS_NESTING = 2000  # Each frame of a Python traceback is one level.
BYTECODE_MAGIC = b"ML\xefR"

_UNNAMED = "-"  # What MLIR calls text that it parses from memory.
_NOT_TEXT = "the input is neither UTF-8 text nor MLIR bytecode"
_NOT_A_MODULE = "the input is neither MLIR nor HLO text, which starts with 'HloModule'"
_MLIR_WORD = re.compile(r'\b(?:func|builtin)\.|\bmodule\s*(?:[{@]|attributes)|^[ \t]*(?:[#!]\w|"\w+\.)', re.M)
_ALIAS = re.compile(r"[#!][\w$.]+")
_ALIAS_DEFINITION = re.compile(r"^[ \t]*([#!][\w$.]+) *=(.*)", re.M)
_STRING_OR_COMMENT = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|//.*')
# A kernel copied out of a `tpu_custom_call`: its backend_config, or only the body in it.
_BASE64_BYTECODE = re.compile(
    r'\s*(?:\{.*?"body":\s*"|")?(TUzv(?:[A-Za-z0-9+/]{4})*+(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?)', re.S
)
_NEGATIVE_DIMENSION = re.compile(r"dimension_numbers\s*(?:=\s*)?<[][\d,\s]*(-\s*\d+)")
_BLANK = re.compile(r"(?:\s+|//.*)*+")
_BRACKET_DEPTH = {ord(bracket): 1 for bracket in "([{<"} | {ord(bracket): -1 for bracket in ")]}>"}
_NOT_BRACKETS = bytes(set(range(256)) - set(_BRACKET_DEPTH))


def parse_module(
    source: str | bytes, context: ir.Context | None = None, *, name: str = _UNNAMED, deserialize: bool = True
) -> ir.Module:
    """Parses and verifies a module, in a new context unless one is given. Raises CompileError.

    `name` is the file name for locations. With `deserialize`, a serialised Mosaic kernel (`stable_mosaic` ops) or a
    portable StableHLO artifact (`vhlo` ops) is turned back into ordinary IR. XLA's HLO text becomes StableHLO.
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
            raise _input_error(context, name, "the input is empty")
        if is_hlo(source):
            return _parse_hlo(source, context, name)
        serialized = '"stable_mosaic.' in source
        _check_nesting(source, context, name)
        _check_dimensions(source, context, name)
    collector = Collector()
    load_installed_plugins()
    try:
        with _reading(context, serialized), collector.collecting(context):
            module = _parse(source, context, deserialize)
    except ir.MLIRError:
        found = [_named(diagnostic, name) for diagnostic in collector.diagnostics]
        if isinstance(source, bytes) and not (found and found[0].source):
            reason = found[0].message if found else "it is damaged"
            raise _input_error(context, name, f"cannot read the bytecode: {reason}") from None
        if isinstance(source, str) and not _MLIR_WORD.search(source):
            raise _input_error(context, name, _NOT_A_MODULE) from None
        raise CompileError(found) from None
    except (ValueError, MemoryError):  # C++'s own errors, when MLIR makes room for a count that is wrong.
        if isinstance(source, str):
            raise
        raise _input_error(context, name, "cannot read the bytecode: it is damaged") from None
    if name != _UNNAMED and isinstance(source, str):
        _name_locations(module, name)
    if serialized and deserialize and any(op.operation.name.startswith("stable_mosaic.") for op in module.body):
        with _reading(context, serialized):
            Pipeline.parse("mosaic-serde{serialize=false}").run(module)
    try:
        if verify_declared(module.operation, context.allow_unregistered_dialects or serialized):
            admit_declared(context)
    except PassError as error:
        raise CompileError([error.diagnostic]) from None
    return module


def decode(source: str | bytes, context: ir.Context, name: str) -> str:
    """Returns the text of a .mlir file, without a byte-order mark and with plain line ends."""
    _check_size(source, context, name)
    try:
        text = source.decode() if isinstance(source, bytes) else source
    except UnicodeDecodeError as error:
        raise _input_error(context, name, _NOT_TEXT, error.object.count(b"\n", 0, error.start) + 1) from None
    if "\0" in text:
        raise _input_error(context, name, _NOT_TEXT)
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def is_blank(text: str) -> bool:
    """Returns whether the text holds nothing but comments."""
    return _BLANK.fullmatch(text) is not None


def _parse_hlo(text: str, context: ir.Context, name: str) -> ir.Module:
    from smalti.framework.hlo.importing import import_hlo  # It loads XLA, which is slow.

    try:
        with _reading(context, serialized=False):
            return import_hlo(text, context, name)
    except HloError as error:
        raise _input_error(context, name, str(error), error.line) from None


def _parse(source: str | bytes, context: ir.Context, deserialize: bool) -> ir.Module:
    if deserialize and isinstance(source, bytes) and b"StableHLO_v" in source[:32]:
        ir.Module.parse(source, context)  # Gives a diagnostic for a damaged artifact.
        return deserialize_stablehlo(context, source)
    return ir.Module.parse(source, context)


def _check_size(source: str | bytes, context: ir.Context, name: str) -> None:
    if len(source) > MAX_INPUT_BYTES:
        raise _input_error(context, name, f"the input is larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")


def _check_nesting(text: str, context: ir.Context, name: str) -> None:
    """Rejects deep nesting. MLIR recurses at each bracket and each alias within an alias, and would overflow."""
    code = _STRING_OR_COMMENT.sub("", text).replace("->", "")
    brackets = code.encode().translate(None, _NOT_BRACKETS)
    if max(itertools.accumulate(map(_BRACKET_DEPTH.__getitem__, brackets)), default=0) > MAX_INPUT_NESTING:
        raise _input_error(context, name, f"the input nests brackets deeper than the limit of {MAX_INPUT_NESTING}")
    depths: dict[str, int] = {}
    for alias, value in _ALIAS_DEFINITION.findall(code):
        depths[alias] = 1 + max((depths.get(used, 0) for used in _ALIAS.findall(value)), default=0)
    if max(depths.values(), default=0) > MAX_ALIAS_NESTING:
        raise _input_error(context, name, f"the input nests aliases deeper than the limit of {MAX_ALIAS_NESTING}")


def _check_dimensions(text: str, context: ir.Context, name: str) -> None:
    """Rejects negative dimension numbers. The verifier of `tpu.matmul` indexes by them unchecked, during parsing."""
    for found in _NEGATIVE_DIMENSION.finditer(text):
        start = text.rfind("\n", 0, found.start()) + 1
        if "//" not in text[start : found.start()]:
            message = f"'tpu.matmul': its dimension numbers cannot be negative, as {found[1]} is"
            raise _input_error(context, name, message, text.count("\n", 0, found.start(1)) + 1)


@contextlib.contextmanager
def _reading(context: ir.Context, serialized: bool) -> Iterator[None]:
    """Sends errors to handlers: the bindings abort if they put one that quotes stray bytes into an exception."""
    before = context.allow_unregistered_dialects, context.emit_error_diagnostics
    context.allow_unregistered_dialects |= serialized
    admit_declared(context)
    context.emit_error_diagnostics = True
    try:
        yield
    finally:
        context.allow_unregistered_dialects, context.emit_error_diagnostics = before


def _name_locations(module: ir.Module, name: str) -> None:
    """Puts the file's name in the locations that the parser made."""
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


def _input_error(context: ir.Context, name: str, message: str, line: int = 1) -> CompileError:
    return CompileError([Diagnostic("error", message, ir.Location.file(name, line, 1, context=context))])

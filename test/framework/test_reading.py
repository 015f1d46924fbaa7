"""Every form in which a module reaches users reads as the clean one does."""

import base64
import gc
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxlib.mlir.dialects import stablehlo

from smalti.framework import CompileError, Pipeline, new_context, parse_module, reading, source_line, walk

FUNCTION = """func.func @"größe_核"(%x: memref<8x128xf32, #tpu.memory_space<vmem>>) {
  // A comment with ünïcode, and "an open quote (((
  %c0 = arith.constant 0 : index
  %0 = vector.load %x[%c0, %c0] : memref<8x128xf32, #tpu.memory_space<vmem>>, vector<8x128xf32>
  return
}
"""
CLEAN = f"module {{\n{FUNCTION}}}\n"
PROGRAM = """module {
  func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
    %0 = stablehlo.tanh %arg0 : tensor<4xf32>
    return %0 : tensor<4xf32>
  }
}
"""


def bytecode(module):
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def serialized():
    module = parse_module(CLEAN)
    module.context.allow_unregistered_dialects = True
    Pipeline.parse("mosaic-serde{serialize=true}").run(module)
    return module


def body():
    return base64.b64encode(bytecode(serialized())).decode()


FORMS = {
    "crlf": lambda: CLEAN.replace("\n", "\r\n").encode(),
    "cr": lambda: CLEAN.replace("\n", "\r").encode(),
    "byte-order mark": lambda: CLEAN.encode("utf-8-sig"),
    "no module": lambda: FUNCTION,
    "generic": lambda: parse_module(CLEAN).operation.get_asm(print_generic_op_form=True),
    "bytecode": lambda: bytecode(parse_module(CLEAN)),
    "serialised text": lambda: str(serialized()),
    "serialised bytecode": lambda: bytecode(serialized()),
    "base64": lambda: body() + "\n",
    "backend_config": lambda: json.dumps({"custom_call_config": {"body": body(), "needs_layout_passes": True}}),
    "deserialised dump": lambda: CLEAN.replace("module", "module attributes {stable_mosaic.version = 7 : i64}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_kernel(form):
    module, clean = parse_module(FORMS[form]()), parse_module(CLEAN)
    assert str(module.body.operations[0]) == str(clean.body.operations[0])
    assert not module.context.allow_unregistered_dialects


def test_a_portable_stablehlo_artifact_reads_as_stablehlo():
    artifact = stablehlo.serialize_portable_artifact_str(PROGRAM, stablehlo.get_current_version())
    assert str(parse_module(artifact)) == PROGRAM


def test_locations_name_the_file():
    module = parse_module(CLEAN.replace("\n", "\r\n"), name="k.mlir")
    load = next(op for op in walk(module) if op.name == "vector.load")
    assert source_line(load.location) == ("k.mlir", 5, 8)


def alias_chain(length):
    return (
        "#a0 = []\n"
        + "".join(f"#a{i + 1} = [#a{i}]\n" for i in range(length))
        + f"module attributes {{t.a = #a{length}}} {{}}"
    )


@pytest.mark.parametrize(
    ("make_source", "message"),
    [
        (lambda: b"", "the input is empty"),
        (lambda: b"\xef\xbb\xbf // only a comment\r\n", "the input is empty"),
        (lambda: CLEAN[:200], r"k\.mlir:5:\d+: error: "),
        (lambda: b"\x89PNG\r\n\x1a\n\0\0", "neither UTF-8 text nor MLIR bytecode"),
        (lambda: bytecode(parse_module(CLEAN))[:60], r"k\.mlir.*error: "),
        (lambda: "module {" * 100_000, "deeper than the limit of 200"),
        (lambda: "module attributes {t.a = " + "[" * 100_000, "deeper than the limit of 200"),
        (lambda: alias_chain(20_000), "deeper than the limit"),
        (lambda: r'"arith.\FF"() : () -> ()', "not valid UTF-8"),
        (lambda: '"foo.bar"() : () -> ()', "unregistered dialect"),
    ],
)
def test_bad_input_gets_a_diagnostic(make_source, message):
    with pytest.raises(CompileError, match=message):
        parse_module(make_source(), name="k.mlir")


def test_oversized_input_is_rejected(monkeypatch):
    monkeypatch.setattr(reading, "MAX_INPUT_BYTES", 1 << 20)
    with pytest.raises(CompileError, match="larger than the limit of 1 MiB"):
        parse_module(CLEAN + " " * (1 << 20))


def test_locations_cannot_drive_the_terminal():
    with pytest.raises(CompileError) as raised:
        parse_module('func.return loc("\\1B[2Jevil.py":1:1)')
    assert str(raised.value).startswith(r"\x1b[2Jevil.py:1:1: error:")


CONTEXT = new_context()


@settings(max_examples=300)
@given(st.integers(0, len(CLEAN)), st.integers(0, 40), st.binary(max_size=4))
def test_damaged_text_parses_or_gets_a_diagnostic(start, length, patch):
    text = CLEAN.encode()
    try:
        module = parse_module(text[:start] + patch + text[start + length :], CONTEXT)
    except CompileError as error:
        assert error.diagnostics[0].severity == "error"
    else:
        assert module.operation.verify()


def test_bytecode_cut_at_any_length_gets_a_diagnostic():
    whole = bytecode(serialized())
    for length in range(len(whole)):
        with pytest.raises(CompileError):
            parse_module(whole[:length], CONTEXT)


def test_walking_keeps_a_temporary_module_alive():
    ops = walk(parse_module(FUNCTION))
    gc.collect()
    assert "vector.load" in [str(op) for op in ops][1]

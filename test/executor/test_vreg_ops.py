"""Vreg-level ops against the examples and the formulas of the tpu dialect's documentation, on both backends."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smalti.executor import KernelError, Unsupported
from smalti.executor.arrays import NUMPY
from smalti.executor.compiled import JAX, run_compiled
from smalti.executor.devices import Cluster
from smalti.executor.kernel import Runnable, Signature
from smalti.executor.program import ArrayType, DecodedKernel
from smalti.executor.tiling import MemoryTiling
from smalti.framework import new_context, parse_module
from smalti.mosaic.forms import sublane_mask_is_attribute

I32, I16, I8 = "vector<8x128xi32>", "vector<8x128x2xi16>", "vector<8x128x4xi8>"
WORDS = np.random.default_rng(0).integers(-(2**31), 2**31, (16, 128)).astype(np.int32)
A, B = WORDS[:8], WORDS[8:]
with new_context():
    MASK_IS_ATTRIBUTE = sublane_mask_is_attribute()
both = pytest.mark.parametrize("compiled", [False, True], ids=["numpy", "compiled"])


def load(result, row, sublanes=range(8), stride=1, type=I32, memref="!in"):
    mask, attributes = [str(k in sublanes).lower() for k in range(8)], f"sublane_stride = {stride} : i32"
    text = f"{result}_row = arith.constant {row} : index\n"
    if MASK_IS_ATTRIBUTE:
        attributes += f", sublane_mask = array<i1: {', '.join(mask)}>"
        operands = f"(%in, {result}_row, %c0) <{{{attributes}}}> : ({memref}, index, index)"
        return f'{text}{result} = "tpu.load"{operands} -> {type}\n'
    text += f"{result}_mask = arith.constant dense<[{', '.join(mask)}]> : vector<8xi1>\n"
    operands = f"(%in, {result}_row, %c0, {result}_mask) <{{{attributes}}}> : ({memref}, index, index, vector<8xi1>)"
    return f'{text}{result} = "tpu.load"{operands} -> {type}\n'


def run(body, compiled=False, x=WORDS, memref="16x128xi32, #tpu.tiled<(8,128),[1,1]>"):
    """`body` makes %out, a vreg of words, from the input %in."""
    module = parse_module(f"""
        !in = memref<{memref}, #tpu.memory_space<vmem>>
        !out = memref<8x128xi32, #tpu.memory_space<vmem>>
        func.func @main(%in: !in, %result: !out) {{
          %c0 = arith.constant 0 : index
          {body}
          vector.store %out, %result[%c0, %c0] : !out, {I32}
          return
        }}""")
    kernel = Runnable(
        DecodedKernel(module.operation), Signature([ArrayType(x.dtype, x.shape)], [ArrayType(A.dtype, A.shape)])
    )
    results = (
        run_compiled(kernel, [jnp.asarray(x)], np.int32(0)) if compiled else Cluster(kernel, {0: [x]}).run().results[0]
    )
    return np.asarray(results[0])


def on_vregs(op, operands, types, result, attributes="", compiled=False):
    """Applies the op to A and B, read as `types`. Returns the result's subelements, or a mask's as 0 and 1."""
    body = load("%a32", 0) + load("%b32", 8)
    body += "".join(f'%{v} = "tpu.bitcast_vreg"(%{v}32) : ({I32}) -> {types[0]}\n' for v in "ab") if types else ""
    body += f'%r = "{op}"({operands}) <{{{attributes}}}> : ({", ".join(types)}) -> {result}\n'
    if result.endswith("xi1>"):
        body += f"%e = arith.extui %r : {result} to {I16}\n"
    name, type = ("%e", I16) if result.endswith("xi1>") else ("%r", result)
    words = run(body + f'%out = "tpu.bitcast_vreg"({name}) : ({type}) -> {I32}', compiled)
    return parts(words, {I32: np.int32, I16: np.int16, I8: np.int8}[type])


def parts(words, dtype):
    return np.ascontiguousarray(words).view(dtype).reshape(8, 128, -1)


@both
def test_interleaved_packing_takes_the_operands_in_turn(compiled):
    attributes = "positions = array<i32: 0, 1>, pack_format = #tpu.pack_format<interleaved>"
    got = on_vregs("tpu.pack_subelements", "%a, %b", [I16, I16], I8, attributes, compiled)
    a, b = (parts(x, np.int16).astype(np.int8) for x in (A, B))
    np.testing.assert_array_equal(got, np.stack([a[..., 0], b[..., 0], a[..., 1], b[..., 1]], -1))


@both
def test_compressed_packing_joins_neighbouring_sublanes(compiled):
    attributes = "positions = array<i32: 0, 1>, pack_format = #tpu.pack_format<compressed>"
    got = on_vregs("tpu.pack_subelements", "%a, %b", [I16, I16], I8, attributes, compiled)
    sublanes = np.concatenate([parts(x, np.int16) for x in (A, B)]).astype(np.int8)
    np.testing.assert_array_equal(got, np.concatenate([sublanes[0::2], sublanes[1::2]], -1))


@both
def test_interleaved_unpacking_extends_the_sign(compiled):
    got = on_vregs(
        "tpu.unpack_subelements",
        "%a",
        [I8],
        I16,
        "index = 1 : i32, pack_format = #tpu.pack_format<interleaved>",
        compiled,
    )
    np.testing.assert_array_equal(got, parts(A, np.int8)[..., 1::2])


def test_the_subelement_mask_of_the_documentation():
    got = on_vregs("tpu.create_subelement_mask", "", [], "vector<8x128x2xi1>", "from = 3 : i32, to = 9 : i32")
    assert got[:, 77].tolist() == [[0, 0], [0, 1], [1, 1], [1, 1], [1, 0], [0, 0], [0, 0], [0, 0]]


@both
def test_broadcast_in_sublanes_follows_a_diagonal_until_it_leaves_the_vreg(compiled):
    got = on_vregs("tpu.broadcast_in_sublanes", "%a", [I32], I32, "lane = 123 : i32", compiled)[..., 0]
    np.testing.assert_array_equal(got[:5], np.broadcast_to(np.diagonal(A, 123)[:, None], (5, 128)))
    assert (got[5:] % 2 == 1).all() and not np.isin(got[5:], A).any()


@both
def test_a_gather_wraps_its_indices(compiled):
    body = (
        load("%a", 0)
        + f"""
        %lane = "tpu.iota"() <{{dimensions = array<i32: 1>}}> : () -> {I32}
        %twice = arith.addi %lane, %lane : {I32}
        %out = "tpu.dynamic_gather"(%a, %twice) <{{dimensions = array<i32: 1>}}> : ({I32}, {I32}) -> {I32}"""
    )
    got = run(body, compiled)
    np.testing.assert_array_equal(got[:, :64], A[:, ::2])
    np.testing.assert_array_equal(got[:, 64:], A[:, ::2])


@both
def test_a_strided_load_leaves_poison_in_disabled_sublanes(compiled):
    got = run(load("%out", 1, sublanes=(1, 2, 4), stride=3), compiled)
    np.testing.assert_array_equal(got[[1, 2, 4]], WORDS[[4, 7, 13]])
    assert not np.isin(got[[0, 3, 5, 6, 7]], [0, *WORDS.ravel()]).any()


@both
def test_a_load_sees_memory_in_the_order_of_its_tiles(compiled):
    x = WORDS.view(np.int16).reshape(16, 256)
    body = load("%a", 0, type=I16) + f'%out = "tpu.bitcast_vreg"(%a) : ({I16}) -> {I32}'
    got = parts(run(body, compiled, x, "16x256xi16, #tpu.tiled<(8,128)(2,1),[2,1]>"), np.int16)
    np.testing.assert_array_equal(got.transpose(0, 2, 1).reshape(2, 8, 128), [x[:8, :128], x[:8, 128:]])


def test_a_load_must_stay_in_its_allocation():
    np.testing.assert_array_equal(run(load("%out", 12, sublanes=range(4)))[:4], WORDS[12:])
    with pytest.raises(KernelError, match="the range 12:17 is outside an axis of size 16"):
        run(load("%out", 12, sublanes=range(5)))


@pytest.mark.parametrize(
    ("body", "memref", "need"),
    [
        (load("%out", 0), "16x128xi32", "a tiled memref"),
        (load("%out", 0), "16x128xi16, #tpu.tiled<(8,128)(2,1),[1,1]>", "the memref's element width"),
        (
            load("%a", 0, type="vector<8x64xi32>") + load("%out", 0),
            "16x128xi32, #tpu.tiled<(8,128),[1,1]>",
            "a whole vreg",
        ),
        (
            load("%a", 0)
            + '%out = "tpu.gather"(%a) <{indices = array<i32: 0, 1, 2, 3, 4, 5, 6, 8>, dimension = 0 : i32}>'
            + f" : ({I32}) -> {I32}",
            "16x128xi32, #tpu.tiled<(8,128),[1,1]>",
            "indices inside its source",
        ),
    ],
    ids=["untiled", "width", "half", "gather"],
)
def test_a_form_without_a_meaning_is_rejected(body, memref, need):
    with pytest.raises(Unsupported, match=f"not defined in this form: it needs .*{need}"):
        run(body, x=WORDS.astype(np.int16) if "i16" in memref else WORDS, memref=memref)


def test_the_address_of_an_element():
    tiling, (r, c) = MemoryTiling.parse("#tpu.tiled<(8,128)(2,1),[4,1]>"), np.indices((24, 512))
    np.testing.assert_array_equal(
        tiling.address([r, c]), r // 8 * 4096 + c // 128 * 1024 + r % 8 // 2 * 256 + c % 128 * 2 + r % 2
    )


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 2, 3, 4, 7, 8, 16])), min_size=1, max_size=3),
    st.integers(0, 9),
    st.integers(0, 2),
)
def test_a_regular_gather_becomes_slices_with_the_same_result(loops, start, spare):
    indices = start + sum(np.ix_(*(np.arange(count) * stride for count, stride in loops))).ravel()
    x = np.arange((indices.max() + 1 + spare) * 2, dtype=np.int32).reshape(-1, 2)
    np.testing.assert_array_equal(JAX.take(x, indices, 0), NUMPY.take(x, indices, 0))

"""Padding, copies between layouts, and how convolutions fill the MXUs. Measured times are JAXBench's, on a v6e."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import smalti
from smalti_passes.cost_annotate.program.array_layout import ArrayLayout, is_bitcast, reshaped_order, tiled
from workloads.costs import shape
from workloads.meshes import abstract, array

MIB = 1 << 20


def on_v6e(fn, *args):
    return smalti.estimate(fn, *args, target="v6e")


def outside_kernels(found):
    return found.bytes_accessed - sum(kernel.bytes_accessed * kernel.calls for kernel in found.kernels)


def doubled(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    block = pl.BlockSpec((64, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(kernel, x, grid=x.shape[0] // 64, in_specs=[block], out_specs=block)(x)


def convolve(x, w, strides=(1, 1), **options):
    return lax.conv_general_dilated(x, w, strides, "VALID", **options)


@pytest.mark.parametrize("text", ["{}", "{:T(128)}", "{1,0}", "{0,1:T(8,128)(2,1)S(1)}", "{0:T(1024)(128)(4,1)}"])
def test_a_layout_prints_as_it_was_read(text):
    assert str(ArrayLayout.parse(text)) == text


def addresses(dims, order, sublanes):
    """Where each element is stored, in row-major order of the elements."""
    tile = tiled(dims, 32, order, sublanes).tiles[0]
    index = np.indices(dims).reshape(len(dims), -1)
    (*outer, row, lane), (*sizes, rows, lanes) = ([each[axis] for axis in order[::-1]] for each in (index, dims))
    grid = *sizes, -(-rows // tile[0]), -(-lanes // tile[1]), *tile
    return np.ravel_multi_index((*outer, row // tile[0], lane // tile[1], row % tile[0], lane % tile[1]), grid)


@pytest.mark.parametrize("sublanes", [8, 16])
def test_a_bitcast_leaves_every_element_where_it_is(sublanes):
    shapes = [(48, 256), (6, 8, 256), (12, 4, 256), (96, 128), (48, 2, 128), (8, 6, 256), (1, 12288), (48, 1, 256)]
    bitcasts = 0
    for old, new in itertools.permutations(shapes, 2):
        for order in itertools.permutations(range(len(old))):
            if (other := reshaped_order(old, order, new)) and is_bitcast(old, order, new, other, sublanes):
                np.testing.assert_array_equal(addresses(old, order, sublanes), addresses(new, other, sublanes))
                bitcasts += 1
    assert bitcasts > 20


@pytest.mark.parametrize(("target", "rows"), [("8i", 24), ("8t", 32)])
def test_rows_are_padded_to_the_sublanes_of_the_chip(target, rows):
    assert smalti.estimate(jnp.negative, array((24, 4096)), target=target).bytes_accessed == 2 * rows * 4096 * 2


def test_padding_counts_in_traffic_and_at_the_peak_but_not_in_the_roofline():
    found = on_v6e(jnp.negative, shape(1000, 1000))
    assert found.bytes_accessed == found.peak_hbm_bytes == 2 * 1000 * 1024 * 4
    assert smalti.roofline(jnp.negative)(shape(1000, 1000))[1].unfused_hbm_bytes == 2 * 1000 * 1000 * 4


def test_a_narrow_argument_is_stored_the_other_way_round():
    assert on_v6e(jnp.negative, shape(1 << 16, 8)).peak_hbm_bytes == 2 * 2 * MIB


def test_a_shard_is_padded_and_not_the_whole_array():
    x = array((1024, 1024), abstract(a=16, b=16), "a", "b", dtype=jnp.float32)
    assert on_v6e(jnp.negative, x).bytes_accessed == 2 * 64 * 128 * 4


def test_a_kernels_column_is_padded_to_the_lanes():
    found = on_v6e(lambda g: doubled(jnp.exp(g)[:, None]).sum(), shape(1 << 16))
    assert found.peak_hbm_bytes == pytest.approx(2 * 32 * MIB, rel=0.05)


def test_a_kernel_with_a_narrow_operand_is_copied_to_and_from():
    assert outside_kernels(on_v6e(doubled, shape(1 << 14, 128))) == 0
    found = on_v6e(doubled, shape(1 << 14, 64))
    assert outside_kernels(found) == 2 * (4 + 8) * MIB
    (line,) = found.lines
    assert "mhlo.copy" in line.ops and line.seconds > found.kernels[0].seconds


def test_a_transpose_into_the_default_layout_is_free():
    assert outside_kernels(on_v6e(lambda x: doubled(x.T).T, shape(1 << 14, 64))) == 0


def test_a_copy_counts_at_the_transpose_that_causes_it():
    def fn(x):
        turned = x.T
        return doubled(turned)

    found = on_v6e(fn, shape(1024, 1024))
    (line,) = [line for line in found.lines if line.line == fn.__code__.co_firstlineno + 1]
    assert line.bytes_accessed == outside_kernels(found) == 2 * 4 * MIB


def test_a_loop_invariant_is_copied_once():
    def fn(x, trips):
        return lax.fori_loop(0, trips, lambda i, total: total + doubled(x)[i, 0], 0.0)

    few, many = (on_v6e(lambda x, trips=trips: fn(x, trips), shape(1 << 14, 64)) for trips in (2, 20))
    assert outside_kernels(many) == pytest.approx(outside_kernels(few), rel=0.01)


@pytest.mark.parametrize("target", ["v5e", "h100"])
def test_a_result_has_a_buffer_of_its_own(target):
    def moved(fn):
        return smalti.estimate(fn, shape(4096, 4096), target=target).bytes_accessed

    assert moved(jnp.copy) == moved(lambda x: x + 1) == 2 * 64 * MIB
    assert moved(jax.jit(jnp.copy, donate_argnums=0)) == 0
    assert moved(lambda x: (x + 1,) * 2) == 4 * 64 * MIB


def test_a_dot_needs_its_batch_outside_the_tiles():
    def moved(subscripts, *dims):
        return on_v6e(lambda q, k: jnp.einsum(subscripts, q, k), shape(*dims), shape(*dims)).bytes_accessed

    assert moved("thd,shd->hts", 512, 8, 128) - moved("htd,hsd->hts", 8, 512, 128) == 2 * 2 * 2 * MIB


@pytest.mark.parametrize(
    ("image", "kernel", "dtype", "options", "seconds"),
    [
        ((128, 64, 128, 128), (128, 64, 3, 3), jnp.bfloat16, {}, 1.77e-3),
        ((8, 64, 512, 256), (128, 64, 5, 7), jnp.float32, {}, 1.77e-3),
        ((16, 64, 512, 512), (64, 1, 3, 3), jnp.float32, {"feature_group_count": 64}, 7.24e-3),
    ],
)
def test_convolutions_take_about_their_measured_time(image, kernel, dtype, options, seconds):
    found = on_v6e(lambda x, w: convolve(x, w, **options), array(image, dtype=dtype), array(kernel, dtype=dtype))
    assert found.seconds == pytest.approx(seconds, rel=0.4)


def test_how_a_convolution_fills_the_matrix_units():
    def busy(features, outputs=256, batch=8, side=65, **options):
        image = array((batch, features * options.get("feature_group_count", 1), side, side))
        found = on_v6e(lambda x, w: convolve(x, w, **options), image, array((outputs, features, 3, 3)))
        return found.unit_seconds["matrix"]

    full = busy(256)
    assert busy(256, outputs=64) == pytest.approx(full)
    assert busy(64) == busy(32) == pytest.approx(full / 3, rel=0.01)  # A row of taps shares a pass.
    assert busy(256, batch=9) == pytest.approx(2 * full)
    assert busy(256, batch=1) == pytest.approx(full / 8, rel=0.05)
    assert busy(64, feature_group_count=4) == pytest.approx(full)
    assert busy(256, strides=(2, 2)) == pytest.approx(full / 4, rel=0.05)
    assert busy(256, side=67, rhs_dilation=(2, 2)) == pytest.approx(full)


def test_a_pooling_is_copied_into_a_convolutions_layout_and_back():
    def pool(x):
        return lax.reduce_window(x, -math.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")

    size = 8 * 128 * 256 * 256 * 4
    assert on_v6e(pool, shape(8, 128, 256, 256)).bytes_accessed == 3 * size + 3 * size // 4

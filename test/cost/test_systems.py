"""Slices, topologies and switches. The measured times are those of Google's recipes and of the scaling book."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import smalti
from smalti import gpu
from smalti.framework import CompileError
from smalti.targets import System, get_system, get_target
from workloads.meshes import abstract, array, mapped

LARGE = 17408, 17408


def total(mesh, axes, shape=LARGE, target="v6e"):
    return smalti.estimate(mapped(lambda x: lax.psum(x, axes), mesh), array(shape, mesh), target=target)


@pytest.mark.parametrize("sizes", [(256,), (16, 16), (4, 4, 4, 4), (2,) * 8], ids=str)
def test_link_time_does_not_follow_the_spelling_of_the_mesh(sizes):
    mesh = abstract(**dict(zip("abcdefgh", sizes, strict=False)))
    assert total(mesh, mesh.axis_names).seconds == pytest.approx(total(abstract(a=256), "a").seconds)
    assert total(mesh, mesh.axis_names).seconds == pytest.approx(5.12e-3, rel=0.1)


def test_only_an_axis_that_spans_the_pod_wraps_around():
    def seconds(mesh, target):
        gather = mapped(lambda x: lax.all_gather(x, "y", tiled=True), mesh, ["y"])
        return smalti.estimate(gather, array((2048, 8192), mesh, "y"), target=target).seconds

    assert seconds(abstract(x=8, y=4), "v5e") == pytest.approx(680e-6, rel=0.1)
    line, ring = (seconds(abstract(x=4, y=size), f"v5e:4x{size}") for size in (8, 16))
    assert ring < 0.65 * line


@pytest.mark.parametrize("target", ["v6e", System("v6e", slices=2), "2xv6e:16x16"], ids=str)
def test_a_second_slice_is_behind_the_data_centre_network(target):
    found = total(abstract(dcn=2, ici=256), "dcn", (8704, 17408), target)
    assert found.seconds == pytest.approx(73.7e-3, rel=0.1)
    assert any("2 slices of 16x16" in note for note in found.notes)


def test_the_leading_axis_spans_the_slices():
    mesh, two = abstract(data=2, model=8), System("v5e", slices=2)
    assert total(mesh, "data", target=two).seconds > 10 * total(mesh, "data", target="v5e").seconds
    assert total(mesh, "model", target=two).seconds < 1.1 * total(mesh, "model", target="v5e").seconds


@pytest.mark.parametrize(("size", "measured"), [(1 << 10, 5e-6), (1 << 20, 16.94e-6), (64 << 20, 782e-6)])
def test_a_permute_has_a_latency(size, measured):
    mesh = abstract(x=4)
    shift = mapped(lambda x: lax.ppermute(x, "x", [(i, (i + 1) % 4) for i in range(4)]), mesh, ["x"], ["x"])
    found = smalti.estimate(shift, array((4 * size // 256, 128), mesh, "x"), target="v5p")
    assert found.seconds == pytest.approx(measured, rel=0.2)


def test_the_two_devices_of_a_7x_share_its_links():
    mesh = abstract(x=4, y=2)
    gather = mapped(lambda x: lax.all_gather(x, "x", tiled=True), mesh, ["x"])
    found = smalti.estimate(gather, array((65536, 8, 128), mesh, "x", dtype=jnp.float32), target="7x")
    assert found.seconds == pytest.approx(2252e-6, rel=0.1)


def test_gpus_share_a_switch():
    mesh, rate = abstract(x=8), 450e9
    exchange = mapped(lambda x: lax.all_to_all(x, "x", 0, 0, tiled=True), mesh, ["x"], ["x"])
    found = smalti.estimate(exchange, array((8 * 8192, 8192), mesh, "x"), target="h100")
    assert found.seconds == pytest.approx(2**27 * 7 / 8 / rate, rel=0.05)
    found = total(abstract(a=2, b=2, c=2), ("a", "b", "c"), target="h100")
    assert found.seconds == pytest.approx(2 * 7 / 8 * 2 * 17408**2 / rate, rel=0.05)
    assert total(abstract(a=16), "a", target="h100").seconds > 1.5 * found.seconds


def test_a_gpus_name_identifies_its_model():
    assert gpu.get_device("NVIDIA A100-SXM4-80GB").name == get_system("NVIDIA A100-SXM4-80GB").name == "a100"
    for name in "A100-PCIE-40GB", "NVIDIA H100 NVL", "A100-SXM4-40GB":
        with pytest.raises(ValueError, match="unknown GPU"):
            smalti.estimate(jnp.negative, array((8,)), target=name)


@pytest.mark.parametrize(
    "matmul", [lambda x, w, s: (x @ w.astype(x.dtype)) * s, lambda x, w, s: x @ (w.astype(x.dtype) * s)]
)
@pytest.mark.parametrize("target", ["h100", "v6e"])
def test_narrow_weights_halve_the_time_of_decoding(matmul, target):
    wide, narrow = (
        smalti.estimate(matmul, array((16, 8192)), array((8192, 28672), dtype=dtype), array((28672,)), target=target)
        for dtype in (jnp.bfloat16, jnp.int8)
    )
    assert 0.45 < narrow.seconds / wide.seconds < 0.65


@pytest.mark.parametrize("target", ["h100", "a100", "v5e"])
def test_no_convolution_beats_the_peak_rate(target):
    def upsample(x, w):
        return lax.conv_transpose(x, w, (2, 2), "SAME")

    found = smalti.estimate(upsample, array((32, 64, 64, 1024)), array((3, 3, 1024, 128)), target=target)
    assert found.bound == "matrix" and 0.3 < found.mfu < 0.9


def test_high_precision_on_a_gpu_is_tf32():
    x = array((8192, 8192), dtype=jnp.float32)
    default, high, highest = (
        smalti.estimate(functools.partial(jnp.dot, precision=precision), x, x, target="h100").seconds
        for precision in ("default", "high", "highest")
    )
    assert high == default < highest / 4


def test_flash_attention_needs_no_gpu():
    q = array((4, 8192, 32, 128))
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    forward = smalti.estimate(attend, q, q, q, target="h100")
    assert forward.matmul_flops == pytest.approx(2 * 4 * 32 * 8192**2 * 128, rel=0.01)
    assert not forward.unknowns and forward.peak_hbm_bytes < 6 * 2 * q.size and 0.4 < forward.mfu < 0.7
    both = smalti.estimate(lambda *arrays: jax.vjp(attend, *arrays)[1](arrays[0]), q, q, q, target="h100")
    assert both.matmul_flops == pytest.approx(3.5 * forward.matmul_flops)
    with pytest.raises(RuntimeError, match="cuDNN"):
        jax.eval_shape(attend, q, q, q)


def test_a_system_is_a_target_wherever_a_chip_is():
    system = System("v6e", slices=2, topology="2x4")
    assert get_system(str(system)) == system and get_target(system).name == "v6e"
    x = jnp.ones((8, 128))
    assert smalti.check(jnp.exp, x, target=system).ok and smalti.lower(jnp.exp, x, target=system).target.name == "v6e"
    assert smalti.interpret(jnp.negative, target=system)(x).sum() == -1024
    assert smalti.report.report(jnp.exp, x, target=system).estimates[0].target == "2xv6e:2x4"
    with smalti.hook(system):
        assert smalti.estimate(jnp.exp, x, target=system).transcendentals == 1024


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("v5e", 0), "at least one slice"),
        (("v5e", 1, "4x4x4"), "2 positive sizes"),
        (("v5e", 1, "32x32"), "at most 256"),
        (("h100", 1, "2x4"), "share a switch"),
        (("v9",), "unknown target"),
    ],
)
def test_a_system_that_cannot_be(arguments, message):
    with pytest.raises(ValueError, match=message):
        System(*arguments)


def test_a_mesh_that_does_not_go_into_the_system():
    with pytest.raises(CompileError, match="8 devices do not go into 3 equal slices"):
        total(abstract(x=8), "x", target=System("v5e", 3))

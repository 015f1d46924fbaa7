"""What XLA does across the ops of a step, the HBM that a program can use, and the range of its time."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import smalti
from smalti.targets import CalibratedTarget, System, get_system, get_target
from workloads.costs import shape
from workloads.meshes import abstract, array, mapped

WITHOUT_VMEM = dataclasses.replace(get_target("v5e"), vmem_bytes=get_target("v5e").scoped_vmem_bytes)


def test_weights_are_prefetched_while_a_decoding_step_waits_for_its_sums():
    mesh = abstract(model=16)
    whole = NamedSharding(mesh, P())

    def decode(x, layers):
        for q, o, gate, up, down in layers:
            x = lax.with_sharding_constraint(x + (x @ q) @ o, whole)
            x = lax.with_sharding_constraint(x + (jax.nn.silu(x @ gate) * (x @ up)) @ down, whole)
        return x

    into, out_of = (
        [array(dims[::way], mesh, *(None, "model")[::way], dtype=jnp.int8) for dims in ((8192, 8192), (8192, 28672))]
        for way in (1, -1)
    )
    args = array((8, 8192), mesh), [(into[0], out_of[0], into[1], into[1], out_of[1])] * 10
    found = smalti.estimate(decode, *args, target="v5e")
    assert found.bound == "HBM" and found.unit_seconds["HBM"] < found.seconds < 1.15 * found.unit_seconds["HBM"]
    assert 8 * found.seconds == pytest.approx(6.29e-3, rel=0.15)  # As jax-llm-examples measures for 80 layers.
    assert sum(line.seconds for line in found.lines) == pytest.approx(found.seconds)
    assert smalti.estimate(decode, *args, target=WITHOUT_VMEM).seconds > 1.3 * found.seconds


def test_small_temporaries_stay_in_vmem():
    def chain(x):
        for _ in range(8):
            x = lax.optimization_barrier(x + 1)
        return x * 2

    def gain(rows):
        with_vmem, without = (smalti.estimate(chain, shape(rows, 1024), target=t) for t in ("v5e", WITHOUT_VMEM))
        assert with_vmem.bytes_accessed == without.bytes_accessed
        return without.seconds / with_vmem.seconds

    assert gain(1024) > 3
    assert gain(64 * 1024) == pytest.approx(1)


def test_a_branch_loads_what_it_keeps_in_vmem():
    x = shape(512, 512)
    plain = smalti.estimate(lambda x: x @ x, x)
    branched = smalti.estimate(lambda p, x: lax.cond(p, lambda: x @ x, lambda: x), array((), dtype=bool), x)
    assert branched.seconds == pytest.approx(plain.seconds, rel=0.25)


def test_the_two_devices_of_a_7x_chip_sum_without_its_links():
    mesh = abstract(x=2)
    found = smalti.estimate(mapped(lambda x: lax.psum(x, "x"), mesh), array((1280, 4096), mesh), target="7x")
    assert 20e-6 < found.seconds < 50e-6  # A serving trace has 25 us.


@pytest.mark.parametrize(("rows", "cycles"), [(32, 13063), (256, 15636), (2048, 32931)])
def test_a_small_sum_over_four_v4_chips_takes_its_measured_time(rows, cycles):
    mesh = abstract(x=4)
    total = mapped(lambda x: lax.psum(x, "x"), mesh)
    found = smalti.estimate(total, array((rows, 128), mesh, dtype=jnp.float32), target="v4")
    assert found.seconds * 1.05e9 == pytest.approx(cycles, rel=0.15)


@pytest.mark.parametrize(("target", "gib"), [("v4", 30.75), ("v5e", 15.75), ("v6e", 31.25), ("7x", 94.75)])
def test_the_runtime_keeps_some_hbm(target, gib):
    def fits(gib):
        return smalti.estimate(jnp.sum, shape(int(gib * 1024), 1024, 256), target=target).fits

    assert fits(gib - 0.01) and not fits(gib + 0.01)


def test_a_twist_speeds_up_an_all_to_all():
    mesh = abstract(x=128)
    exchange = mapped(lambda x: lax.all_to_all(x, "x", 0, 0), mesh)
    plain, twisted = (
        smalti.estimate(exchange, array((128, 1 << 20), mesh), target=target)
        for target in ("v5p:4x4x8", "v5p:4x4x8_twisted")
    )
    assert twisted.target == "v5p:4x4x8_twisted"
    assert plain.unit_seconds["interconnect"] / twisted.unit_seconds["interconnect"] == pytest.approx(1.7, rel=0.02)
    system = get_system(twisted.target)
    assert System(system.chip, 1, system.topology) == system != get_system(plain.target)
    with pytest.raises(ValueError, match="unlike 4x4x4"):
        get_system("v5p:4x4x4_twisted")


def width(found):
    low, high = found.seconds_range
    assert low < found.seconds < high
    return high / low


def test_the_range_follows_the_kind_of_work_and_the_chip():
    x = array((8192, 8192))
    matmul = width(smalti.estimate(jnp.matmul, x, x, target="v6e"))
    assert matmul < width(smalti.estimate(jnp.transpose, x, target="v6e"))
    assert matmul < 1.5 < width(smalti.estimate(jnp.matmul, x, x, target="h100"))


def test_a_kernel_brings_its_own_range():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    found = smalti.estimate(pl.pallas_call(kernel, shape(256, 256)), shape(256, 256))
    assert found.seconds_range == pytest.approx(found.kernels[0].seconds_range)


@pytest.mark.filterwarnings("ignore::smalti.cost.CostWarning")
def test_unknowns_leave_the_range_open():
    x = shape(1024, 1024)
    endless = smalti.estimate(lambda x: lax.while_loop(lambda x: x[0, 0] < 1, lambda x: x @ x, x), x)
    unknown = smalti.estimate(jax.ffi.ffi_call("my_solver", x), x)
    assert width(endless) == width(unknown) == math.inf


def shared_by_two_matmuls(x):
    hidden = jnp.tanh(x) + 1
    return hidden @ x, x @ hidden


@pytest.mark.parametrize(
    ("changed", "fn", "dims"),
    [
        ({"duplicated_ops": 1.5}, shared_by_two_matmuls, (1024, 1024)),
        ({"duplicated_work": 1.5}, shared_by_two_matmuls, (1024, 1024)),
        ({"duplicated_transcendental_ops": 20.5}, shared_by_two_matmuls, (1024, 1024)),
        ({"small_array_bytes": 1e9}, jnp.negative, (1000, 1000)),
        ({"whole_operand_share": 100.0}, lambda x: x @ x, (8192, 8192)),
    ],
)
def test_the_thresholds_of_the_model_are_those_of_the_target(changed, fn, dims):
    other = CalibratedTarget.of(WITHOUT_VMEM, changed)
    usual, found = (smalti.estimate(fn, shape(*dims), target=chip).seconds for chip in (WITHOUT_VMEM, other))
    assert found != usual

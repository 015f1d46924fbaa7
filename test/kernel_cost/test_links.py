"""Remote DMAs and signals take the links and hops of their system."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import smalti
from smalti.targets import TARGETS


def round_of(messages, axes, target, rows=2048, barrier=False):
    """Returns the time of one round in which each device sends `rows` rows along each `(axis, offset)`."""

    def seconds(rounds):
        def kernel(x, out, inbox, sent, received):
            @pl.loop(0, rounds)
            def _(_):
                if barrier:
                    for peer in range(axes["x"]):
                        pl.semaphore_signal(pltpu.get_barrier_semaphore(), device_id={"x": peer})
                    pl.semaphore_wait(pltpu.get_barrier_semaphore(), axes["x"])
                copies = []
                for number, (axis, offset) in enumerate(messages):
                    peer = {axis: (lax.axis_index(axis) + offset) % axes[axis]}
                    ends = x, inbox.at[number], sent.at[number], received.at[number]
                    copies.append(pltpu.make_async_remote_copy(*ends, peer))
                    copies[-1].start()
                for copy in copies:
                    copy.wait()
                out[...] = sum((inbox[number] for number in range(len(messages))), x[...])

        mesh = AbstractMesh(tuple(axes.values()), tuple(axes))
        x = jax.ShapeDtypeStruct((rows, 128), jnp.float32, sharding=NamedSharding(mesh, P()))
        scratch = [pltpu.VMEM((2, rows, 128), x.dtype), *[pltpu.SemaphoreType.DMA((2,))] * 2]
        params = pltpu.CompilerParams(collective_id=0 if barrier else None)
        call = pl.pallas_call(
            kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), scratch_shapes=scratch, compiler_params=params
        )
        fn = jax.shard_map(call, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
        return smalti.estimate(fn, x, target=target).kernels[0].seconds

    return (seconds(16) - seconds(8)) / 8


@pytest.mark.parametrize(("offsets", "cycles"), [((), 1299), ((1,), 28289), ((1, 3), 28322), ((1, 1), 54281)])
def test_a_barrier_and_copies_take_what_they_did_on_four_v4s(offsets, cycles):
    """The measurements are those of github.com/ayaka14732/pallas-tpu-tutorial."""
    messages = [("x", offset) for offset in offsets]
    seconds = round_of(messages, {"x": 4}, "v4", 2048 if offsets else 32, barrier=True)
    assert seconds * TARGETS["v4"].clock_hz == pytest.approx(cycles, rel=0.1)


@pytest.mark.parametrize(
    ("axes", "target", "messages", "times"),
    [
        ({"x": 16}, "v6e", [("x", 1), ("x", -1)], 1),
        ({"x": 16}, "v6e", [("x", 1), ("x", 1)], 2),
        ({"x": 16, "y": 16}, "v6e", [("x", 1), ("x", -1)], 1),
        ({"x": 16, "y": 16}, "v6e", [("x", 1), ("y", 1)], 1),
        ({"x": 16, "y": 16}, "v6e", [("x", 4)], 4),
        # An axis of 4 has no link from its end to its start, so the last device's message takes all the others back.
        ({"x": 4, "y": 4}, "v6e", [("x", 1), ("x", -1)], 2),
        ({"x": 2}, "v6e", [("x", 1), ("x", -1)], 2),
    ],
)
def test_messages_that_share_a_link_take_turns(axes, target, messages, times):
    one_link = 4096 * 128 * 4 / TARGETS[target].ici_bytes_per_second
    assert times <= round_of(messages, axes, target, rows=4096) / one_link < 1.3 * times


def test_a_small_message_takes_longer_to_a_far_device():
    near, far = (round_of([("x", offset)], {"x": 16, "y": 16}, "v6e", rows=8) for offset in (1, 8))
    assert far - near == pytest.approx(7 * TARGETS["v6e"].ici_hop_seconds, rel=0.1)

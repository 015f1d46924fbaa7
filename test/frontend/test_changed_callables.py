"""smalti jits callables for the user, and must still give what a plain call would."""

import collections
import contextvars
import dataclasses
import functools
import itertools
import os
import random
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.experimental import pallas as pl

import smalti
from smalti.frontend.snapshots import Snapshot

X = np.ones((8, 128), np.float32)
SCALE = 2
settings = types.ModuleType("settings")


class Scaler:
    scale = 2

    def __call__(self, x):
        return x * self.scale

    def kernel(self, x, o):
        o[...] = x[...] * self.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2

    def apply(self, x):
        return x * self.scale


def scaled_kernel(x, o):
    o[...] = x[...] * SCALE


def by_a_global(x):
    return pl.pallas_call(scaled_kernel, X)(x)


# Each case returns a callable that doubles, and a function that makes it triple.


def attribute(patch):
    return (fn := Scaler()), lambda: setattr(fn, "scale", 3)


def class_attribute(patch):
    return Scaler(), lambda: patch.setattr(Scaler, "scale", 3)


def method(patch):
    return Scaler(), lambda: patch.setattr(Scaler, "__call__", lambda self, x: x * 3)


def slot_of_a_bound_method(patch):
    return (owner := Slotted()).apply, lambda: setattr(owner, "scale", 3)


def kernel_that_is_a_method(patch):
    kernel = (owner := Scaler()).kernel
    return lambda x: pl.pallas_call(kernel, X)(x), lambda: setattr(owner, "scale", 3)


def behind_transformations(patch):
    return jax.vmap(jax.custom_batching.sequential_vmap(jax.checkpoint(fn := Scaler()))), lambda: setattr(
        fn, "scale", 3
    )


def partial_over_a_dict(patch):
    options = {"scale": [2]}
    return functools.partial(lambda x, o: x * o["scale"][0], o=options), lambda: options["scale"].insert(0, 3)


def array_written_in_place(patch):
    weights = np.full((2, 128), 2, np.float32)
    return lambda x, row=weights[:, 5]: x * row[1], lambda: weights.fill(3)


def closure_cell(patch):
    scale = jnp.float32(2)

    def change():
        nonlocal scale
        scale = jnp.float32(3)

    return lambda x: x * scale, change


def global_of_a_kernel(patch):
    return by_a_global, lambda: patch.setitem(globals(), "SCALE", 3)


def attribute_of_a_module(patch):
    settings.scale = 2
    return lambda x: x * settings.scale, lambda: setattr(settings, "scale", 3)


def environment_variable(patch):
    return lambda x: x * int(os.environ.get("A_SCALE", "2")), lambda: patch.setenv("A_SCALE", "3")


def import_nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind the newest JAX.


def flax_parameter(patch):
    nnx = import_nnx()
    layer = nnx.Linear(128, 128, kernel_init=lambda *_: 2 * jnp.eye(128), rngs=nnx.Rngs(0))
    return layer, lambda: layer.kernel.__setitem__(..., 3 * jnp.eye(128))


CASES = [
    attribute,
    class_attribute,
    method,
    slot_of_a_bound_method,
    kernel_that_is_a_method,
    behind_transformations,
    partial_over_a_dict,
    array_written_in_place,
    closure_cell,
    global_of_a_kernel,
    attribute_of_a_module,
    environment_variable,
    flax_parameter,
]


@pytest.fixture
def compilations():
    events = []

    def listen(event, seconds, **_):
        if event.endswith(("jaxpr_trace_duration", "backend_compile_duration")):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("case", CASES)
def test_a_change_is_seen_and_nothing_else_is_traced_again(case, monkeypatch, compilations):
    fn, change = case(monkeypatch)
    interpreted = smalti.interpret(fn, lowered=False)
    np.testing.assert_array_equal(interpreted(X), 2 * X)
    assert compilations
    compilations.clear()
    np.testing.assert_array_equal(interpreted(X), 2 * X)
    assert not compilations
    change()
    np.testing.assert_array_equal(interpreted(X), 3 * X)
    np.testing.assert_array_equal(smalti.interpret(fn, lowered=False)(X), 3 * X)


def test_a_linen_module_and_a_log_do_not_count_as_changes():
    model, log = linen.Dense(4), []
    weights = model.init(jax.random.key(0), X)

    def fn(weights, x):
        log.append("traced")
        return model.apply(weights, x)

    interpreted = smalti.interpret(fn)
    np.testing.assert_allclose(interpreted(weights, X), interpreted(weights, X))
    assert log == ["traced"]


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.tree_util.Partial])
def test_a_callable_that_is_an_argument(wrap):
    interpreted, scaler = smalti.interpret(lambda fn, x: fn(x)), Scaler()
    argument = wrap(scaler)
    assert interpreted(argument, X)[0, 0] == 2
    scaler.scale = 3
    assert interpreted(argument, X)[0, 0] == 3


def counter():
    state = [0]

    def draw():
        state[0] += 1
        return state[0]

    return draw


@pytest.mark.parametrize(
    "make",
    [
        counter,
        lambda: itertools.count().__next__,
        lambda: np.random.default_rng(0).random,
        lambda: np.random.RandomState(0).normal,
        lambda: random.Random(0).random,
    ],
)
def test_a_callable_that_changes_itself(make):
    draw, expected = make(), make()
    interpreted = smalti.interpret(lambda x: x * draw())
    for _ in range(3):
        assert interpreted(X)[0, 0] == np.float32(expected())


def test_a_callable_that_stores_its_results():
    scaler, slotted, log, last = Scaler(), Slotted(), [], None

    def fn(x):
        nonlocal last
        scaler.scale += x
        slotted.scale *= x
        last = ("x", x + 1)
        log.append(-x)
        return scaler.scale + slotted.scale

    interpreted = smalti.interpret(fn)
    assert [interpreted(jnp.float32(x)) for x in (3, 4)] == [5 + 6, 9 + 24]
    assert (scaler.scale, slotted.scale, last, log) == (9, 24, ("x", 5), [-3, -4])


def test_updates_of_arguments_are_kept():
    def count(state):
        state["steps"] += 1

    state, interpreted = {"steps": jnp.zeros(())}, smalti.interpret(count)
    interpreted(state)
    interpreted(state)
    assert state["steps"] == 2


def test_updates_of_flax_modules_are_kept():
    nnx = import_nnx()
    norm = nnx.BatchNorm(128, momentum=0.5, rngs=nnx.Rngs(0))
    smalti.interpret(norm)(X)
    smalti.interpret(lambda norm, x: norm(x))(norm, X)
    assert norm.mean[0] == 0.75


def test_estimate_lower_and_check_see_a_change():
    class Tiled:
        rows = 8

        def __call__(self, x):
            block = pl.BlockSpec((self.rows, 128), lambda i: (i, 0))
            return pl.pallas_call(scaled_kernel, x, grid=len(x) // self.rows, in_specs=[block], out_specs=block)(x)

    fn, x = Tiled(), np.ones((64, 128), np.float32)
    slow = smalti.estimate(fn, x).seconds
    assert not smalti.check(fn, x).errors
    assert "memref<8x128xf32" in str(smalti.lower(fn, x).kernels[0].module)
    fn.rows = 64
    assert "memref<64x128xf32" in str(smalti.lower(fn, x).kernels[0].module)
    assert smalti.estimate(fn, x).seconds < slow
    fn.rows = 7
    assert smalti.check(fn, x).errors


@pytest.mark.parametrize("call", [lambda x: smalti.interpret(jnp.abs)(x), lambda x: smalti.estimate(lambda x: -x, x)])
def test_an_argument_that_jax_cuts_gets_a_warning(call):
    with pytest.warns(UserWarning, match="4294967297 becomes 1"):
        call(np.int64([0, 2**32 + 1]))
    with warnings.catch_warnings(action="error"):
        call(np.int64([0, 2**31 - 1]))
        call(np.float64([0.1, np.inf]))


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.second.insert(0, state.first.pop()),
        lambda state: state.table.update(b=state.table.pop("a")),
        lambda state: state.ordered.update(b=state.ordered.pop("a")),
        lambda state: state.members.add(2),
        lambda state: state.queue.rotate(),
        lambda state: setattr(state.function, "__defaults__", (3,)),
        lambda state: setattr(state.function, "__code__", (lambda x=2: -x).__code__),
        lambda state: setattr(state.subclass, "__bases__", (Slotted,)),
        lambda state: setattr(state.module, "added", 1),
        lambda state: state.variable.set(1),
        lambda state: state.objects.fill(1),
    ],
)
def test_the_quick_comparison_misses_no_change(change):
    state = types.SimpleNamespace(
        first=[1, 2],
        second=[3],
        table={"a": 1},
        ordered=collections.defaultdict(int, a=1),
        members={1},
        queue=collections.deque([1, 2]),
        function=lambda x=2: x,
        subclass=type("Subclass", (type("Base", (Slotted,), {"__slots__": ()}),), {}),
        module=types.ModuleType("state"),
        variable=contextvars.ContextVar("variable"),
        objects=np.array([None]),
    )
    before = Snapshot(state)
    assert before.is_untouched()
    change(state)
    assert not before.is_untouched() and Snapshot(state) != before


def test_a_value_that_is_replaced_by_an_equal_one_is_no_change(compilations):
    scaler = Scaler()
    scaler.scale = float("2")
    interpreted = smalti.interpret(scaler)
    interpreted(X)
    compilations.clear()
    scaler.scale = float("2")
    np.testing.assert_array_equal(interpreted(X), 2 * X)
    assert not compilations
    scaler.scale = 3.0
    assert interpreted(X)[0, 0] == 3

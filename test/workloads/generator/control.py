"""Steps that hold other steps: loops, branches and trace markers, with vectors carried through them."""

import dataclasses
import math

from workloads.generator.building import kind, need
from workloads.generator.programs import Scratch


def _fitted(g, y, like):
    """Converts `y` to the type of `like`."""
    size, text = math.prod(like.shape), str(y) if y.dtype == like.dtype else f"{y}.astype({like.dtype})"
    if y.rank <= like.rank and all(a in (1, b) for a, b in zip(y.shape[::-1], like.shape[::-1], strict=False)):
        text = text if y.shape == like.shape else f"jnp.broadcast_to({text}, {like.shape})"
    else:
        copies = -(-size // math.prod(y.shape))
        need(copies <= 8)
        text = f"{text}.reshape((-1,))"
        text = f"{f'jnp.tile({text}, ({copies},))' if copies > 1 else text}[:{size}].reshape({like.shape})"
    return y if text == str(y) else g.add("reshape", text)


def _chain(g, x):
    y = x
    for _ in range(g.randint(1, 3)):
        y = g.grow(y)
    need(y != x)
    return _fitted(g, y, x)


def _carried(g, initial):
    """Returns a variable that stands for `initial` in a loop's body."""
    carry = dataclasses.replace(initial, name=g.name("c"))
    g.scope[carry.name] = g.scope[initial.name]
    g.visible.append(carry)
    return carry


def _condition(g, x):
    if g.counters and g.chance(0.5):
        return f"{g.choice(g.counters)} == {g.randrange(2)}"
    return f"jnp.max({x}.astype(f32)) > 2" if x.rank and g.chance(0.3) else f"n[{g.randrange(2)}] == 1"


@kind(3)
def for_loop(g, x):
    body, index, trips = g.name("b"), g.name("k"), g.choice([0, 1, 2, 3, 3, 3])
    other = g.operand(x.dtype, x.shape) if g.chance(0.3) else None
    with g.nested(index) as steps:
        first, second = _carried(g, x), other and _carried(g, other)
        last = _chain(g, first)
        inside = steps()
    bounds, unroll = (f"0, n[{trips}]", "") if g.chance(0.5) else (f"0, {trips}", ", unroll=True" * g.chance(0.2))
    if other is None:
        loop = f"lax.fori_loop({bounds}, {body}, {x}{unroll})"
        return [f"def {body}({index}, {first}):", inside, f"    return {last}", f"result = {loop}"]
    loop = f"lax.fori_loop({bounds}, {body}, ({x}, {other}){unroll})[{g.randrange(2)}]"
    head = [f"def {body}({index}, pair):", f"    {first}, {second} = pair"]
    return [*head, inside, f"    return {second}, {last}", f"result = {loop}"]


@kind(2)
def while_loop(g, x):
    body, index = g.name("b"), g.name("k")
    with g.nested(index) as steps:
        carry = _carried(g, x)
        last = _chain(g, carry)
        inside = steps()
    limit = g.add("smem", f"n[{g.choice([0, 2, 3, 3])}]")
    loop = f"lax.while_loop(lambda state: state[0] < {limit}, {body}, (n[0], {x}))[1]"
    head = [f"def {body}(state):", f"    {index}, {carry} = state"]
    return [*head, inside, f"    return {index} + 1, {last}", f"result = {loop}"]


@kind(3)
def branch(g, x):
    lines, names = [], []
    for _ in range(g.choice([1, 2, 2, 3])):
        names.append(g.name("b"))
        with g.nested() as steps:
            last = _chain(g, x)
            lines += [f"def {names[-1]}():", steps(), f"    return {last}"]
    if len(names) == 3:
        return [*lines, f"result = lax.switch({g.scalar(g.randrange(3))}, [{', '.join(names)}])"]
    return [*lines, f"result = lax.cond({_condition(g, x)}, {', '.join([*names, f'lambda: {x}'][:2])})"]


@kind(1)
def when(g, x):
    need(x.rank)
    ref = g.declare(Scratch(x.dtype, x.shape))
    head = [f"{ref}[...] = {x}", f"@pl.when({_condition(g, x)})", "def _():"]
    with g.nested() as steps:
        last = _chain(g, x)
        return [*head, steps(), f"    {ref}[...] = {last}", f"result = {ref}[...]"]


@kind(0.5)
def trace_marker(g, x):
    with g.nested() as steps:
        last = g.grow(x)
        return ["with jax.named_scope('marked'):", steps(), f"    result = {last}"]

"""The checks on values: undefined bits that have an effect, NaNs and false multiples."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from smalti.executor.arrays import NUMPY, Array, unsigned
from smalti.executor.buffers import Buffer
from smalti.executor.checked.shadows import (
    BLANK,
    SHADOW,
    Cause,
    Origins,
    Source,
    Tainted,
    ones,
    origins_of,
    plain,
    shadow_of,
    smear,
    spread,
)
from smalti.executor.checked.synchronization import SynchronizedMachine
from smalti.executor.errors import KernelError
from smalti.executor.kernel import GUARD, QUIRKY, attempt
from smalti.executor.machine import Memory, blend
from smalti.executor.meanings import control, memory
from smalti.executor.meanings.arithmetic import widen
from smalti.executor.meanings.indices import KINDS
from smalti.executor.meanings.matmuls import sums_in_f32
from smalti.executor.program import NO_QUIRKS, Op, is_float
from smalti.executor.refs import Ref, Region
from smalti.executor.windows import Index, Window

_LOADS, _STORES = {*memory.LOADS, *memory.VREG_LOADS}, {*memory.STORES, *memory.VREG_STORES}
_CARRIED = {"scf.for": 3, "scf.while": 0, "func.call": 0}
"""The first operand that an op only passes on."""
_HARMLESS = {"tpu.log", *control.IGNORED}
_DIVISIONS = {f"arith.{name}" for name in ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi")}


class Undefined(Exception):
    """Undefined bits have had an effect. `suspects` are where they may have come from."""

    def __init__(self, error: KernelError, suspects: Sequence[Source]) -> None:
        self.error, self.suspects = error, suspects


@dataclasses.dataclass
class _Shadows:
    """Stands in for the machine, so that a load's or a store's own effect moves the shadows."""

    memory: Memory
    accumulates: bool = False
    outside: Cause | None = None
    """Set if a read sticks out of its buffer."""
    follows: Callable[[Source], bool] = bool
    xp = SHADOW

    def read(self, op: Op, region: Region) -> Array:
        buffer, doubts = region.buffer, () if op.in_bounds else region.doubts()
        if doubts:
            cause = Cause("out-of-bounds", op, f"this reads past the end of {buffer.name} ({doubts[0]})", buffer)
            self.outside = cause if self.follows(cause) else None
        return region.read(SHADOW if self.outside else BLANK, self.memory[buffer], bool(doubts))

    def write(self, op: Op, region: Region, bits: Array, mask: Array = None) -> None:
        bits = bits | self.read(op, region) if self.accumulates else bits
        blend(SHADOW, region, self.memory[region.buffer], bits, mask, not op.in_bounds and bool(region.doubts()))


class ShadowingMachine(SynchronizedMachine):
    def __init__(self, *arguments: Any, nans: bool = False, only: Source | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.nans, self.only = nans, only
        self.shadows = Memory(self.fresh_shadow)
        self.origins: dict[Buffer, Origins] = collections.defaultdict(dict)
        self.causes: dict[Buffer, Cause] = {}
        """What else may have left undefined bits in each buffer, which no op has read yet."""
        self.spoilers: dict[Buffer, Op] = {}
        """The last op that put undefined bits in each buffer."""

    def share_arrays(self, first: Any) -> None:
        super().share_arrays(first)
        for buffer in (*self.kernel.operands, *self.kernel.results):
            self.shadows[buffer], self.origins[buffer] = first.shadows[buffer], first.origins[buffer]

    def kind_of(self, source: Source) -> str:
        if isinstance(source, Cause):
            return source.kind
        is_input = any(window.buffer is source and not window.is_output for window in self.kernel.windows)
        return "padding" if is_input or source in self.kernel.operands else "uninitialised"

    def follows(self, source: Source) -> bool:
        return self.only in (None, source) and not (self.waived and self.kind_of(source) in self.waived)

    def filling(self, buffer: Buffer) -> Callable[..., Array]:
        return ones if self.follows(buffer) else BLANK.poison_bits

    def fetch_ahead(self, window: Window, index: Index, when: Array) -> None:
        super().fetch_ahead(window, index, when)
        self.shadows[window.ahead] = self.fetched(window, index, self.shadows, self.filling(window.buffer))

    def enter(self, window: Window, index: Index, when: Array) -> None:
        super().enter(window, index, when)
        buffer = window.buffer
        if window.is_early:
            self.shadows[buffer] = self.shadows.pop(window.ahead)
        elif window.is_fetched:
            self.shadows[buffer] = self.fetched(window, index, self.shadows, self.filling(buffer))
        self.origins[buffer] = dict(self.origins[window.array]) if window.is_fetched else {}
        self.causes.pop(buffer, None)

    def fresh_shadow(self, buffer: Buffer) -> Array:
        if buffer in self.kernel.operands:
            return buffer.store(NUMPY, np.zeros(buffer.type.shape, unsigned(buffer.type.bits)), self.filling(buffer))
        return self.filling(buffer)(buffer.stored_shape, buffer.bits)

    def apply(self, ops: Sequence[Op]) -> None:
        values = self.values
        for op in ops:
            operands = [values[number] for number in op.operands]
            tainted = Tainted in map(type, operands)
            if op.name in _LOADS:
                result = self.load(op, operands)
            elif op.name in _STORES:
                self.store(op, operands)
            elif not tainted:
                result = attempt(op, NUMPY if op.pure else self, operands)
            else:
                result = self.apply_to_tainted(op, operands)
            if op.name in _DIVISIONS or op.name == "tpu.dynamic_gather":
                result = self.partial(op, plain(operands[1]), result)
            elif op.name in QUIRKY:
                result = self.compared_with_jax(op, operands, result)
            results = [result] if len(op.results) == 1 else result if op.results else ()
            for number, value in zip(op.results, results, strict=True):
                values[number] = value
            if self.nans and not op.blocks:
                self.look_for_nans(op, results)

    def partial(self, op: Op, x: Array, result: Any) -> Any:
        """The result of an op that has none for some values `x` of its second operand."""
        if op.name in _DIVISIONS:
            wrong, cause = x == 0, Cause("division-by-zero", op, "this divides an integer by zero", None)
        else:
            size, x = math.prod(op.operand_types[0].shape[axis] for axis in op["dimensions"]), widen(NUMPY, x)
            wrong = (x < 0) | (x >= size)
            what = f"this gathers index {x.flat[wrong.argmax()]} of {size}"
            cause = Cause("gather-out-of-range", op, what, None)
        return self.tainted(op, result, wrong, cause)

    def compared_with_jax(self, op: Op, operands: Sequence[Any], result: Any) -> Any:
        """Taints the elements of a result in which the chip differs from JAX."""
        is_matmul = op.name == "tpu.matmul"
        if "differs-from-jax" in self.waived or not (sums_in_f32(op) if is_matmul else op["kind"] in KINDS):
            return result
        ours, jaxs = (
            plain(result),
            attempt(dataclasses.replace(op, quirks=NO_QUIRKS), NUMPY, list(map(plain, operands))),
        )
        wrong = (ours != jaxs) & (shadow_of(result) == 0)
        what = (
            "this matmul, which is summed in f32,"
            if is_matmul
            else f"this {op['kind'].replace('_', '')} of equal values or NaNs"
        )
        what += f" gives {ours.flat[wrong.argmax()]} on a chip, where JAX gives {jaxs.flat[wrong.argmax()]}"
        return self.tainted(op, result, wrong, Cause("differs-from-jax", op, what, None))

    def tainted(self, op: Op, result: Any, wrong: Array, cause: Cause) -> Any:
        if not wrong.any() or not self.follows(cause):
            return result
        return Tainted(plain(result), shadow_of(result) | smear(wrong, op.type), origins_of([result]) | {cause: op})

    def apply_to_tainted(self, op: Op, operands: list[Any]) -> Any:
        if op.pure and not op.type.space:
            result = attempt(op, NUMPY, list(map(plain, operands)))
            return spread(op, operands, [result])[0] if len(op.results) == 1 else spread(op, operands, result)
        if op.name == GUARD:  # The access itself reports an index that is undefined.
            return None
        if op.name in _HARMLESS:
            return attempt(op, self, list(map(plain, operands)))
        self.must_be_defined(op, operands[: _CARRIED.get(op.name)])
        return attempt(op, self, operands)

    def must_be_defined(self, op: Op, values: Sequence[Any]) -> None:
        if origins := origins_of(values):
            use = "decides control flow" if op.blocks else f"is an index or an amount for '{op.name}'"
            raise Undefined(self.undefined(origins, use, op), list(origins))

    def decide(self, op: Op, condition: Any) -> bool:
        self.must_be_defined(op, [condition])
        return bool(condition)

    def block_index(self, window: Window, point: Index) -> Index:
        return list(map(plain, super().block_index(window, point)))

    def undefined(self, origins: Origins, effect: str, user: Op | None) -> KernelError:
        source, reader = next(iter(origins.items()))
        kind, notes = self.kind_of(source), [(user.location, "it has that effect here")] if user else []
        if isinstance(source, Cause):
            return self.fault(kind, f"{source.what}, which {effect}", reader.location, source.buffer, notes)
        what = "the padding" if kind == "padding" else "an uninitialised part"
        return self.fault(kind, f"this reads {what} of {source.name}, which {effect}", reader.location, source, notes)

    def origins_in(self, buffer: Buffer, reader: Op, outside: Cause | None = None) -> Origins:
        own = {
            source: reader for source in (outside, self.causes.get(buffer), buffer) if source and self.follows(source)
        }
        return {**self.origins[buffer], **own, **self.origins[buffer]}

    def load(self, op: Op, operands: list[Any]) -> Any:
        ref, given = operands[0], list(map(plain, operands))
        self.must_be_defined(op, operands[1 : 1 + len(ref.axes)])
        value = attempt(op, self, given)
        shadows = _Shadows(self.shadows, follows=self.follows)
        shadow = NUMPY.to_bits(op.rule(shadows, op, *given))
        for mask in operands[1 + len(ref.axes) :]:
            shadow = shadow | smear(mask.shadow, op.type) if type(mask) is Tainted else shadow
        if not shadow.any():
            return value
        origins = self.origins_in(ref.buffer, op, shadows.outside) | origins_of(operands)
        return Tainted(value, shadow.copy(), origins) if origins else value

    def store(self, op: Op, operands: list[Any]) -> None:
        (x, ref), given = operands[:2], list(map(plain, operands))
        self.must_be_defined(op, operands[2 : 2 + len(ref.axes)])
        attempt(op, self, given)
        shadow, type, buffer = shadow_of(x), op.operand_types[0], ref.buffer
        if isinstance(mask := operands[-1], Tainted):
            doubt = (mask.shadow != 0).reshape(*mask.shadow.shape, *[1] * (shadow.ndim - mask.shadow.ndim))
            shadow, given[-1] = shadow | smear(doubt, type), np.logical_or(mask.value, mask.shadow)
        origins = origins_of(operands)
        if op.get("add"):
            origins = self.origins_in(buffer, op) | origins if self.shadows[buffer].any() else origins
            op = dataclasses.replace(op, attributes=op.attributes | {"add": False, "was_add": True})
        op.rule(_Shadows(self.shadows, op.get("was_add")), op, NUMPY.from_bits(shadow, type.dtype), *given[1:])
        self.spoil(op, buffer, origins)

    def spoil(self, op: Op, buffer: Buffer, origins: Origins) -> None:
        if origins:
            self.origins[buffer].update(origins)
            self.spoilers[buffer] = op

    def transfer(
        self, op: Op, source: Ref, target: Ref, sent: Ref | None, received: Ref | None, peer: Any, clip: bool
    ) -> None:
        super().transfer(op, source, target, sent, received, peer, clip)
        shadows = _Shadows(self.shadows, follows=self.follows)
        shadow = shadows.read(op, source)
        origins = self.origins_in(source.buffer, op, shadows.outside) if shadow.any() else {}
        target.write(NUMPY, peer.shadows[target.buffer], shadow, clip)
        peer.spoil(op, target.buffer, origins)

    def release(self, buffer: Buffer) -> None:
        super().release(buffer)
        if buffer not in self.memory:
            self.shadows.pop(buffer, None)
            self.origins.pop(buffer, None)
            self.causes.pop(buffer, None)

    def look_for_nans(self, op: Op, results: Sequence[Any]) -> None:
        for x, type in zip(results, op.types, strict=True):
            if is_float(type.dtype) and not type.space and (nans := np.isnan(plain(x)) & (shadow_of(x) == 0)).any():
                buffer = self.values[op.operands[0]].buffer if op.name in _LOADS else None
                action = f"reads a NaN from {buffer.name}" if buffer else "makes a NaN"
                raise self.fault("nan", f"'{op.name}' {action}, at index {first_index(nans)}", op.location, buffer)

    def assume_multiple(self, op: Op, value: Array) -> None:
        if op["multiple"] and value % op["multiple"]:
            self.flag(self.fault("false-multiple", f"{value} is not a multiple of {op['multiple']}", op.location))


def first_index(flags: Array) -> list[int]:
    return [int(at) for at in np.unravel_index(np.argmax(flags != 0), flags.shape)]

"""Checks values: undefined bits that have an effect, NaNs, and false promises of multiples."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from smalti.executor.accesses import ALL_LOADS, ALL_STORES
from smalti.executor.arrays import NUMPY, Array, unsigned
from smalti.executor.blocks import BlockedOperand, Index
from smalti.executor.buffers import KernelBuffer
from smalti.executor.checked.options import CheckOptions
from smalti.executor.checked.propagation import propagate
from smalti.executor.checked.shadows import (
    BLANK,
    SHADOW,
    Cause,
    Origins,
    Shadowed,
    Source,
    Tainted,
    ones,
    origins_of,
    plain,
    shadow_of,
    whole_elements,
)
from smalti.executor.checked.synchronization import SynchronizedMachine
from smalti.executor.eager import CoreSetup
from smalti.executor.errors import KernelError
from smalti.executor.guards import GUARD
from smalti.executor.kernel import CHIP_SPECIFIC, apply_rule
from smalti.executor.machine import BufferContents, blend
from smalti.executor.program import NO_QUIRKS, DecodedOp, is_float
from smalti.executor.refs import MemoryRegion, RefView
from smalti.executor.semantics.arithmetic import widen
from smalti.executor.semantics.indices import KINDS
from smalti.executor.semantics.matmuls import sums_in_f32
from smalti.mosaic import Trait, ops_with, ops_with_any

_CONTROL_OPERANDS = {"scf.for": 3, "scf.while": 0, "func.call": 0}
"""How many operands control an op that passes the rest on to its regions. For any other op, they all do."""
_HARMLESS = ops_with_any(Trait.LOG, Trait.HINT)
_DIVISIONS = ops_with(Trait.INTEGER_DIVISION)
_KNOWN_EFFECTS = ops_with_any(Trait.SEMAPHORE, Trait.LOG, Trait.HINT, Trait.CONTROL_FLOW, Trait.VIEW)


class Undefined(Exception):
    """Raised when undefined bits have had an effect. `suspects` are the sources that they may have come from."""

    def __init__(self, error: KernelError, suspects: Sequence[Source]) -> None:
        self.error, self.suspects = error, suspects


@dataclasses.dataclass
class _ShadowMachine:
    """Stands in for the machine, so that the semantics of a load or a store move shadows in place of data."""

    memory: BufferContents
    accumulates: bool = False
    outside: Cause | None = None
    """Set if a read sticks out of its buffer."""
    follows: Callable[[Source], bool] = bool
    xp = SHADOW

    def read(self, op: DecodedOp, region: MemoryRegion) -> Array:
        buffer, unproven_ranges = region.buffer, () if op.in_bounds else region.unproven_ranges()
        if unproven_ranges:
            cause = Cause(
                "out-of-bounds", op, f"this reads past the end of {buffer.name} ({unproven_ranges[0]})", buffer
            )
            self.outside = cause if self.follows(cause) else None
        return region.read(SHADOW if self.outside else BLANK, self.memory[buffer], bool(unproven_ranges))

    def write(self, op: DecodedOp, region: MemoryRegion, bits: Array, mask: Array = None) -> None:
        bits = bits | self.read(op, region) if self.accumulates else bits
        blend(
            SHADOW, region, self.memory[region.buffer], bits, mask, not op.in_bounds and bool(region.unproven_ranges())
        )


class ShadowingMachine(SynchronizedMachine):
    """Keeps a shadow for each buffer and each tainted value, and fails when an undefined bit has an effect."""

    def __init__(self, setup: CoreSetup, options: CheckOptions) -> None:
        super().__init__(setup, options)
        self.nans, self.only = options.nans, options.only
        self.effect_origins: Origins | None = None
        """While a plugin's effect runs, the origins of the undefined bits that it has been given or has read."""
        self.shadows = BufferContents(self.fresh_shadow)
        self.origins: dict[KernelBuffer, Origins] = collections.defaultdict(dict)
        self.causes: dict[KernelBuffer, Cause] = {}
        """What else may have left undefined bits in each buffer, which no op has read yet."""
        self.tainting_ops: dict[KernelBuffer, DecodedOp] = {}
        """The last op that put undefined bits in each buffer."""

    def share(self, buffer: KernelBuffer, owner: Self) -> None:
        super().share(buffer, owner)
        self.shadows[buffer], self.origins[buffer] = owner.shadows[buffer], owner.origins[buffer]
        self.tainting_ops = owner.tainting_ops

    def kind_of(self, source: Source) -> str:
        """Returns the kind of fault that undefined bits from this source make."""
        if isinstance(source, Cause):
            return source.kind
        is_input = any(blocked.buffer is source and not blocked.is_output for blocked in self.kernel.blocked_operands)
        return "padding" if is_input or source in self.kernel.operands else "uninitialised"

    def follows(self, source: Source) -> bool:
        """Returns whether this run tracks the undefined bits from this source."""
        return self.only in (None, source) and not (self.waived and self.kind_of(source) in self.waived)

    def filling(self, buffer: KernelBuffer) -> Callable[..., Array]:
        """Returns the function that makes the shadow of a buffer's unwritten parts."""
        return ones if self.follows(buffer) else BLANK.poison_bits

    def prefetch_block(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        super().prefetch_block(blocked, index, when)
        self.shadows[blocked.ahead] = self.fetched(blocked, index, self.shadows, self.filling(blocked.buffer))

    def enter(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        super().enter(blocked, index, when)
        buffer = blocked.buffer
        if blocked.is_early:
            self.shadows[buffer] = self.shadows.pop(blocked.ahead)
        elif blocked.is_fetched:
            self.shadows[buffer] = self.fetched(blocked, index, self.shadows, self.filling(buffer))
        self.origins[buffer] = dict(self.origins[blocked.array]) if blocked.is_fetched else {}
        self.causes.pop(buffer, None)

    def fresh_shadow(self, buffer: KernelBuffer) -> Array:
        if buffer in self.kernel.operands:
            return buffer.store(NUMPY, np.zeros(buffer.type.shape, unsigned(buffer.type.bits)), self.filling(buffer))
        return self.filling(buffer)(buffer.stored_shape, buffer.bits)

    def apply(self, ops: Sequence[DecodedOp]) -> None:
        values = self.values
        for op in ops:
            operands = [values[number] for number in op.operands]
            tainted = Tainted in map(type, operands)
            if op.name in ALL_LOADS:
                result = self.load(op, operands)
            elif op.name in ALL_STORES:
                self.store(op, operands)
                continue
            elif not op.pure and _is_unknown_effect(op):
                result = self.apply_unknown_effect(op, operands)
            elif not tainted:
                result = apply_rule(op, NUMPY if op.pure else self, operands)
            else:
                result = self.apply_to_tainted(op, operands)
            if op.name in _DIVISIONS or op.name == "tpu.dynamic_gather":
                result = self.taint_invalid_results(op, plain(operands[1]), result)
            elif op.name in CHIP_SPECIFIC and op.pure:
                result = self.taint_differences_from_jax(op, operands, result)
            results = _as_list(op, result)
            for number, value in zip(op.results, results, strict=True):
                values[number] = value
            if self.nans and not op.blocks:
                self.look_for_nans(op, results)

    def taint_invalid_results(self, op: DecodedOp, x: Array, result: Shadowed) -> Shadowed:
        """Taints the results of a division by zero, or of a gather out of range. `x` is the second operand."""
        if op.name in _DIVISIONS:
            wrong, cause = x == 0, Cause("division-by-zero", op, "this divides an integer by zero", None)
        else:
            size, x = math.prod(op.operand_types[0].shape[axis] for axis in op["dimensions"]), widen(NUMPY, x)
            wrong = (x < 0) | (x >= size)
            what = f"this gathers index {x.flat[wrong.argmax()]} of {size}"
            cause = Cause("gather-out-of-range", op, what, None)
        return self.tainted(op, result, wrong, cause)

    def taint_differences_from_jax(self, op: DecodedOp, operands: Sequence[Shadowed], result: Shadowed) -> Shadowed:
        """Taints the elements of a result in which the chip differs from JAX."""
        is_matmul = op.name == "tpu.matmul"
        if "differs-from-jax" in self.waived or not (sums_in_f32(op) if is_matmul else op.get("kind") in KINDS):
            return result
        ours = plain(result)
        jaxs = apply_rule(dataclasses.replace(op, quirks=NO_QUIRKS), NUMPY, list(map(plain, operands)))
        wrong = (ours != jaxs) & (shadow_of(result) == 0)
        what = (
            "this matmul, which is summed in f32,"
            if is_matmul
            else f"this {op['kind'].replace('_', '')} of equal values or NaNs"
        )
        what += f" gives {ours.flat[wrong.argmax()]} on a chip, where JAX gives {jaxs.flat[wrong.argmax()]}"
        return self.tainted(op, result, wrong, Cause("differs-from-jax", op, what, None))

    def tainted(self, op: DecodedOp, result: Shadowed, wrong: Array, cause: Cause) -> Shadowed:
        """Returns the result with the `wrong` elements undefined too."""
        if not wrong.any() or not self.follows(cause):
            return result
        return Tainted(
            plain(result), shadow_of(result) | whole_elements(wrong, op.type), origins_of([result]) | {cause: op}
        )

    def apply_to_tainted(self, op: DecodedOp, operands: list[Shadowed]) -> Shadowed:
        """Runs an op that has a tainted operand, and is no load or store."""
        if op.pure and not op.type.space:
            result = apply_rule(op, NUMPY, list(map(plain, operands)))
            return propagate(op, operands, [result])[0] if len(op.results) == 1 else propagate(op, operands, result)
        if op.name == GUARD:  # The access itself reports an index that is undefined.
            return None
        if op.name in _HARMLESS:
            return apply_rule(op, self, list(map(plain, operands)))
        self.must_be_defined(op, operands[: _CONTROL_OPERANDS.get(op.name)])
        return apply_rule(op, self, operands)

    def apply_unknown_effect(self, op: DecodedOp, operands: list[Shadowed]) -> Shadowed:
        """Runs a plugin's effect on memory. After it sees an undefined bit, all that it writes or gives is
        undefined.
        """
        origins = self.effect_origins = origins_of(operands)
        try:
            result = apply_rule(op, self, list(map(plain, operands)))
        finally:
            self.effect_origins = None
        if not origins or not op.results:
            return result
        pairs = zip(_as_list(op, result), op.types, strict=True)
        results = [x if type.space else Tainted(x, ones(type.shape, type.bits), origins) for x, type in pairs]
        return results[0] if len(results) == 1 else results

    def read(self, op: DecodedOp, region: MemoryRegion) -> Array:
        bits = super().read(op, region)
        if self.effect_origins is not None and not region.buffer.is_semaphore:
            shadows = _ShadowMachine(self.shadows, follows=self.follows)
            if shadows.read(op, region).any():
                self.effect_origins.update(self.origins_in(region.buffer, op, shadows.outside))
        return bits

    def write(self, op: DecodedOp, region: MemoryRegion, bits: Array, mask: Array = None) -> None:
        super().write(op, region, bits, mask)
        if self.effect_origins is not None:
            filling = ones if self.effect_origins else BLANK.poison_bits
            _ShadowMachine(self.shadows).write(op, region, filling(region.shape, region.bits), mask)
            self.taint_buffer(op, region.buffer, self.effect_origins)

    def must_be_defined(self, op: DecodedOp, values: Sequence[Shadowed]) -> None:
        """Raises `Undefined` if any of these values, which control the op, is tainted."""
        if origins := origins_of(values):
            use = "decides control flow" if op.blocks else f"is an index or an amount for '{op.name}'"
            raise Undefined(self.undefined(origins, use, op), list(origins))

    def decide(self, op: DecodedOp, condition: Shadowed) -> bool:
        self.must_be_defined(op, [condition])
        return bool(condition)

    def block_index(self, blocked: BlockedOperand, point: Index) -> Index:
        return list(map(plain, super().block_index(blocked, point)))

    def undefined(self, origins: Origins, effect: str, user: DecodedOp | None) -> KernelError:
        """Returns the fault for undefined bits that have had an effect, at the op that first read them."""
        source, reader = next(iter(origins.items()))
        kind, notes = self.kind_of(source), [(user.location, "it has that effect here")] if user else []
        if isinstance(source, Cause):
            return self.fault(kind, f"{source.what}, which {effect}", reader.location, source.buffer, notes)
        what = "the padding" if kind == "padding" else "an uninitialised part"
        return self.fault(kind, f"this reads {what} of {source.name}, which {effect}", reader.location, source, notes)

    def origins_in(self, buffer: KernelBuffer, reader: DecodedOp, outside: Cause | None = None) -> Origins:
        """Returns the possible sources of undefined bits that `reader` has read from a buffer."""
        own = {
            source: reader for source in (outside, self.causes.get(buffer), buffer) if source and self.follows(source)
        }
        return {**self.origins[buffer], **own, **self.origins[buffer]}

    def load(self, op: DecodedOp, operands: list[Shadowed]) -> Shadowed:
        """Runs a load on the data, and again on the shadows."""
        given = list(map(plain, operands))
        ref = given[0]
        self.must_be_defined(op, operands[1 : 1 + len(ref.axes)])
        value = apply_rule(op, self, given)
        shadows = _ShadowMachine(self.shadows, follows=self.follows)
        shadow = NUMPY.to_bits(op.rule(shadows, op, *given))
        for mask in operands[1 + len(ref.axes) :]:
            shadow = shadow | whole_elements(mask.shadow, op.type) if type(mask) is Tainted else shadow
        if not shadow.any():
            return value
        origins = self.origins_in(ref.buffer, op, shadows.outside) | origins_of(operands)
        return Tainted(value, shadow.copy(), origins) if origins else value

    def store(self, op: DecodedOp, operands: list[Shadowed]) -> None:
        """Runs a store on the data, and again on the shadows."""
        given = list(map(plain, operands))
        x, ref = operands[0], given[1]
        self.must_be_defined(op, operands[2 : 2 + len(ref.axes)])
        apply_rule(op, self, given)
        shadow, type, buffer = shadow_of(x), op.operand_types[0], ref.buffer
        if isinstance(mask := operands[-1], Tainted):
            # An element whose mask is undefined may or may not be stored, so it becomes undefined.
            unsure = (mask.shadow != 0).reshape(*mask.shadow.shape, *[1] * (shadow.ndim - mask.shadow.ndim))
            shadow = shadow | whole_elements(unsure, type)
            given[-1] = np.logical_or(mask.value, mask.shadow)
        origins = origins_of(operands)
        if op.get("add"):
            origins = self.origins_in(buffer, op) | origins if self.shadows[buffer].any() else origins
            op = dataclasses.replace(op, attributes=op.attributes | {"add": False, "was_add": True})
        op.rule(_ShadowMachine(self.shadows, op.get("was_add")), op, NUMPY.from_bits(shadow, type.dtype), *given[1:])
        self.taint_buffer(op, buffer, origins)

    def taint_buffer(self, op: DecodedOp, buffer: KernelBuffer, origins: Origins) -> None:
        """Records that an op has put undefined bits from these origins in a buffer."""
        if origins:
            self.origins[buffer].update(origins)
            self.tainting_ops[buffer] = op

    def transfer(
        self,
        op: DecodedOp,
        source: MemoryRegion,
        target: MemoryRegion,
        sent: RefView | None,
        received: RefView | None,
        peer: Self,
        clip: bool,
    ) -> None:
        super().transfer(op, source, target, sent, received, peer, clip)
        shadows = _ShadowMachine(self.shadows, follows=self.follows)
        shadow = shadows.read(op, source)
        origins = self.origins_in(source.buffer, op, shadows.outside) if shadow.any() else {}
        if op.get("add"):
            old = target.read(BLANK, peer.shadows[target.buffer], clip)
            origins |= peer.origins_in(target.buffer, op) if old.any() else {}
            shadow = whole_elements(shadow | old, dataclasses.replace(op.operand_types[0], shape=old.shape))
        target.write(NUMPY, peer.shadows[target.buffer], shadow, clip)
        peer.taint_buffer(op, target.buffer, origins)

    def release(self, buffer: KernelBuffer) -> None:
        super().release(buffer)
        if buffer not in self.memory:
            self.shadows.pop(buffer, None)
            self.origins.pop(buffer, None)
            self.causes.pop(buffer, None)

    def look_for_nans(self, op: DecodedOp, results: Sequence[Shadowed]) -> None:
        """Fails if a defined element of one of the op's results is a NaN."""
        for x, type in zip(results, op.types, strict=True):
            if is_float(type.dtype) and not type.space and (nans := np.isnan(plain(x)) & (shadow_of(x) == 0)).any():
                buffer = self.values[op.operands[0]].buffer if op.name in ALL_LOADS else None
                action = f"reads a NaN from {buffer.name}" if buffer else "makes a NaN"
                raise self.fault("nan", f"'{op.name}' {action}, at index {first_index(nans)}", op.location, buffer)

    def assume_multiple(self, op: DecodedOp, value: Array) -> None:
        if op["multiple"] and value % op["multiple"]:
            self.flag(self.fault("false-multiple", f"{value} is not a multiple of {op['multiple']}", op.location))


def _as_list(op: DecodedOp, returned: Array) -> Sequence[Shadowed]:
    """Returns what an op's rule returned as one value for each result."""
    if len(op.results) == 1:
        return [returned]
    return returned if op.results else []


def _is_unknown_effect(op: DecodedOp) -> bool:
    """Returns whether an op that is not pure, and no load or store, takes a memref and has no trait that says why."""
    return op.name not in _KNOWN_EFFECTS and not op.blocks and any(type.space for type in op.operand_types)


def first_index(flags: Array) -> list[int]:
    """Returns the index of the first element that is not zero."""
    return [int(at) for at in np.unravel_index(np.argmax(flags != 0), flags.shape)]

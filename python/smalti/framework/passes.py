"""The base classes of passes."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import ClassVar, dataclass_transform

from jaxlib.mlir import ir

from smalti.framework import registry
from smalti.framework.options import format_value
from smalti.framework.syntax import format_element
from smalti.targets import DEFAULT_TARGET, TARGETS, Target, get_target

MODULE = "builtin.module"


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True)
class Pass:
    """A subclass is a frozen dataclass whose fields are its options. Giving it a `name` registers it.

    It runs on each op called `anchor`, with that op's context and location entered. `__post_init__` may refuse
    options by raising ValueError.
    """

    name: ClassVar[str]
    anchor: ClassVar[str] = MODULE

    def __init_subclass__(cls) -> None:
        summary = inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]
        if inspect.get_annotations(cls) or len(cls.__bases__) > 1:  # Making a dataclass is slow enough to skip.
            dataclasses.dataclass(frozen=True, kw_only=True, repr=False)(cls)
        if "name" in vars(cls):
            registry.register(cls.name, registry.Entry("pass", summary, cls))

    def __post_init__(self) -> None:
        pass

    def run(self, op: ir.Operation) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define run(self, op)")

    def _resume(self, op: ir.Operation, analysis: object) -> object:
        """What a pipeline calls. The result is the next step's `analysis`, if nothing can have changed the op since."""
        self.run(op)
        return None

    def __repr__(self) -> str:
        options = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self))
        return f"{type(self).__qualname__}({', '.join(options)})"

    def __str__(self) -> str:
        """The pass as a pipeline spells it, without the options that have their default."""
        changed = [field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        options = {field.name.replace("_", "-"): format_value(getattr(self, field.name)) for field in changed}
        return format_element(self.name, options)


class TargetPass(Pass):
    """A pass that compiles for a chip, given by its name or by Mosaic's three options."""

    target: str | None = None
    hardware_generation: int | None = None
    sublane_count: int | None = None
    lane_count: int | None = None

    def __post_init__(self) -> None:
        _ = self.chip

    @functools.cached_property
    def chip(self) -> Target:
        generation = self.hardware_generation
        if self.target is None and generation is not None:
            chips = [chip for chip in TARGETS.values() if chip.generation == generation]
            if not chips:
                raise ValueError(f"no target has hardware-generation={generation}; there are {', '.join(TARGETS)}")
            chip = chips[0]
        else:
            chip = get_target(DEFAULT_TARGET if self.target is None else self.target)
        if generation not in (None, chip.generation):
            raise ValueError(f"{chip.name} is of generation {chip.generation}, but hardware-generation={generation}")
        for option, count in (("sublane-count", self.sublane_count), ("lane-count", self.lane_count)):
            if count is not None and (count.bit_count() != 1 or not 1 <= count <= 1024):
                raise ValueError(f"{option} must be a power of two up to 1024, not {count}")
        sublanes, lanes = self.sublane_count or chip.sublanes, self.lane_count or chip.lanes
        return dataclasses.replace(chip, sublanes=sublanes, lanes=lanes)


def walk(op: "ir.Operation | ir.OpView | ir.Module") -> Iterator[ir.Operation]:
    """The op and all ops inside it, outer ones first, as they are now. The caller may insert and erase as it goes."""
    ops = []

    def add(inner: ir.Operation) -> ir.WalkResult:
        ops.append(inner)
        return ir.WalkResult.ADVANCE

    op.operation.walk(add, ir.WalkOrder.PRE_ORDER)
    return _holding(op, ops)


def _holding(root: object, ops: list[ir.Operation]) -> Iterator[ir.Operation]:
    """Inner ops do not keep their module alive, and the caller's may be a temporary."""
    yield from ops

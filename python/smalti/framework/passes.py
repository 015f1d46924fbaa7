"""The base classes of passes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import ClassVar, Self, TypeVar, dataclass_transform

from jaxlib.mlir import ir

from smalti.framework import analyses, registry
from smalti.framework.options import format_value
from smalti.framework.syntax import format_element
from smalti.targets import DEFAULT_TARGET, TARGETS, System, Target, get_target

MODULE = "builtin.module"
Result = TypeVar("Result")


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True)
class Pass:
    """The base class of passes. A subclass is a frozen dataclass whose fields are its options.

    Giving it a `name` registers it. It runs on each op called `anchor`, with that op's context and location entered.
    `__post_init__` may reject options by raising ValueError. `preserves` lists the analyses that still hold after it,
    or is "all"; a subclass does not inherit that.
    """

    name: ClassVar[str]
    anchor: ClassVar[str] = MODULE
    preserves: ClassVar[analyses.Preserved] = ()

    def __init_subclass__(cls) -> None:
        summary = inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]
        has_options = any("ClassVar" not in str(hint) for hint in inspect.get_annotations(cls).values())
        if has_options or len(cls.__bases__) > 1:  # Making a dataclass is slow enough to skip.
            dataclasses.dataclass(frozen=True, kw_only=True, repr=False)(cls)
        if "name" in vars(cls):
            registry.register(cls.name, registry.Entry("pass", summary, cls))
        elif not hasattr(cls, "name") or cls.name in (base.__name__ for base in cls.__mro__):
            cls.name = cls.__name__  # For diagnostics. Such a pass runs only as an object.

    def __post_init__(self) -> None:
        pass

    def run(self, op: ir.Operation) -> None:
        """Transforms one op in place. Raises PassError to fail."""
        raise NotImplementedError(f"{type(self).__name__} does not define run(self, op)")

    def analysis(self, compute: Callable[..., Result], op: ir.Operation, *arguments: Hashable) -> Result:
        """Returns `compute(op, *arguments)`, which is cached until a pass does not preserve `compute`."""
        return analyses.analysis_for(self, compute, op, *arguments)

    def for_target(self, target: Target) -> Self:
        """Returns the pass as it runs in a pipeline for this chip. Raises ValueError if it names another chip."""
        return self

    def __repr__(self) -> str:
        options = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self))
        return f"{type(self).__qualname__}({', '.join(options)})"

    def __str__(self) -> str:
        """Spells the pass as in a pipeline, without the options that have their default."""
        changed = [field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        options = {field.name.replace("_", "-"): format_value(getattr(self, field.name)) for field in changed}
        return format_element(self.name, options)


class TargetPass(Pass):
    """A pass that compiles for a chip, given by its name, as a `Target`, or by Mosaic's three options."""

    target: str | Target | System | None = None
    hardware_generation: int | None = None
    sublane_count: int | None = None
    lane_count: int | None = None

    def __post_init__(self) -> None:
        _ = self.chip

    @functools.cached_property
    def chip(self) -> Target:
        """The chip that the options describe."""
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
        is_usual = (sublanes, lanes) == (chip.sublanes, chip.lanes)
        return chip if is_usual else dataclasses.replace(chip, sublanes=sublanes, lanes=lanes)

    def for_target(self, target: Target) -> Self:
        if self.target is not None and (named := get_target(self.target).name) != target.name:
            raise ValueError(f"the target is {target.name}, but the pipeline's {self.name} is for {named}")
        return dataclasses.replace(self, target=target)

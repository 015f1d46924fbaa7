"""Describes what a `tpu_custom_call` adds to its kernel, for the passes that need to know."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from jaxlib.mlir import ir

from smalti.framework import PassError, Pipeline, Step, TargetPass
from smalti.mosaic.custom_call import StoredKernel, kernel_calls, kernel_in, write_kernel
from smalti.targets import Target
from smalti.targets.flags import with_flags

_BODY = "backend_config"

Shape = tuple[int | None, ...]
"""The sizes of an array. A symbolic one is None."""


class CallSite(NamedTuple):
    """The facts about a kernel's call that its module does not hold.

    Attributes:
        operands, results: The shapes of the call's arrays, or None if they are not known.
        aliases: Pairs of an operand's index and the index of the result that shares its memory.
        vmem_limit_bytes: The call's own limit, if it sets one.
    """

    operands: tuple[Shape, ...] | None = None
    results: tuple[Shape, ...] | None = None
    aliases: tuple[tuple[int, int], ...] = ()
    vmem_limit_bytes: int | None = None

    @classmethod
    def of(cls, kernel: StoredKernel) -> Self:
        """Reads a stored kernel's call."""
        call = kernel.call
        site = cls.of_types(*([value.type for value in values] for values in (call.operands, call.results)))
        aliases = tuple(map(_alias, call.attributes.get("output_operand_aliases", ())))
        return site._replace(aliases=aliases, vmem_limit_bytes=kernel.vmem_limit_bytes)

    @classmethod
    def of_types(cls, operands: Sequence[ir.Type] | None, results: Sequence[ir.Type] | None) -> Self:
        """Describes a call by the types of its arrays alone, if they are known."""
        return cls() if operands is None or results is None else cls(_shapes(operands), _shapes(results))

    @property
    def signature(self) -> str | None:
        """The call's type as text, in which every element is an i32."""
        if self.operands is None or self.results is None:
            return None
        return f"({', '.join(map(_tensor, self.operands))}) -> ({', '.join(map(_tensor, self.results))})"


class CallPass(TargetPass):
    """A pass on kernels that needs their calls. A subclass defines `run_on_kernel`.

    On a StableHLO program it runs on each kernel in turn. For a lone kernel the options describe the call, and smalti
    fills them in wherever it runs a pipeline on the kernel of a `pallas_call`.
    """

    signature: str | None = None
    """The type of a lone kernel's call, such as "(tensor<4096xf32>) -> tensor<4096xf32>"."""
    aliases: tuple[str, ...] = ()
    """The operands that share memory with a result, each as OPERAND:RESULT."""
    vmem_limit_bytes: int | None = None
    """A lone kernel's limit, if it is not the chip's default."""

    def __post_init__(self) -> None:
        TargetPass.__post_init__(self)
        if wrong := [alias for alias in self.aliases if not re.fullmatch(r"[0-9]+:[0-9]+", alias)]:
            raise ValueError(f"an alias is written as OPERAND:RESULT, such as 1:0, not as '{wrong[0]}'")

    def run_on_kernel(self, module: ir.Operation, site: CallSite, chip: Target) -> bool:
        """Transforms one kernel in place, and returns whether it changed. `chip` has the kernel's own flags."""
        raise NotImplementedError(f"{type(self).__name__} does not define run_on_kernel(self, module, site, chip)")

    def run(self, op: ir.Operation) -> None:
        calls = kernel_calls(op)
        done: dict[tuple[ir.Attribute, CallSite], ir.Attribute] = {}  # A model's layers often share a kernel.
        for kernel in map(kernel_in, calls):
            key = kernel.call.attributes[_BODY], (site := CallSite.of(kernel))
            if key in done:
                kernel.call.attributes[_BODY] = done[key]
            elif self.run_on_kernel(kernel.module.operation, site, with_flags(self.chip, kernel.flags)):
                write_kernel(kernel)
            done[key] = kernel.call.attributes[_BODY]
        if not calls:
            self.run_on_kernel(op, self._site(op), self.chip)

    def _site(self, module: ir.Operation) -> CallSite:
        pairs = (alias.split(":") for alias in self.aliases)
        aliases = tuple((int(operand), int(result)) for operand, result in pairs)
        if self.signature is None:
            return CallSite(None, None, aliases, self.vmem_limit_bytes)
        try:
            signature = ir.FunctionType(ir.Type.parse(self.signature))
            return CallSite(_shapes(signature.inputs), _shapes(signature.results), aliases, self.vmem_limit_bytes)
        except (ir.MLIRError, ValueError):
            message = f"the signature must be a function type over tensors, not '{self.signature}'"
            raise PassError(module, message) from None


def for_call(pipeline: Pipeline, site: CallSite) -> Pipeline:
    """Returns the pipeline with each `CallPass` set to this call."""

    def bound(step: Step) -> Step:
        if not isinstance(step.action, CallPass):
            return step
        aliases = tuple(f"{operand}:{result}" for operand, result in site.aliases)
        action = dataclasses.replace(
            step.action, signature=site.signature, aliases=aliases, vmem_limit_bytes=site.vmem_limit_bytes
        )
        return Step(action, step.nesting)

    return Pipeline(tuple(map(bound, pipeline.steps)))


def _shapes(types: Sequence[ir.Type]) -> tuple[Shape, ...]:
    shapes = (getattr(kind, "shape", ()) for kind in types)  # A token has none.
    return tuple(tuple(size if size >= 0 else None for size in shape) for shape in shapes)


def _tensor(shape: Shape) -> str:
    return f"tensor<{''.join('?x' if size is None else f'{size}x' for size in shape)}i32>"


def _alias(attribute: ir.Attribute) -> tuple[int, int]:
    """Reads a `#stablehlo.output_operand_alias`. A call with one result lists no index for it."""
    numbers = dict(re.findall(r"(output_tuple_indices|operand_index) = \[?(\d+)", str(attribute)))
    return int(numbers["operand_index"]), int(numbers.get("output_tuple_indices", 0))

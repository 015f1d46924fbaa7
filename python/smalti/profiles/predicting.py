"""Predicts the cost of a profile's ops from the HLO in the profile: a whole module, or else each op's own line."""

import collections
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxlib import xla_client
from jaxlib.mlir import ir

from smalti.cost import Cost, CostWarning, Estimate
from smalti.framework import CompileError, parse_module
from smalti.framework.hlo.text import Instruction
from smalti.frontend.estimate import estimate
from smalti.profiles.lone_ops import Unpredictable, is_only_overhead, module_text, standalone
from smalti.profiles.records import ProfiledModule, ProfiledOp
from smalti.targets import System


def quiet_estimate(program: object, /, *args: object, **kwargs: object) -> Estimate:
    """Returns `estimate(...)` without its warnings, whose contents are in the result too."""
    with warnings.catch_warnings(action="ignore", category=CostWarning):
        return estimate(program, *args, **kwargs)  # type: ignore[arg-type]


class _Source(NamedTuple):
    """A module, and the name of the instruction in it that stands for each op."""

    module: ir.Module
    names: Mapping[ProfiledOp, str]


class OpPredictor:
    """Reads the HLO of some ops once, and predicts their costs on any variant of one chip.

    Attributes:
        costs: The cost of one call of each op that has a prediction, on the system that it was made with.
        unpredicted: The reason for each other op.
        notes: What the predictions rest on.
    """

    def __init__(self, ops: Sequence[ProfiledOp], modules: Mapping[str, ProfiledModule], system: System) -> None:
        self.costs: dict[ProfiledOp, Cost] = {}
        self.unpredicted: dict[ProfiledOp, str] = {}
        self.notes: list[str] = []
        self._system = system
        self._sources: list[_Source] = []
        by_module = collections.defaultdict[str, list[ProfiledOp]](list)
        for op in ops:
            by_module[op.module].append(op)
        for name, own in by_module.items():
            if name in modules and (proto := modules[name].proto):
                self._read_module(name, proto, own)
            self._read_lines([op for op in own if op not in self.costs])

    def predict(self, system: System) -> dict[ProfiledOp, Cost]:
        """Returns `costs` for another system."""
        if system == self._system:
            return self.costs
        return {
            op: cost for each in self._sources for op, cost in _costs(each, quiet_estimate(each.module, target=system))
        }

    def _read_module(self, name: str, proto: bytes, ops: Sequence[ProfiledOp]) -> None:
        try:
            module = parse_module(xla_client.XlaComputation(proto).as_hlo_text(), name=name)
            result = quiet_estimate(module, target=self._system)
        except (CompileError, RuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            self.notes.append(f"the ops of {name} are predicted one by one, since its HLO cannot be costed: {reason}")
            return
        # Any other op that is missing is in a branch that the estimate does not take.
        names = {op: op.name for op in ops if op.name in result.instructions or is_only_overhead(op)}
        self._add(_Source(module, names), result)

    def _read_lines(self, ops: Sequence[ProfiledOp]) -> None:
        alike: dict[str, tuple[Instruction, list[ProfiledOp]]] = {}
        for op in ops:
            try:
                line = standalone(op)
                alike.setdefault(f"{line} {line.operand_shapes}", (line, []))[1].append(op)
            except Unpredictable as error:
                self.unpredicted[op] = str(error)
        if alike:
            self._read_together(list(alike.values()))

    def _read_together(self, lines: Sequence[tuple[Instruction, list[ProfiledOp]]]) -> None:
        """Costs lines as one module. If that fails, it costs each half, so that one line cannot spoil the rest."""
        try:
            module = parse_module(module_text([line for line, _ in lines]))
            result = quiet_estimate(module, target=self._system)
        except (CompileError, ValueError):
            if len(lines) > 1:
                self._read_together(lines[: len(lines) // 2])
                self._read_together(lines[len(lines) // 2 :])
            else:
                line, ops = lines[0]
                self.unpredicted |= dict.fromkeys(ops, f"{line.opcode} ops that cannot be costed outside their module")
            return
        self._add(_Source(module, {op: f"op.{at}" for at, (_, ops) in enumerate(lines) for op in ops}), result)
        if any(line.target == "smalti.fusion" for line, _ in lines):
            self.notes.append("a fusion whose body is not in the profile is predicted from its arrays and XLA's counts")

    def _add(self, source: _Source, result: Estimate) -> None:
        self._sources.append(source)
        self.costs.update(_costs(source, result))
        self.notes += [unknown.message for unknown in result.unknowns if unknown.kind != "trip count"]


def _costs(source: _Source, result: Estimate) -> Iterator[tuple[ProfiledOp, Cost]]:
    """Yields each op with its cost. An estimate leaves out the instructions that are free."""
    return ((op, result.instructions.get(name, Cost())) for op, name in source.names.items())

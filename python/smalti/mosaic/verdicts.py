"""Holds what `check-mosaic` finds, as plain values."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Self

from jaxlib.mlir import ir

from smalti.framework.locations import printable, source_text

_ATTRIBUTE = "smalti.verdict"
VERSION = 1


class PortabilityWarning(UserWarning):
    """A kernel runs in the executor, but a TPU's compiler would reject it."""


class PortabilityError(Exception):
    """Raised in place of `PortabilityWarning` under the strict option."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One reason why a TPU's compiler rejects a kernel, or may.

    Attributes:
        severity: "error" if it is certain, and otherwise "risk".
        kind: The name of the limit, such as "reshape" or "vmem".
        op: The op at fault, if it is one op.
        evidence: How the limit is known.
        is_mended: Whether `legalize-mosaic`, and so the hook, rewrites it.
    """

    severity: str
    kind: str
    reason: str
    evidence: str
    advice: str
    is_mended: bool = False
    kernel: str = ""
    op: str = ""
    file: str = ""
    line: int = 0

    @property
    def remedy(self) -> str:
        """What the user can do about it."""
        if self.is_mended:
            return f"compile under smalti.hook, where legalize-mosaic fixes it; or {self.advice}"
        return f"{self.advice}; legalize-mosaic cannot fix it"

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else self.kernel or "<unknown>"
        quoted = [text.strip()[:200] for text in source_text(self.file)[self.line - 1 : self.line]]
        details = [*quoted, f"evidence: {self.evidence}", f"to do: {self.remedy}"]
        return printable("\n    ".join([f"{place}: {self.severity}: {self.reason} [{self.kind}]", *details]))


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether a TPU's compiler will accept a program's kernels. `kernels` has their names.

    `is_checked` is false for a chip that no evidence is from, whose verdicts rest on those of other chips.
    """

    target: str
    kernels: tuple[str, ...] = ()
    errors: tuple[Finding, ...] = ()
    risks: tuple[Finding, ...] = ()
    is_checked: bool = True

    @classmethod
    def of(cls, target: str, kernels: Iterable[str], findings: Iterable[Finding], is_checked: bool = True) -> Self:
        """Returns the verdict for these findings, without repeats."""
        distinct = dict.fromkeys(findings)
        errors, risks = (tuple(one for one in distinct if one.severity == kind) for kind in ("error", "risk"))
        return cls(target, tuple(kernels), errors, risks, is_checked)

    @property
    def ok(self) -> bool:
        return not (self.errors or self.risks)

    def remaining_errors(self, is_legalized: bool) -> list[Finding]:
        """Returns the errors that remain with `legalize-mosaic`, or without it."""
        return [error for error in self.errors if not (is_legalized and error.is_mended)]

    @property
    def summary(self) -> str:
        """One line, such as "1 risk, which legalize-mosaic cannot fix"."""
        return self._outcome() + ("" if self.is_checked else " (no evidence from this chip)")

    def _outcome(self) -> str:
        if self.ok:
            return "inside the portable subset" if self.kernels else "there is no kernel"
        groups = ("error", len(self.errors)), ("risk", len(self.risks))
        counts = " and ".join(f"{count} {word if count == 1 else word + 's'}" for word, count in groups if count)
        fixed = sum(finding.is_mended for finding in (*self.errors, *self.risks))
        if fixed == 0:
            return f"{counts}, which legalize-mosaic cannot fix"
        if fixed == len(self.errors) + len(self.risks):
            return f"{counts}, which legalize-mosaic fixes"
        return f"{counts}, of which legalize-mosaic fixes {fixed}"

    def to_json(self) -> dict[str, object]:
        findings = {name: list(map(dataclasses.asdict, getattr(self, name))) for name in ("errors", "risks")}
        outcome = {"ok": self.ok, "is_checked": self.is_checked}
        return {"target": self.target, **outcome, "kernels": list(self.kernels), **findings}

    def __str__(self) -> str:
        return "\n".join([*map(str, (*self.errors, *self.risks)), f"{self.target}: {self.summary}"])


def write_verdict(module: ir.Operation, verdict: Verdict) -> None:
    """Stores the verdict on the module as JSON."""
    module.attributes[_ATTRIBUTE] = ir.StringAttr.get(json.dumps({"version": VERSION} | verdict.to_json()))


def take_verdict(module: "ir.Module | ir.Operation") -> Verdict:
    """Removes from the module, and returns, the verdict that `check-mosaic{annotate=true}` wrote."""
    stored = json.loads(module.operation.attributes[_ATTRIBUTE].value)
    del module.operation.attributes[_ATTRIBUTE]
    findings = (Finding(**fields) for fields in (*stored["errors"], *stored["risks"]))
    return Verdict.of(stored["target"], stored["kernels"], findings, stored.get("is_checked", True))

"""Ready-made instrumentation: IR dumps, timing and statistics."""

import collections
import dataclasses
import re
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

from jaxlib.mlir import ir

from smalti.framework.diagnostics import PassError, counted
from smalti.framework.running import Instrumentation, Step
from smalti.framework.walking import walk


@dataclasses.dataclass
class PrintIR(Instrumentation):
    """Prints the module around passes: to stderr, or to a numbered file for each dump under `folder`.

    `before` and `after` are the names of passes, or True for all of them.
    """

    preserves = "all"

    before: Collection[str] | bool = False
    after: Collection[str] | bool = True
    only_on_change: bool = False
    on_failure: bool = True
    folder: Path | None = None
    render: Callable[[ir.Operation], str] = str
    _previous: str = dataclasses.field(default="", init=False)
    _count: int = dataclasses.field(default=0, init=False)

    def before_pass(self, step: Step, module: ir.Operation) -> None:
        if _selects(self.before, step):
            self._dump(f"Before {step.name}", f"before_{step.name}", module)
        if self.only_on_change and _selects(self.after, step):
            self._previous = str(module)

    def after_pass(self, step: Step, module: ir.Operation) -> None:
        if _selects(self.after, step) and not (self.only_on_change and str(module) == self._previous):
            self._dump(f"After {step.name}", step.name, module)

    def after_pass_failed(self, step: Step, module: ir.Operation) -> None:
        if self.on_failure or _selects(self.after, step):
            self._dump(f"After {step.name} Failed", f"{step.name}_failed", module)

    def _dump(self, title: str, stem: str, module: ir.Operation) -> None:
        text = f"// -----// IR Dump {title} //----- //\n{self.render(module)}\n"
        if self.folder is None:
            sys.stderr.write(text)
            return
        symbol = module.attributes["sym_name"].value if "sym_name" in module.attributes else "no-symbol-name"
        file = self.folder / ("builtin_module_" + re.sub(r"[^\w-]", "_", symbol)[:60]) / f"{self._count}_{stem}.mlir"
        self._count += 1
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")
        except OSError as error:
            raise PassError(module, f"cannot write {file}: {error.strerror}") from None


class Timing(Instrumentation):
    """Adds up the wall time of each pass, with the verification after it. Put it last, so that it times no dumps."""

    preserves = "all"

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._start = 0.0

    def before_pass(self, step: Step, module: ir.Operation) -> None:
        self._start = time.perf_counter()

    def after_pass(self, step: Step, module: ir.Operation) -> None:
        self.seconds[step.name] = self.seconds.get(step.name, 0.0) + time.perf_counter() - self._start

    after_pass_failed = after_pass

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        rows = [
            f"  {seconds:8.4f} ({seconds / (total or 1):6.1%})  {name}"
            for name, seconds in [*self.seconds.items(), ("Total", total)]
        ]
        heading = f"  Total Execution Time: {total:.4f} seconds\n\n  ----Wall Time----  ----Name----"
        return "\n".join([_banner("Execution time report"), heading, *rows])


class Statistics(Instrumentation):
    """Records what each pass counted, and the number of ops before and after it. Repeated passes are summed."""

    preserves = "all"

    def __init__(self) -> None:
        self.counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)

    def before_pass(self, step: Step, module: ir.Operation) -> None:
        self.counts[step.name]["ops before"] += sum(1 for _ in walk(module))

    def after_pass(self, step: Step, module: ir.Operation) -> None:
        self.counts[step.name].update({"ops after": sum(1 for _ in walk(module))} | counted())

    def __str__(self) -> str:
        lines = [_banner("Pass statistics report")]
        for name, counts in self.counts.items():
            width = len(str(max(counts.values())))
            lines += [name, *(f"  (S) {number:{width}} {statistic}" for statistic, number in counts.items())]
        return "\n".join(lines)


def _banner(title: str) -> str:
    rule = f"==={'-' * 73}==="
    return "\n".join([rule, f"... {title} ...".center(79).rstrip(), rule])


def _selects(names: Collection[str] | bool, step: Step) -> bool:
    return names if isinstance(names, bool) else step.name in names

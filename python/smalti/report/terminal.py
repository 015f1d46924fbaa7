"""A report for the terminal: the verdict, then the dearest lines. Targets stand side by side."""

import collections
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from smalti.cost import Cost, Estimate, KernelCost, LineCost, wording
from smalti.cost.wording import duration, percent, place, ratio
from smalti.framework.locations import printable
from smalti.report.lowering import Lowering
from smalti.report.records import Report

_KERNELS_IN_DETAIL = 3
_FINDINGS = 5
_BAR_WIDTH = 10
_WIDTH_OF_FILES = 160

Item = TypeVar("Item")


def show(*parts: RenderableType) -> None:
    """Prints each part. In a pipe or a file, lines are long and do not end in blanks."""
    console = Console()
    if console.is_terminal or console.is_jupyter:
        console.print(Group(*parts))
        return
    console.width = console.width if "COLUMNS" in os.environ else _WIDTH_OF_FILES
    with console.capture() as capture:
        console.print(Group(*parts))
    encoding = console.encoding
    print(
        *(line.rstrip().encode(encoding, "replace").decode(encoding) for line in capture.get().splitlines()), sep="\n"
    )


def text(words: object, style: str = "") -> Text:
    """Users' words as they are: neither rich's markup nor the terminal's control sequences act in them."""
    return Text(printable(str(words)).replace("\n", " "), style)


def table(*columns: Column | str, title: bool = True) -> Table:
    return Table(*columns, box=None, pad_edge=False, show_header=title, header_style="dim")


def figure(heading: str) -> Column:
    return Column(Text("\n").join(map(text, heading.split("\n"))), justify="right", no_wrap=True)


def render(report: Report, lines: int) -> RenderableType:
    estimates = {estimate.target: estimate for estimate in report.estimates}
    kernels = _aligned(
        {target: zip(each.kernels, report.lowerings_for(each), strict=True) for target, each in estimates.items()},
        lambda pair: (pair[0].name, pair[0].file, pair[0].line),
    )
    kernels.sort(key=lambda row: -max(cost.seconds * cost.calls for cost, _ in row.values()))
    costs = [{target: cost for target, (cost, _) in row.items()} for row in kernels]
    alone = all(map(wording.is_one_kernel, report.estimates))

    parts = [_verdict(report)]
    findings = list(_merged({target: report.findings(target) for target in report.verdicts}))
    shown = _bullets(findings[: max(lines, _FINDINGS)])
    rest = _rest(len(findings) - max(lines, _FINDINGS), "more finding")
    parts += _section("What a TPU's compiler refuses, or may", shown and Group(shown, *rest))
    advice = {target: map(wording.suggestion, estimate.advice) for target, estimate in estimates.items()}
    parts += _section("Advice", _bullets(list(_merged(advice))))
    if not alone:
        parts += _section("Dearest lines of the program", _lines(estimates, lines))
        parts += _section("Scopes", _scopes(estimates, lines))
        parts += _section("In HBM at the peak", _live(estimates, lines))
        parts += _section("Kernels", _kernels(costs[: max(lines, _KERNELS_IN_DETAIL)], estimates, len(costs)))
    for position, (row, by_target) in enumerate(zip(kernels, costs, strict=True)):
        name = next(iter(by_target.values())).name
        if position < _KERNELS_IN_DETAIL:
            parts += _section(f"Dearest lines of the kernel {name}", _lines(by_target, lines))
            parts += _section(f"Relayouts in {name}", _relayouts(by_target, lines))
        parts += _section(f"Remarks on {name}", _remarks(row, lines, position < _KERNELS_IN_DETAIL))
    caveats = {target: wording.caveats(estimate) for target, estimate in estimates.items()}
    parts += _section("Assumptions", _bullets(list(_merged(caveats))))
    return Group(*parts)


def _section(title: str, body: RenderableType | None) -> list[RenderableType]:
    return [] if body is None else ["", text(title, "bold"), Padding(body, (0, 0, 0, 2), expand=False)]


def _verdict(report: Report) -> RenderableType:
    several = len(report.estimates) > 1
    grid = table("", *(Column(text(each.target, "bold not dim")) for each in report.estimates), title=several)
    columns = [report.headlines(estimate) for estimate in report.estimates]
    for label in dict.fromkeys(label for column in columns for label in column):
        cells = [column.get(label, wording.Finding("-")) for column in columns]
        plain = "bold" if label in ("Predicted time", "Bound by") else ""
        grid.add_row(text(label, "dim"), *(text(cell.text, "bold red" if cell.bad else plain) for cell in cells))
    title = report.name if several else f"{report.name} on {report.estimates[0].target}"
    return Group(text(title, "bold"), Padding(grid, (0, 0, 0, 2), expand=False))


def _lines(wholes: Mapping[str, Estimate | KernelCost], count: int) -> RenderableType | None:
    rows = _aligned({target: whole.lines for target, whole in wholes.items()}, _identity)
    rows.sort(key=lambda row: -max(ratio(line.seconds, wholes[target].seconds) for target, line in row.items()))
    if not rows[:count]:
        return None
    several = len(wholes) > 1
    bar = Column(min_width=_BAR_WIDTH, no_wrap=True)
    alone = figure("time"), figure("share"), bar, Column("busiest unit", no_wrap=True)
    grid = table(*(map(figure, wholes) if several else alone), Column("line"))
    for row in rows[:count]:
        line = next(iter(row.values()))
        if several:
            cells = [_time(row.get(target)) for target in wholes]
        else:
            share = ratio(line.seconds, next(iter(wholes.values())).seconds)
            cells = [_time(line), text(percent(share)), _bar(share), _busiest(line)]
        grid.add_row(*cells, _source(line))
    return Group(grid, *_rest(len(rows) - count, "more line"))


def _scopes(estimates: Mapping[str, Estimate], count: int) -> RenderableType | None:
    """The dearest, each after the scopes around it."""
    first, several = next(iter(estimates.values())), len(estimates) > 1
    dearest = sorted(first.scopes, key=lambda scope: (-first.scopes[scope].seconds, scope))[:count]
    grid = table(*(figure(target if several else "time") for target in estimates), figure("matmul flops"), "scope")
    for scope, cost in wording.scope_tree(first):
        if scope in dearest:
            times = (_time(estimate.scopes.get(scope)) for estimate in estimates.values())
            grid.add_row(*times, text(wording.quantity(cost.matmul_flops)), text(scope))
    return Group(grid, *_rest(len(first.scopes) - count, "more scope")) if dearest else None


def _live(estimates: Mapping[str, Estimate], count: int) -> RenderableType | None:
    rows = _aligned(
        {target: each.live for target, each in estimates.items()}, lambda one: (one.name, one.file, one.line)
    )
    grid = table(
        *(figure(target if len(estimates) > 1 else "size") for target in estimates), Column("arrays", overflow="fold")
    )
    for row in rows[:count]:
        sizes = (text(wording.size(row[target].bytes) if target in row else "-") for target in estimates)
        grid.add_row(*sizes, text(wording.holding(next(iter(row.values())))))
    return Group(grid, *_rest(len(rows) - count, "more line")) if rows[:count] else None


def _kernels(
    rows: Sequence[Mapping[str, KernelCost]], estimates: Mapping[str, Estimate], total: int
) -> RenderableType | None:
    several = len(estimates) > 1
    details = [] if several else ["bound by", "VMEM"]
    times = [figure(target if several else "time") for target in estimates]
    grid = table(*times, figure("calls"), *details, Column("kernel", overflow="fold"))
    for row in rows:
        kernel = next(iter(row.values()))
        cells = [] if several else [text(kernel.bound or ""), text(wording.vmem(kernel), "" if kernel.fits else "red")]
        totals = [_time(row[target] * row[target].calls if target in row else None) for target in estimates]
        grid.add_row(*totals, text(f"{kernel.calls:,}"), *cells, text(kernel.name))
    return Group(grid, *_rest(total - len(rows), "more kernel")) if rows else None


def _relayouts(kernels: Mapping[str, KernelCost], count: int) -> RenderableType | None:
    rows = _aligned({target: cost.relayouts for target, cost in kernels.items()}, _identity)
    several = len(kernels) > 1
    alone = figure("time"), Column("busiest unit", no_wrap=True)
    grid = table(*(map(figure, kernels) if several else alone), Column("line", overflow="fold"))
    for row in rows[:count]:
        line = next(iter(row.values()))
        changes = dict.fromkeys(change for each in row.values() for change in each.ops)
        description = Text("\n").join([_source(line), *(text(f"  {change}", "dim") for change in changes)])
        grid.add_row(
            *(_time(row.get(target)) for target in kernels), *([] if several else [_busiest(line)]), description
        )
    return Group(grid, *_rest(len(rows) - count, "more line")) if rows[:count] else None


def _remarks(row: Mapping[str, tuple[KernelCost, Lowering]], count: int, in_detail: bool) -> RenderableType | None:
    """What stops a kernel from compiling is never left out."""
    grave: dict[str, list[str]] = {target: [] for target in row}
    slight: dict[str, list[str]] = {target: [] for target in row}
    for target, (cost, lowering) in row.items():
        (slight if cost.fits else grave)[target] += wording.advice(cost)
        for remark in lowering.remarks:
            label = "" if remark.severity == "remark" else f"{remark.severity}: "
            (grave if label else slight)[target].append(f"{place(remark.file, remark.line)}: {label}{remark.message}")
    others = list(_merged(slight)) if in_detail else []
    shown = _bullets([*_merged(grave), *others[:count]])
    return shown and Group(shown, *_rest(len(others) - count, "more remark"))


def _merged(messages: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Each message once, after the targets that it is for unless it is for all."""
    targets: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for target, some in messages.items():
        for message in some:
            targets[message][target] = None
    for message, names in targets.items():
        yield message if len(names) == len(messages) else f"{', '.join(names)}: {message}"


def _bullets(messages: Sequence[str]) -> RenderableType | None:
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for message in messages:
        grid.add_row("-", text(message))
    return grid if messages else None


def _aligned(items: Mapping[str, Iterable[Item]], key: Callable[[Item], Hashable]) -> list[dict[str, Item]]:
    """Rows that hold, by target, the n-th item with some key."""
    rows: dict[Hashable, dict[str, Item]] = {}
    for target, some in items.items():
        seen = collections.Counter[Hashable]()
        for item in some:
            seen[key(item)] += 1
            rows.setdefault((key(item), seen[key(item)]), {})[target] = item
    return list(rows.values())


def _identity(line: LineCost) -> Hashable:
    return (line.file, line.line) if line.file else line.ops


def _source(line: LineCost) -> Text:
    words = text(f"{place(line.file, line.line)}  " if line.file else "", "cyan") + text(wording.code(line), "default")
    words.no_wrap, words.overflow = True, "ellipsis"
    return words


def _time(cost: Cost | None) -> Text:
    return text("-" if cost is None else duration(cost.seconds))


def _busiest(line: LineCost) -> Text:
    """It can work for longer than the line's time, behind a unit that other lines keep busier."""
    return text(f"{line.bound} {duration(line.unit_seconds[line.bound])}" if line.bound else "")


def _bar(share: float) -> Text:
    return Text("━" * round(min(share, 1) * _BAR_WIDTH), "yellow")


def _rest(count: int, noun: str) -> list[Text]:
    return [text(f"and {wording.plural(count, noun)}", "dim")] if count > 0 else []

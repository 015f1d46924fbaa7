"""Renders a report for the terminal: the headline figures, then the slowest lines. Targets are side by side."""

import collections
import operator
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from smalti.cost import Cost, Estimate, KernelCost, LineCost, highlights, wording
from smalti.cost.wording import duration, percent, place, ratio, unit_name
from smalti.framework.locations import printable
from smalti.report.contents import Contents, Headline
from smalti.report.lowering import LoweringTrace

_KERNELS_IN_DETAIL = 3
_FINDINGS = 5
_BAR_WIDTH = 10
_WIDTH_OF_FILES = 160
_NOTABLY_LONGER = 1.5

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
    for line in capture.get().splitlines():
        print(line.rstrip().encode(encoding, "replace").decode(encoding))


def text(words: object, style: str = "") -> Text:
    """Wraps text so that it prints literally: rich's markup and terminal control sequences have no effect."""
    return Text(printable(str(words)).replace("\n", " "), style)


def table(*columns: Column | str, title: bool = True) -> Table:
    """Makes a table without borders. `title` says whether it has a header row."""
    return Table(*columns, box=None, pad_edge=False, show_header=title, header_style="dim")


def figure(heading: str) -> Column:
    """Makes a right-aligned column for numbers."""
    return Column(Text("\n").join(map(text, heading.split("\n"))), justify="right", no_wrap=True)


def render(report: Contents, lines: int) -> RenderableType:
    """Lays out a report, with at most `lines` rows in each table."""
    estimates = {estimate.target: estimate for estimate in report.estimates}
    kernels = _aligned(
        {target: report.kernels(estimate) for target, estimate in estimates.items()},
        lambda pair: (pair[0].name, pair[0].file, pair[0].line),
    )
    kernels.sort(key=lambda row: -max(cost.seconds * cost.calls for cost, _ in row.values()))
    costs = [{target: cost for target, (cost, _) in row.items()} for row in kernels]
    advice = {target: map(highlights.suggestion, estimate.advice) for target, estimate in estimates.items()}
    phases = {target: highlights.phase_shares(estimate) for target, estimate in estimates.items()}
    assumptions = {target: report.assumptions(estimate) for target, estimate in estimates.items()}

    parts = [_headlines(report)]
    parts += section("What a TPU's compiler rejects, or may reject", _findings(report, max(lines, _FINDINGS)))
    parts += section("Advice", bullets(list(_merged(advice))))
    if not all(map(highlights.is_one_kernel, report.estimates)):
        parts += section("Slowest lines of the program", _lines(estimates, lines))
        parts += section("Slowest calls of shared functions", _call_sites(estimates, lines))
        parts += section("Slowest HLO instructions", _instructions(estimates, lines))
        parts += section("Phases", bullets(list(_merged(phases))))
        parts += section("Exposed time of collectives", _collectives(estimates, lines))
        parts += section("Scopes", _scopes(estimates, lines))
        parts += section("In HBM at the peak", _live(estimates, lines))
        parts += section("Kernels", _kernels(costs, report, max(lines, _KERNELS_IN_DETAIL)))
    for position, (row, by_target) in enumerate(zip(kernels, costs, strict=True)):
        name = _first(by_target).name
        in_detail = position < _KERNELS_IN_DETAIL
        if in_detail:
            per_call = ", in one call" if _first(by_target).calls != 1 else ""
            parts += section(f"Slowest lines of the kernel {name}{per_call}", _lines(by_target, lines))
            parts += section(f"Slowest calls of shared functions in {name}", _call_sites(by_target, lines))
            parts += section(f"Relayouts in {name}", _relayouts(by_target, lines))
        parts += section(f"Advice and remarks on {name}", _remarks(report, row, lines, in_detail))
    parts += section("Assumptions", bullets(list(_merged(assumptions))))
    return Group(*parts)


def section(title: str, body: RenderableType | None) -> list[RenderableType]:
    return [] if body is None else ["", text(title, "bold"), Padding(body, (0, 0, 0, 2), expand=False)]


def _headlines(report: Contents) -> RenderableType:
    several = len(report.estimates) > 1
    grid = table("", *(Column(text(each.target, "bold not dim")) for each in report.estimates), title=several)
    columns = [report.headlines(estimate) for estimate in report.estimates]
    for label in dict.fromkeys(label for column in sorted(columns, key=len, reverse=True) for label in column):
        cells = [column.get(label, Headline("-")) for column in columns]
        style = "bold" if label in ("Predicted time", "Bound by") else ""
        grid.add_row(text(label, "dim"), *(text(cell.text, "bold red" if cell.bad else style) for cell in cells))
    title = report.name if several else f"{report.name} on {report.estimates[0].target}"
    return Group(text(title, "bold"), Padding(grid, (0, 0, 0, 2), expand=False))


def _findings(report: Contents, count: int) -> RenderableType | None:
    findings = list(_merged({target: report.findings(target) for target in report.verdicts}))
    return with_rest(bullets(findings[:count]), len(findings) - count, "more finding")


def _lines(
    totals: Mapping[str, Estimate | KernelCost],
    count: int,
    lines_of: Callable[[Estimate | KernelCost], Sequence[LineCost]] = operator.attrgetter("lines"),
) -> RenderableType | None:
    """Tabulates the slowest lines of a program or a kernel, whose cost on each target is in `totals`."""
    rows = _aligned({target: lines_of(total) for target, total in totals.items()}, _identity)
    rows.sort(key=lambda row: -max(ratio(line.seconds, totals[target].seconds) for target, line in row.items()))
    if not rows[:count]:
        return None
    if len(rows) == 1 and all(len(total.lines) == 1 for total in totals.values()):
        return _source(_first(rows[0]))  # Its time and its busiest unit are those of the whole.
    if len(totals) > 1:
        grid = table(*map(figure, totals), "line")
        for row in rows[:count]:
            grid.add_row(*(_time(row.get(target)) for target in totals), _source(_first(row)))
    else:
        total = _first(totals)
        bar = Column(min_width=_BAR_WIDTH, no_wrap=True)
        grid = table(figure("time"), figure("share"), bar, Column("busiest unit", no_wrap=True), "line")
        for line in map(_first, rows[:count]):
            share = ratio(line.seconds, total.seconds)
            busiest = _busiest(line, total.peaks.is_gpu)
            grid.add_row(_time(line), text(percent(share)), _bar(share), busiest, _source(line))
    return with_rest(grid, len(rows) - count, "more line")


def _call_sites(totals: Mapping[str, Estimate | KernelCost], count: int) -> RenderableType | None:
    """Tabulates the calls of the shared functions that are notable on any target."""
    notable = {site.ops for total in totals.values() for site in highlights.call_sites(total)}
    return _lines(totals, count, lambda total: [site for site in total.call_sites if site.ops in notable])


def _instructions(estimates: Mapping[str, Estimate], count: int) -> RenderableType | None:
    """Tabulates the instructions of optimised HLO that are slowest on the first target, over all their runs."""
    rows = highlights.instructions(_first(estimates))
    if not rows[:count]:
        return None
    grid = table(*_per_target("time", estimates), figure("runs"), Column("instruction", overflow="fold"), "line")
    for name, cost in rows[:count]:
        costs = (estimate.instructions.get(name) for estimate in estimates.values())
        times = (_time(each and each * each.runs) for each in costs)
        grid.add_row(*times, text(f"{cost.runs:,}"), text(name), text(place(cost.file, cost.line), "cyan"))
    return with_rest(grid, len(rows) - count, "more instruction")


def _collectives(estimates: Mapping[str, Estimate], count: int) -> RenderableType | None:
    """Tabulates the collectives, with the time that each adds to the program."""
    by_target = {target: estimate.collectives for target, estimate in estimates.items()}
    rows = _aligned(by_target, lambda each: (highlights.collective(each), each.file, each.line))
    if not rows[:count]:
        return None
    several = len(estimates) > 1
    columns = _per_target("exposed", estimates) if several else [figure("exposed"), figure("in all")]
    grid = table(*columns, figure("runs"), Column("collective, and its array on one device", overflow="fold"), "line")
    for row in rows[:count]:
        first = _first(row)
        cells = [duration(row[target].exposed_seconds) if target in row else "-" for target in estimates]
        if not several:
            cells.append(duration(first.seconds))
        cells += [f"{first.count:,}", highlights.collective(first)]
        grid.add_row(*map(text, cells), text(place(first.file, first.line), "cyan"))
    return with_rest(grid, len(rows) - count, "more collective")


def _scopes(estimates: Mapping[str, Estimate], count: int) -> RenderableType | None:
    """Tabulates the scopes that are slowest on the first target, each after the scopes around it."""
    rows = highlights.scope_tree(_first(estimates))
    if not rows[:count]:
        return None
    grid = table(*_per_target("time", estimates), figure("matmul flops"), "scope")
    for row in highlights.slowest_scopes(rows, count):
        times = (_time(estimate.scopes.get(row.path)) for estimate in estimates.values())
        grid.add_row(*times, text(wording.quantity(row.cost.matmul_flops)), text(row.path))
    return with_rest(grid, len(rows) - count, "more scope")


def _live(estimates: Mapping[str, Estimate], count: int) -> RenderableType | None:
    """Tabulates the largest arrays that are in HBM at the peak."""
    by_target = {target: estimate.live for target, estimate in estimates.items()}
    rows = _aligned(by_target, lambda live: (live.name, live.file, live.line))
    if not rows[:count]:
        return None
    grid = table(*_per_target("size", estimates), Column("arrays", overflow="fold"))
    for row in rows[:count]:
        sizes = (text(wording.size(row[target].bytes) if target in row else "-") for target in estimates)
        grid.add_row(*sizes, text(highlights.live_arrays(_first(row))))
    return with_rest(grid, len(rows) - count, "more line")


def _kernels(rows: Sequence[Mapping[str, KernelCost]], report: Contents, count: int) -> RenderableType | None:
    """Tabulates the kernels, with the time of all their calls together."""
    if not rows:
        return None
    targets = [estimate.target for estimate in report.estimates]
    several = len(targets) > 1
    vmem_targets = [] if report.has_vmem_headline else targets
    columns: list[Column | str] = [*_per_target("time", targets), figure("calls")]
    if not several:
        columns.append("bound by")
    columns += [Column(text(f"VMEM on {target}" if several else "VMEM")) for target in vmem_targets]
    grid = table(*columns, Column("kernel", overflow="fold"))
    for row in rows[:count]:
        kernel = _first(row)
        cells = [_time(row[target] * row[target].calls if target in row else None) for target in targets]
        cells.append(text(f"{kernel.calls:,}"))
        if not several:
            cells.append(text(unit_name(kernel.bound)))
        cells += [_vmem(row.get(target)) for target in vmem_targets]
        grid.add_row(*cells, text(kernel.name))
    return with_rest(grid, len(rows) - count, "more kernel")


def _relayouts(kernels: Mapping[str, KernelCost], count: int) -> RenderableType | None:
    """Tabulates the lines of a kernel that change vector layouts, with each change."""
    rows = _aligned({target: cost.relayouts for target, cost in kernels.items()}, _identity)
    if not rows[:count]:
        return None
    several = len(kernels) > 1
    columns = _per_target("time", kernels)
    if not several:
        columns.append(Column("busiest unit", no_wrap=True))
    grid = table(*columns, Column("line", overflow="fold"))
    for row in rows[:count]:
        cells = [_time(row.get(target)) for target in kernels]
        if not several:
            cells.append(_busiest(_first(row)))
        changes = dict.fromkeys(change for line in row.values() for change in line.ops)
        description = [_source(_first(row)), *(text(f"  {change}", "dim") for change in changes)]
        grid.add_row(*cells, Text("\n").join(description))
    return with_rest(grid, len(rows) - count, "more line")


def _remarks(
    report: Contents, row: Mapping[str, tuple[KernelCost, LoweringTrace]], count: int, in_detail: bool
) -> RenderableType | None:
    """Lists a kernel's advice and diagnostics. Whatever stops it from compiling is always listed."""
    problems: dict[str, list[str]] = {target: [] for target in row}
    hints: dict[str, list[str]] = {target: [] for target in row}
    for target, (cost, lowering) in row.items():
        if cost.fits:
            hints[target] += report.kernel_advice(cost, target)
        else:
            problems[target] += report.kernel_advice(cost, target)
        for remark in lowering.remarks:
            if remark.severity == "remark":
                hints[target].append(highlights.located(remark.file, remark.line, remark.message))
            else:
                message = f"{remark.severity}: {remark.message}"
                problems[target].append(highlights.located(remark.file, remark.line, message))
    others = list(_merged(hints)) if in_detail else []
    return with_rest(bullets([*_merged(problems), *others[:count]]), len(others) - count, "more remark")


def _merged(messages: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Yields each target's messages once. A message that is not for all targets starts with their names."""
    targets: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for target, some in messages.items():
        for message in some:
            targets[message][target] = None
    for message, names in targets.items():
        yield message if len(names) == len(messages) else f"{', '.join(names)}: {message}"


def bullets(messages: Sequence[str]) -> RenderableType | None:
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for message in messages:
        grid.add_row("-", text(message))
    return grid if messages else None


def _aligned(items: Mapping[str, Iterable[Item]], key: Callable[[Item], Hashable]) -> list[dict[str, Item]]:
    """Lines up the items of several targets by their keys, as rows that map a target to its item.

    With the first letter as the key, {"v5e": [a1, b1], "v6e": [b2]} gives [{"v5e": a1}, {"v5e": b1, "v6e": b2}].
    Items of one target with equal keys go to separate rows.
    """
    rows: dict[Hashable, dict[str, Item]] = {}
    for target, some in items.items():
        seen = collections.Counter[Hashable]()
        for item in some:
            seen[key(item)] += 1
            rows.setdefault((key(item), seen[key(item)]), {})[target] = item
    return list(rows.values())


def _identity(line: LineCost) -> Hashable:
    """Returns the key by which a line is matched between targets."""
    return (line.file, line.line) if line.file else line.ops


def _source(line: LineCost) -> Text:
    where = f"{place(line.file, line.line)}  " if line.file else ""
    words = text(where, "cyan") + text(highlights.code(line), "default")
    words.no_wrap = True
    words.overflow = "ellipsis"
    return words


def _time(cost: Cost | None) -> Text:
    return text("-" if cost is None else duration(cost.seconds))


def _vmem(kernel: KernelCost | None) -> Text:
    if kernel is None:
        return text("-")
    return text(highlights.vmem(kernel), "" if kernel.fits else "red")


def _busiest(line: LineCost, is_gpu: bool = False) -> Text:
    """Names a line's busiest unit. Its busy time is added if much of that is hidden behind the work of other lines."""
    if line.bound is None:
        return text("")
    name = unit_name(line.bound, is_gpu)
    busy = line.unit_seconds[line.bound]
    return text(f"{name}, busy {duration(busy)}" if busy > _NOTABLY_LONGER * line.seconds else name)


def _bar(share: float) -> Text:
    return Text("━" * round(min(share, 1) * _BAR_WIDTH), "yellow")


def _per_target(heading: str, targets: Collection[str]) -> list[Column]:
    """Makes a column of numbers for each target. A single one has `heading`, and several have the targets' names."""
    return [figure(target if len(targets) > 1 else heading) for target in targets]


def _first(by_target: Mapping[str, Item]) -> Item:
    return next(iter(by_target.values()))


def with_rest(body: RenderableType | None, left_out: int, noun: str) -> RenderableType | None:
    """Adds a last line such as "and 3 more lines", if any rows were left out."""
    if body is None or left_out <= 0:
        return body
    return Group(body, text(f"and {wording.plural(left_out, noun)}", "dim"))

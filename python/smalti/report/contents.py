"""The data of a report, which the terminal, HTML and JSON renderers read."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from smalti.cost import Estimate, KernelCost, highlights
from smalti.cost.wording import amount, duration, percent, size
from smalti.mosaic.verdicts import Verdict
from smalti.report.lowering import LoweringTrace

_PER_DEVICE_NOTE = "the figures are for one of"
_THROUGHPUT_LABELS = {
    "tokens_per_second": "Tokens a second",
    "price": "Price of a step",
    "price_per_million_tokens": "Price of a million tokens",
}
_VMEM_KINDS = "vmem", "spills"


class Headline(NamedTuple):
    """One of the figures at the top of a report. A `bad` one is shown in red."""

    text: str
    bad: bool = False


@dataclasses.dataclass(frozen=True)
class Contents:
    """One program's estimates, lowerings and verdicts.

    Attributes:
        estimates: One for each target.
        lowerings: By target, one for each of the estimate's kernels.
        verdicts: The result of `smalti.check`, for each target on which there are kernels.
        tokens_per_step: How many tokens all devices process in one run, if the user said.
        chip_hour_prices: The price of one chip for an hour, for each target that the user gave one for.
    """

    name: str
    estimates: tuple[Estimate, ...]
    lowerings: Mapping[str, tuple[LoweringTrace, ...]] = dataclasses.field(default_factory=dict, repr=False)
    verdicts: Mapping[str, Verdict] = dataclasses.field(default_factory=dict, repr=False)
    tokens_per_step: float | None = None
    chip_hour_prices: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def throughput(self, estimate: Estimate) -> dict[str, float | None]:
        """Returns the figures that follow from the user's tokens and prices, by their names in the JSON."""
        tokens, hourly = self.tokens_per_step, self.chip_hour_prices.get(estimate.target)
        price = estimate.price(hourly) if hourly else None
        return {
            "tokens_per_second": estimate.tokens_per_second(tokens) if tokens and estimate.seconds else None,
            "price": price,
            "price_per_million_tokens": price / tokens * 1e6 if price is not None and tokens else None,
        }

    def headlines(self, estimate: Estimate) -> dict[str, Headline]:
        """Returns the figures at the top of the report, by label. The rest of the report does not repeat them."""
        peaks = estimate.limits
        is_program = not highlights.is_one_kernel(estimate)
        found = {
            "Predicted time": Headline(duration(estimate.seconds)),
            "Range, 8 in 10 times": Headline(highlights.likely_range(estimate)),
            "Unknown": Headline(highlights.unknowns(estimate), bad=True),
            "Bound by": Headline(highlights.bound_of(estimate, estimate)),
        }
        for name, figure in self.throughput(estimate).items():
            if figure is not None:
                found[_THROUGHPUT_LABELS[name]] = Headline(amount(figure))
        if is_program and estimate.matmul_flops:
            found["MFU"] = Headline(percent(estimate.mfu))
            found["MFU without remat"] = Headline(highlights.mfu_without_remat(estimate))
        else:
            found["Share of peak FLOP/s"] = Headline(percent(peaks.flops_share(estimate)))
        found["Share of HBM bandwidth"] = Headline(percent(peaks.bandwidth_share(estimate)))
        if estimate.kernels and self.has_vmem_headline:
            kernel = estimate.kernels[0]
            found["VMEM"] = Headline(highlights.vmem(kernel), not kernel.fits)
        if is_program:
            used = estimate.peak_hbm_bytes
            found["Peak HBM"] = Headline(highlights.usage(used, peaks.hbm_bytes), used > peaks.hbm_bytes)
            if estimate.peak_host_bytes:
                found["Peak host memory"] = Headline(size(estimate.peak_host_bytes))
            found["Fits"] = Headline("yes" if estimate.fits else "no", not estimate.fits)
        if estimate.devices > 1:
            which = "one of" if estimate.per_device else "all"
            found["Figures are for"] = Headline(f"{which} {estimate.devices} devices")
        if verdict := self.verdicts.get(estimate.target):
            found["TPU's compiler"] = Headline(verdict.summary, bool(verdict.errors))
        lacks = [] if estimate.peaks.is_timed else ["no measurements"]
        if verdict and not estimate.peaks.is_checked:
            lacks.append("no evidence for verdicts")
        found["Caveats on the chip"] = Headline(" and ".join(lacks), bad=True)
        return {label: headline for label, headline in found.items() if headline.text}

    @functools.cached_property
    def has_vmem_headline(self) -> bool:
        """Whether there is at most one distinct kernel. With more, VMEM is shown beside each kernel."""
        return all(len(highlights.distinct_kernels(estimate)) <= 1 for estimate in self.estimates)

    def findings(self, target: str) -> list[str]:
        """Phrases the errors and risks that `smalti.check` found for a target."""
        verdict = self.verdicts.get(target, Verdict(target))
        return [
            highlights.located(finding.file, finding.line, f"{finding.severity}: {finding.reason}; {finding.remedy}")
            for finding in (*verdict.errors, *verdict.risks)
        ]

    def kernel_advice(self, kernel: KernelCost, target: str) -> list[str]:
        """Lists the advice for a kernel. If it is over its VMEM limit and `findings` says so, there is none."""
        verdict = self.verdicts.get(target, Verdict(target))
        reported = {finding.kernel for finding in (*verdict.errors, *verdict.risks) if finding.kind in _VMEM_KINDS}
        if kernel.vmem_bytes > kernel.vmem_limit_bytes and kernel.name in reported:
            return []
        return highlights.kernel_advice(kernel)

    def assumptions(self, estimate: Estimate) -> list[str]:
        """Lists an estimate's assumptions, except the one that is a headline."""
        return [text for text in highlights.assumptions(estimate) if not text.startswith(_PER_DEVICE_NOTE)]

    def lowerings_for(self, estimate: Estimate) -> list[LoweringTrace]:
        """Returns the lowering of each of the estimate's kernels. They are empty if none was recorded."""
        return list(self.lowerings.get(estimate.target) or [LoweringTrace()] * len(estimate.kernels))

    def kernels(self, estimate: Estimate) -> list[tuple[KernelCost, LoweringTrace]]:
        """Returns the distinct kernels with their lowerings: first those that do not fit, then the slowest."""
        positions = [kernel.position for kernel in estimate.kernels]
        lowerings = dict(zip(positions, self.lowerings_for(estimate), strict=True))
        kernels = sorted(highlights.distinct_kernels(estimate), key=lambda kernel: kernel.fits)
        return [(kernel, lowerings[kernel.position]) for kernel in kernels]

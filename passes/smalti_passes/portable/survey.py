"""Gives `SubsetAnalysis` under the name that test/workloads/portability.py imports."""

from smalti_passes.portable.analysis import SubsetAnalysis


class Survey(SubsetAnalysis):
    departures = SubsetAnalysis.violations

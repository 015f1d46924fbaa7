"""Reports on a program's cost: for a terminal, a browser, a notebook, or as JSON."""

from smalti.report.building import report
from smalti.report.records import Report

__all__ = ["Report", "report"]

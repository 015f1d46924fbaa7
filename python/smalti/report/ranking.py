"""Renders the result of `smalti.tune` as an HTML table, for notebooks."""

from smalti.report import page
from smalti.tuning.records import Ranking, describe

_MAX_CANDIDATES = 15


def render_ranking(ranking: Ranking) -> str:
    """Returns a table of the best candidates, and a list of the dropped ones."""
    measured = any(candidate.measured_seconds is not None for candidate in ranking)
    return page.render(
        "ranking.html", ranking=ranking, measured=measured, describe=describe, CANDIDATES=_MAX_CANDIDATES
    )

"""Merges the spans of a timeline until it is small enough to store and to draw."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from smalti.cost import Span

CORE, STALL = "core", "stall"
MOST_SPANS = 1000


class SpanDraft(NamedTuple):
    """The fields of a `Span`, in a tuple that is much faster to create."""

    track: str
    name: str
    bound: str
    start: float
    seconds: float
    file: str
    line: int
    scope: str = ""
    bytes: int = 0


def spans_of(drafts: Sequence[SpanDraft], most: int = MOST_SPANS) -> tuple[Span, ...]:
    """Returns about `most` spans at the most, by merging those that start close together on a track."""
    if len(drafts) > most:
        tracks = {draft.track: None for draft in drafts}
        width = max(draft.start + draft.seconds for draft in drafts) * len(tracks) / most
        groups = itertools.groupby(
            sorted(drafts, key=lambda draft: (draft.track != CORE, draft.track, draft.start)),
            key=lambda draft: (draft.track, draft.start // width),
        )
        drafts = [_joined(list(group)) for _, group in groups]
    return tuple(Span(**draft._asdict()) for draft in drafts)


def _joined(group: list[SpanDraft]) -> SpanDraft:
    """Returns one span that covers the group, named after the longest in it."""
    longest, start = max(group, key=lambda draft: draft.seconds), group[0].start
    return longest._replace(
        name=f"{longest.name} and {len(group) - 1} more" if len(group) > 1 else longest.name,
        start=start,
        seconds=max(draft.start + draft.seconds for draft in group) - start,
        bytes=max(draft.bytes for draft in group),
    )

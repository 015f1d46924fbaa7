"""Reads the list that `--smalti-xfail` names: a test on each line, and its reason after a `#`."""

import dataclasses
import os
import re
from pathlib import Path

import pytest

__all__ = ["ExpectedFailure", "read_list"]


@dataclasses.dataclass(frozen=True)
class ExpectedFailure:
    """One line of the list."""

    line: int
    name: str
    """The test's name, as it was written."""
    reason: str
    pattern: re.Pattern[str]
    has_folder: bool

    def matches(self, item: pytest.Item) -> bool:
        """Returns whether the line names this test, or a class, file or folder that holds it."""
        if self.pattern.search(item.nodeid):
            return True
        # A node id starts at pytest's root folder, and a path in the list may start above that.
        _, colons, test = item.nodeid.partition("::")
        return self.has_folder and bool(self.pattern.search(item.path.resolve().as_posix() + colons + test))


def read_list(path: Path) -> list[ExpectedFailure]:
    """Returns an entry for each line that names a test."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise pytest.UsageError(f"smalti: cannot read {path} as UTF-8 text: {error}") from None
    entries = []
    for number, line in enumerate(lines, 1):
        name, _, reason = (part.strip() for part in f" {line}".replace("\t", " ").partition(" #"))
        if name:
            reason = reason or f"listed in {path.name}"
            entries.append(ExpectedFailure(number, name, reason, *_pattern(name, path.parent)))
    return entries


def _pattern(name: str, list_folder: Path) -> tuple[re.Pattern[str], bool]:
    """Returns what matches the tests under `name`, whatever comes before it, and whether it names a folder.

    Only `*` is special. Backslashes separate folders, but not in a test's parameters, where pytest writes escapes.
    """
    file, test = re.split(r"(?=::|\[)|$", name, maxsplit=1)
    file = file.replace("\\", "/")
    has_folder = "/" in file
    if os.path.isabs(file) or "../" in file:
        found = Path(file) if Path(file).exists() else list_folder / file
        file = found.resolve().as_posix()
    elif has_folder:
        file = Path(file).as_posix()
    body = ".*".join(map(re.escape, (file + test).split("*")))
    return re.compile(rf"^(?:.*(?:/|::))?{body}(?:$|/|::|\[)", re.S), has_folder

"""Finds the entry points of installed packages.

`importlib.metadata` does the same, but importing and asking it takes a sixth of a whole run of `smalti-opt`.
"""

import functools
import os
import re
import sys

PLUGINS = "smalti.passes"
"""The group in which packages name their passes."""

_ENTRY = re.compile(r"^\s*([^\s#;=][^=\n]*?)\s*=\s*([\w.]+(?::[\w.]+)?)", re.M)


def entry_points(group: str) -> list[tuple[str, str]]:
    """Returns the name and the `module` or `module:attribute` of each entry point in a group.

    As with imports, the first copy of a package on `sys.path` wins.
    """
    return _search(group, tuple(sys.path))


@functools.cache
def _search(group: str, folders: tuple[str, ...]) -> list[tuple[str, str]]:
    section = re.compile(rf"^\[{re.escape(group)}\]\s*$(.*?)(?=^\[|\Z)", re.M | re.S)
    seen, found = set(), []
    for folder in folders:
        for name in sorted(os.listdir(folder or ".")) if _can_list(folder or ".") else ():
            stem, extension = os.path.splitext(name)
            if extension not in (".dist-info", ".egg-info"):
                continue
            package = re.sub(r"[._]+", "_", stem.partition("-")[0].lower())
            if package not in seen:
                seen.add(package)
                for body in section.findall(_read(os.path.join(folder, name, "entry_points.txt"))):
                    found += _ENTRY.findall(body)
    return found


def _can_list(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.R_OK)


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""

"""Compares the output that a page shows with what its example printed.

Each shown line must be part of a printed line. `...` stands for anything. Spaces and a bar's length do not count.
Whole numbers must be equal. A figure with a unit or a fraction may be off by one in its last digit, or by `TOLERANCE`.
"""

import difflib
import importlib.metadata
import re

# The pages show the output of JAX 0.12. Older versions have other kernels, and lower a program to other ops.
TOLERANCE = 0.08 if importlib.metadata.version("jax").startswith(("0.10.", "0.11.")) else 0.01
UNITS = {
    **{unit: ("time", 1000.0**-power) for power, unit in enumerate(["s", "ms", "µs", "ns"])},
    **{unit: ("size", 1024.0**power) for power, unit in enumerate(["B", "KiB", "MiB", "GiB"])},
    "%": ("share", 1.0),
    None: ("number", 1.0),
}
FIGURE = re.compile(r"(?<![\w.])(\d+(?:,\d{3}(?!\d))*)(?:\.(\d+))?(?: ?(%|(?:[mµn]?s|[KMG]iB|B)\b))?")


def is_close(shown, printed):
    """Says whether two matches of FIGURE agree."""
    if shown[2] is None and shown[3] is None:
        return shown[0] == printed[0]
    values = [float(f"{one[1].replace(',', '')}.{one[2] or 0}") * UNITS[one[3]][1] for one in (shown, printed)]
    kind, scale = UNITS[shown[3]]
    last_digit = scale * 10.0 ** -len(shown[2] or "")
    if shown[2] is None and len(shown[1]) == 1 and kind != "share":
        last_digit = 0
    return kind == UNITS[printed[3]][0] and abs(values[0] - values[1]) <= max(TOLERANCE * values[1], 1.01 * last_digit)


def figures(line):
    """Returns the figures of a shown line. One that `...` cuts short is plain text."""
    return [figure for figure in FIGURE.finditer(line) if not re.match(r"\d*\.\.\.", line[figure.end() :])]


def literal(text):
    """Returns a regular expression for shown text that has no figures."""
    pieces = re.split(r"(\s*\.\.\.\s*|[\s━]+)", text)
    return "".join(
        ".*?" if "..." in piece else "[\\s━]+" if index % 2 else re.escape(piece) for index, piece in enumerate(pieces)
    )


def search(shown, printed, accepts):
    """Finds a shown line in a printed one, where `accepts` says which figures match. Each figure is a group."""
    shown = shown.strip()
    pattern, end = "", 0
    for figure in figures(shown):
        choices = [re.escape(other[0]) for other in FIGURE.finditer(printed) if accepts(figure, other)]
        if not choices:
            return None
        longest_first = "|".join(sorted(choices, key=len, reverse=True))
        pattern += literal(shown[end : figure.start()]) + rf"(?<![\w.])({longest_first})(?!\.?\d)"
        end = figure.end()
    ends_a_word = r"(?![\w/])" if shown[-1].isalnum() else ""
    return re.search(pattern + literal(shown[end:]) + ends_a_word, printed)


def corrected(shown, printed):
    """Returns a shown line with the figures of the first printed line that has its words, or else the nearest line."""
    for line in printed:
        match = search(shown, line, lambda old, new: UNITS[old[3]][0] == UNITS[new[3]][0])
        if match is None:
            continue
        if "..." not in shown and match[0] == line.strip():
            return line.rstrip()
        for old, new in reversed(list(zip(figures(shown), match.groups(), strict=True))):
            shown = shown[: old.start()] + new + shown[old.end() :]
        return shown
    nearest = difflib.get_close_matches(shown, printed, n=1, cutoff=0.5)
    return nearest[0].rstrip() if nearest else None


def corrections(shown, printed):
    """Returns, by index, what each shown line that was not printed should be, or None if no line is like it."""
    found = {}
    for index, line in enumerate(shown):
        if line.strip() in ("", "..."):
            continue
        if not any(search(line, candidate, is_close) for candidate in printed):
            line = found[index] = corrected(line, printed)
        # The next line is looked for below this one first, so that the rows of a table keep their order.
        for position, candidate in enumerate(printed):
            if line is not None and search(line, candidate, is_close):
                printed = printed[position + 1 :] + printed[: position + 1]
                break
    return found

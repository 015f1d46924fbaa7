"""Fits the default GPU model to h100_gated_matmul.csv, and gives both models' errors.

    python benchmarks/calibrate_gpu.py FOLDER

A gated matmul multiplies x by two weights, so it is a matmul of twice the width with half the output.
"""

import argparse
import csv
import dataclasses
from pathlib import Path

import numpy as np
import scipy.optimize

from smalti.gpu import Blocking, Matmul, classic, get_device, waves

H100 = get_device("h100")
Row = tuple[Matmul, Blocking, float]


def read_rows(path: Path) -> list[Row]:
    rows = []
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            ms = float(row.pop("ms"))
            sizes = {name: int(text) for name, text in row.items()}
            m, n, k = (sizes.pop(name) for name in "mnk")
            sizes["block_n"] *= 2
            rows.append((Matmul(m, 2 * n, k, "bf16", output_bytes=2 * m * n), Blocking(**sizes), ms))
    return rows


def ratios(rows: list[Row], parameters: waves.Parameters) -> np.ndarray:
    return np.array([waves.predict(matmul, blocking, H100, parameters).ms / ms for matmul, blocking, ms in rows])


def fit(rows: list[Row]) -> waves.Parameters:
    """Starts from round guesses and is drawn weakly to them, so that what the rows do not tell stays plausible."""
    guess = np.array(dataclasses.astuple(waves.Parameters(3e-6, 32, 10, 800)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([np.log(ratios(rows, waves.Parameters(*guess * np.exp(logs)))), 0.05 * logs])

    best = scipy.optimize.least_squares(residuals, np.zeros(len(guess)), loss="soft_l1", f_scale=0.05)
    return waves.Parameters(*(float(f"{value:.3g}") for value in guess * np.exp(best.x)))


def held_out(rows: list[Row], groups: list[object]) -> np.ndarray:
    """Each group is predicted by a fit to all the others."""
    found = []
    for group in dict.fromkeys(groups):
        inside, outside = ([r for r, g in zip(rows, groups, strict=True) if (g == group) == side] for side in (1, 0))
        found.append(ratios(inside, fit(outside)))
    return np.concatenate(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    path = parser.parse_args().folder / "h100_gated_matmul.csv"
    try:
        rows = read_rows(path)
    except (OSError, KeyError, ValueError, TypeError) as error:
        parser.error(f"cannot read {path}: {error}")
    if len({(matmul.k, matmul.n) for matmul, _, _ in rows}) < 2:
        parser.error(f"{path} needs rows with at least two different (k, n)")
    print(f"{len(rows)} rows\nfitted:  {fit(rows)}\nshipped: {waves.FITTED}\n")
    results = {
        "default, as shipped": ratios(rows, waves.FITTED),
        "default, each shape held out": held_out(rows, [matmul for matmul, _, _ in rows]),
        "default, each (k, n) held out": held_out(rows, [(matmul.k, matmul.n) for matmul, _, _ in rows]),
        "classic": np.array([classic.predict(matmul, blocking, H100).ms / ms for matmul, blocking, ms in rows]),
    }
    print(f"{'error':32}{'median':>8}{'worst':>8}")
    for name, found in results.items():
        print(f"{name:32}{np.median(abs(found - 1)):8.1%}{np.max(abs(found - 1)):8.1%}")


if __name__ == "__main__":
    main()

"""Compares the model of SparseCore kernels with published timings of gathers on a v6e, and fits its constants.

    unshare -n python benchmarks/calibrate_sparse_core.py FOLDER CLONE

FOLDER holds v6e_kernel_corpus.csv, with timings from SJTU-IFS/pallas-kernel-corpus. Its kernels are tokamax's and
MaxText's. Those of the same names in CLONE, a git clone of vllm-project/tpu-inference, stand in for them.
"""

import argparse
import csv
import dataclasses
import functools
import re
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import smalti

REVISION, FOLDER = "e36968758^", "tpu_inference/kernels/sparse_core"
FITTED = "sparse_launch_seconds", "sparse_dma_seconds", "sparse_piece_seconds"
PRIOR_WEIGHT = 0.01
"""How strongly a constant stays at its present value, so that it keeps that if no row depends on it."""


@functools.cache
def module(clone, name):
    """Runs one file of the clone as a module. The package's `__init__.py`, which asks a metadata server, never runs."""
    source = subprocess.run(
        ["git", "-C", clone, "show", f"{REVISION}:{FOLDER}/{name}.py"], capture_output=True, check=True, text=True
    )
    made = sys.modules[name] = types.ModuleType(name)
    if name != "core_map_helper":
        made.core_map_helper = module(clone, "core_map_helper")
    exec(compile(re.sub(r"(?m)^from tpu_inference.*", "", source.stdout), f"{name}.py", "exec"), vars(made))
    return made


def call_of(row, clone):
    """Returns the function of one row, and its arguments."""
    dtype, op, table, rows = re.match(r"(\w+) (\w+) table=(\S+) rows=(\d+)", row["shape"]).groups()
    table = jax.ShapeDtypeStruct(tuple(map(int, table.split("x"))), {"f32": jnp.float32, "bf16": jnp.bfloat16}[dtype])
    indices = jax.ShapeDtypeStruct((int(rows),), jnp.int32)
    if op == "gather_reduce":
        reduce = module(clone, "ragged_gather_reduce").ragged_gather_reduce
        grouped = functools.partial(reduce, reduce_group_size=int(row["shape"].rpartition("=")[2]))
        return jax.jit(grouped), table, indices, indices.update(dtype=jnp.float32), np.ones(indices.shape, bool)
    name = "ragged_gather_v2" if row["implementation"].endswith("v2") else "ragged_gather"
    return getattr(module(clone, name), name), table, indices, np.int32([0]), np.int32(indices.shape)


def ratios(rows, calls, values):
    """Returns each row's predicted time over its measured one, with these values of the `FITTED` constants."""
    chip = smalti.targets.get_target("v6e")
    constants = dataclasses.replace(chip.constants, **dict(zip(FITTED, map(float, values), strict=True)))
    chip = dataclasses.replace(chip, constants=constants)
    predicted = {key: smalti.estimate(*call, target=chip).seconds for key, call in calls.items()}
    return np.array([predicted[key_of(row)] / (float(row["module_median_ms"]) / 1000) for row in rows])


def key_of(row):
    return row["shape"], row["implementation"].endswith("v2")


def fit(start, base, slopes, chosen):
    """Returns the constants that fit the chosen rows. Near `start`, each ratio is linear in them."""

    def errors(logs):
        return [*np.log(base + slopes @ (np.exp(logs) - 1))[chosen], *PRIOR_WEIGHT * logs]

    return start * np.exp(optimize.least_squares(errors, np.zeros(len(start)), loss="soft_l1", f_scale=0.05).x)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("clone")
    options = parser.parse_args()
    with (options.folder / "v6e_kernel_corpus.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["kind"] == "sparsecore"]
    calls = {key_of(row): call_of(row, options.clone) for row in rows}
    start = np.array([getattr(smalti.targets.get_target("v6e").constants, name) for name in FITTED])
    base = ratios(rows, calls, start)
    slopes = np.array([ratios(rows, calls, start * (1 + step)) - base for step in 0.2 * np.eye(len(start))]).T / 0.2

    sizes = np.array([re.search(r"rows=(\d+)", row["shape"])[1] for row in rows])
    held_out = np.zeros(len(rows))
    for size in set(sizes):
        values = fit(start, base, slopes, sizes != size)
        held_out[sizes == size] = (base + slopes @ (values / start - 1))[sizes == size]
    print(f"{'':72} predicted / measured: as built, and with its size held out")
    for row, own, other in zip(rows, base, held_out, strict=True):
        print(f"{row['implementation']:24}{row['shape']:52}{own:6.2f}{other:6.2f}")
    print(f"median error: {np.median(abs(base - 1)):.1%} as built, {np.median(abs(held_out - 1)):.1%} held out")
    for name, value in zip(FITTED, fit(start, base, slopes, slice(None)), strict=True):
        print(f"{name} = {value:.3g}")


if __name__ == "__main__":
    main()

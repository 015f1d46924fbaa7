"""Checks the tuner against published autotuning records, and times it.

python benchmarks/tune_tpu.py records FOLDER   # each recorded configuration's predicted time, over the tuner's best
python benchmarks/tune_tpu.py speed            # 200 configurations of flash attention, beside JAX's own lowering
"""

import argparse
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import tpu_workloads
from tpu_workloads import Record, array

import smalti
from smalti.cost import CostWarning
from smalti.tuning import attention_space, matmul_space
from smalti.tuning.records import describe
from smalti.tuning.spaces import configurations

CLOSE = 1.1


def space_for(record: Record) -> list[dict[str, int]]:
    """Returns the smallest suggested search space that has at least 50 configurations.

    Short sequences need more values for each axis, since fewer block sizes divide them.
    """
    for per_axis in range(4, 9):
        if record.table == "attention":
            space = configurations(attention_space(record.shape[1], record.shape[1], per_axis=per_axis))
            space = [config for config in space if config["block_kv"] % config["block_kv_compute"] == 0]
        else:
            space = configurations(matmul_space(*record.shape[:3], per_axis=per_axis))
        if len(space) >= 50:
            break
    return space


def slowdown(record: Record, processes: int | None) -> float:
    """Returns the predicted time of the recorded configuration, divided by that of the tuner's best."""
    space = space_for(record)
    best = smalti.tune(record.make_fn, space, *record.args, target=record.chip, processes=processes).best
    recorded = smalti.estimate(record.make_fn(**record.config), *record.args, target=record.chip)
    ratio = recorded.seconds / best.seconds
    print(f"{record.table}, {record.chip}, {record.shape}: {ratio:.2f} of the best of {len(space)}", end="; ")
    print(f"recorded {describe(record.config)}; picked {describe(best.config)}", flush=True)
    jax.clear_caches()
    return ratio


def records(folder: Path, every: int, processes: int | None) -> None:
    """Prints how many recorded configurations are predicted to be within 10% of the tuner's best."""
    uneven, equal = (list(tpu_workloads.grouped_matmul_records(folder, equal))[::every] for equal in (False, True))
    close: dict[str, dict[str, list[bool]]] = {}
    for record in (*uneven, *equal, *list(tpu_workloads.attention_records(folder))[::every]):
        close.setdefault(record.table, {}).setdefault(record.chip, []).append(slowdown(record, processes) <= CLOSE)
    print(f"\nWithin {CLOSE - 1:.0%} of the tuner's best:")
    for table, chips in close.items():
        print(f"{table}: {', '.join(f'{chip} {sum(own)} of {len(own)}' for chip, own in chips.items())}")
        if table != "attention":
            both = [one for each in {table, "attention"} for own in close[each].values() for one in own]
            print(f"    with attention: {sum(both)} of {len(both)} ({np.mean(both):.0%})")


def speed(processes: int | None) -> None:
    """Times `smalti.tune` on flash attention, against JAX's tracing and lowering of the same configurations."""
    blocks, q = [128 << shift for shift in range(6)], array(4, 16, 8192, 128)
    space = configurations(dict.fromkeys(("block_q", "block_kv", "block_kv_compute"), blocks))
    start = time.perf_counter()
    ranking = smalti.tune(tpu_workloads.flash, space, q, q, q, progress=False, processes=processes)
    ours = time.perf_counter() - start
    invalid = [rejection.config for rejection in ranking.rejected if rejection.kind == "kernel"]
    jax.clear_caches()
    start = time.perf_counter()
    for config in space:
        if config not in invalid:
            jax.jit(tpu_workloads.flash(**config)).trace(q, q, q).lower(lowering_platforms=("tpu",))
    theirs = time.perf_counter() - start
    print(f"{len(space)} configurations, {len(invalid)} rejected by the kernel, {len(ranking)} ranked")
    print(f"smalti.tune: {ours:.1f} s, {ours / theirs:.2f} times JAX's tracing and lowering alone")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    command = parser.add_subparsers(required=True).add_parser
    checking = command("records")
    checking.set_defaults(run=records)
    checking.add_argument("folder", type=Path)
    checking.add_argument("--every", type=int, default=1, metavar="N", help="use only every Nth record")
    timing = command("speed")
    timing.set_defaults(run=speed)
    for each in checking, timing:
        each.add_argument("--processes", type=int, help="default: as many as pay off")
    options = vars(parser.parse_args())
    warnings.simplefilter("ignore", CostWarning)  # Some records were made with a raised VMEM limit.
    options.pop("run")(**options)


if __name__ == "__main__":
    main()

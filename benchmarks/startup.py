"""Times `smalti-opt` on a small file, against the time to import the jaxlib modules that it loads.

    python benchmarks/startup.py

Fresh processes of the two take turns. Times are median CPU times, and the ratio is the median over the pairs.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import sysconfig
from pathlib import Path

KERNEL = str(Path(__file__).parents[1] / "examples" / "scale.mlir")
RUNS = [[], ["--canonicalize", "--cse"], ["--cost-annotate"], ["--mosaic-pipeline"]]
LIST_MODULES = """
import sys
from smalti_tools.opt import main
assert main(sys.argv[1:]) == 0
print(*sys.modules)
"""
# As for an installed package, modules are compiled once.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def run(command: list[str]) -> str:
    return subprocess.run(command, env=ENVIRONMENT, check=True, stdout=subprocess.PIPE, text=True).stdout


def cpu_seconds(command: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run(command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=15)
    repeats = parser.parse_args().repeats
    program = shutil.which("smalti-opt", path=sysconfig.get_path("scripts")) or sys.exit("smalti is not installed")
    print("| Flags | smalti-opt | Importing jaxlib | Ratio | Loads JAX |\n|---|--:|--:|--:|---|")
    for flags in RUNS:
        arguments = [KERNEL, *flags, "-o", os.devnull]
        modules = run([sys.executable, "-c", LIST_MODULES, *arguments]).split()
        needed = [name for name in modules if name.startswith("jaxlib.")]
        commands = [program, *arguments], [sys.executable, "-c", f"import {', '.join(needed)}"]
        samples = [[cpu_seconds(command) for command in commands] for _ in range(repeats)]
        ours, theirs = map(statistics.median, zip(*samples, strict=True))
        ratio = statistics.median(first / second for first, second in samples)
        label = f"`{' '.join(flags)}`" if flags else "none"
        loads = "yes" if "jax" in modules else "no"
        print(f"| {label} | {ours * 1e3:.0f} ms | {theirs * 1e3:.0f} ms | {ratio:.2f} | {loads} |", flush=True)


if __name__ == "__main__":
    main()

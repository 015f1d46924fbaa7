"""Compiles workloads with Google's TPU compiler, libtpu, ahead of time and with no TPU.

    PYTHONPATH=test python -m workloads.libtpu kernels --chip v6e --through smalti

The work is done in a worker process, because libtpu reads its options once and can abort.
"""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from workloads import SUITES

AVAILABLE = importlib.util.find_spec("libtpu") is not None

# The topology and the accelerator type of a small machine with each chip.
MACHINES = {
    "v4": ("v4:2x2x1", "v4-8"),
    "v5e": ("v5e:2x2", "v5litepod-4"),
    "v5p": ("v5p:2x2x1", "v5p-8"),
    "v6e": ("v6e:2x2", "v6e-4"),
    "7x": ("tpu7x:2x2x1", "tpu7x-8"),
}


@dataclasses.dataclass(frozen=True)
class Compiled:
    case: str
    status: str
    """"ok", "refused in lowering", "refused by the compiler" or "compiler aborted"."""
    error: str = ""
    bundles: int | None = None
    """The length of the kernels' final VLIW schedules, together. About 140 of each are fixed cost."""
    vmem_bytes: int | None = None
    """The most that one kernel takes, less any operands that XLA has placed in VMEM already."""

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclasses.dataclass(frozen=True)
class _Job:
    suite: str
    chip: str
    through: str
    pipeline: str | None
    count_bundles: bool
    dump_to: str | None
    scratch: str
    flags: list[str]


class Compiler(contextlib.AbstractContextManager):
    """Compiles entries of the module `suite`'s CASES in one worker, which is started again if libtpu aborts.

    `through` is "smalti" or "google": whose layout passes run. With `dump_to`, each case gets a folder there with the
    IR after each of Google's Mosaic passes and, with `count_bundles`, its final schedules. `flags` go to libtpu.
    """

    def __init__(
        self,
        suite: str,
        *,
        chip: str = "v5e",
        through: str = "smalti",
        pipeline: str | None = None,
        count_bundles: bool = False,
        dump_to: Path | None = None,
        flags: Iterable[str] = (),
    ) -> None:
        self._scratch, self._worker = tempfile.TemporaryDirectory(), None
        folders = dump_to and str(dump_to), self._scratch.name
        self._job = _Job(suite, chip, through, pipeline, count_bundles, *folders, list(flags))

    def compile(self, name: str, suite: str | None = None) -> Compiled:
        log = Path(self._scratch.name, "log")
        if self._worker is None:
            job = json.dumps(dataclasses.asdict(self._job))
            command = [sys.executable, "-c", "from workloads.libtpu import _work; _work()", job]
            with log.open("w") as errors:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
                self._worker = subprocess.Popen(command, env=_environment(self._job), text=True, **pipes)
        print(json.dumps([suite or self._job.suite, name]), file=self._worker.stdin, flush=True)
        if line := self._worker.stdout.readline():
            return Compiled(**json.loads(line))
        status, text = self._stop(), log.read_text(errors="replace")
        if status >= 0:
            raise RuntimeError(f"the libtpu worker failed:\n{text}")
        fatal = re.search(r"^F\d{4} .*?\] (.*)", text, re.MULTILINE)
        return Compiled(name, "compiler aborted", fatal[1] if fatal else f"signal {-status}")

    def _stop(self) -> int:
        with self._worker as worker:
            self._worker = None
        return worker.returncode

    def __exit__(self, *_) -> None:
        if self._worker:
            self._worker.kill()
            self._stop()
        self._scratch.cleanup()


def compile_cases(suite: str, names: Iterable[str] | None = None, **options) -> Iterator[Compiled]:
    """Compiles the named cases, or all of them, and yields each result as it comes. The options are `Compiler`'s."""
    with Compiler(suite, **options) as compiler:
        yield from map(compiler.compile, importlib.import_module(suite).CASES if names is None else names)


def _environment(job: _Job) -> dict[str, str]:
    """Without the TPU_ variables, libtpu asks the cloud's metadata server which machine it is on."""
    flags = [f"--xla_jf_dump_to={job.scratch}/llo", "--xla_jf_dump_llo_text=true"] if job.count_bundles else []
    flags += [f"--xla_mosaic_dump_to={job.scratch}/mosaic"] if job.dump_to else []
    return os.environ | {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": MACHINES[job.chip][1],
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "JAX_PLATFORMS": "cpu",
        "LIBTPU_INIT_ARGS": " ".join([*flags, *job.flags]),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
    }


def _work() -> None:
    import jax
    from jax.experimental import topologies

    import smalti
    from smalti.compat.versions import serialize_for_installed_libtpu

    job, results = _Job(**json.loads(sys.argv[1])), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Nothing that a library prints may be taken for a result.
    if job.through == "google":
        serialize_for_installed_libtpu()
    devices = topologies.get_topology_desc(MACHINES[job.chip][0], "tpu").devices
    folders = [Path(job.scratch, name) for name in ("llo", "mosaic")]
    for suite, name in map(json.loads, sys.stdin):
        case = importlib.import_module(suite).CASES[name]()
        mesh = jax.sharding.Mesh(devices[: getattr(case, "devices", 1)], ("chip",))
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        shapes = [jax.ShapeDtypeStruct(arg.shape, arg.dtype, sharding=sharding) for arg in case.args]
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        hook = smalti.hook(job.chip, job.pipeline) if job.through == "smalti" else contextlib.nullcontext()
        refusal = "refused in lowering"
        try:
            with hook, jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                lowered = jax.jit(case.fn).lower(*shapes)
            refusal = "refused by the compiler"
            hlo = lowered.compile().as_text()
        except Exception as error:
            result = Compiled(name, refusal, re.sub(r".*HLO name `[^`]*`: ", "", str(error).strip())[:1000])
        else:
            result = Compiled(name, "ok", "", _bundles(folders[0]) if job.count_bundles else None, _vmem_bytes(hlo))
        if job.dump_to:
            kept = shutil.copytree(folders[1], Path(job.dump_to, name), dirs_exist_ok=True)
            for schedule in folders[0].glob("*final_bundles.txt"):
                shutil.copy(schedule, kept)
        print(json.dumps(dataclasses.asdict(result)), file=results, flush=True)


def _bundles(dump: Path) -> int:
    reports = (path.read_text() for path in dump.glob("*schedule-analysis_final_bundles.txt"))
    kernels = (report for report in reports if 'custom_call_target="tpu_custom_call"' in report)
    return sum(int(re.search(r"total scheduled bundles:\s*(\d+)", report)[1]) for report in kernels)


def _vmem_bytes(hlo: str) -> int:
    """A call with metadata spans several lines."""
    calls = "\n".join(op for op in re.split(r"\n +", hlo) if '"tpu_custom_call"' in op)
    return max(map(int, re.findall(r'used_scoped_memory_configs":\[[^\]]*"size":"(\d+)"', calls)), default=0)


def main() -> int:
    parser = argparse.ArgumentParser(description="Prints a line of JSON for each case. Fails if one does not compile.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--chip", choices=MACHINES, default="v5e")
    parser.add_argument("--through", choices=["smalti", "google"], default="smalti")
    parser.add_argument("--only", nargs="+", metavar="CASE")
    parser.add_argument("--count-bundles", action="store_true")
    parser.add_argument("--dump-to", type=Path, metavar="FOLDER")
    options = vars(parser.parse_args())
    failed = False
    for result in compile_cases(f"workloads.{options.pop('suite')}", options.pop("only"), **options):
        print(json.dumps(dataclasses.asdict(result)), flush=True)
        failed |= not result.ok
    return failed


if __name__ == "__main__":
    sys.exit(main())

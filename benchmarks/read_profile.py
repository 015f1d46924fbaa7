"""Measures the time and memory of `read_profile` as a profile grows, beside only parsing the same file.

    python benchmarks/read_profile.py [PROFILE...]

For each real PROFILE, it instead checks each op's time against a plain sum of the file's events, which holds if the
profile has no loops.
"""

import collections
import gzip
import json
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from jax.profiler import ProfileData

from smalti.profiles import read_profile

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from workloads.profiles import back_to_back, write_trace, write_xplane

_CALLS = 10


def plain_sums(path: Path, device: str = "/device:TPU:0") -> collections.Counter[str]:
    """Returns the seconds of the device's ops by name, as the libraries give them."""
    seconds = collections.Counter[str]()
    if path.suffix == ".pb":
        lines = ProfileData.from_file(str(path)).find_plane_with_name(device).lines
        for event in next(line for line in lines if line.name == "XLA Ops").events:
            seconds[event.name.split()[0].lstrip("%")] += event.duration_ns / 1e9
        return seconds
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    named = [(event["args"].get("name"), event) for event in events if event.get("ph") == "M"]
    pid = next(event["pid"] for name, event in named if name == device)
    tid = next(event["tid"] for name, event in named if name == "XLA Ops" and event["pid"] == pid)
    for event in events:
        if (event.get("ph"), event.get("pid"), event.get("tid")) == ("X", pid, tid):
            seconds[event["name"]] += event["dur"] / 1e6
    return seconds


def check(path: str) -> None:
    profile = read_profile(path)
    differences = plain_sums(profile.path, profile.device)
    for op in profile.ops:
        differences[op.name] -= op.seconds
    print(f"{path}: {len(profile.ops):,} ops, largest difference {max(map(abs, differences.values())):.1e} s")


def scale(folder: Path) -> None:
    print("format            events  µs per event  times parsing alone  Python's bytes per event")
    for name, write in (("a.xplane.pb", write_xplane), ("a.trace.json.gz", write_trace)):
        for events in (4_000, 16_000, 64_000, 256_000):
            lines = [f"%add.{n} = f32[8]{{0}} add(f32[8]{{0}} %a, f32[8]{{0}} %b)" for n in range(events // _CALLS)]
            ops = back_to_back((line, 2, {"tf_op": "jit(f)/add:"}) for line in lines * _CALLS)
            path = write(folder / name, {"/device:TPU:0": {"XLA Ops": ops}})
            seconds = []
            for read in (read_profile, plain_sums):
                start = time.process_time()
                read(path)
                seconds.append(time.process_time() - start)
            tracemalloc.start()
            read_profile(path)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            figures = f"{seconds[0] / events * 1e6:12.1f}  {seconds[0] / seconds[1]:19.1f}  {peak / events:24,.0f}"
            print(f"{name[1:]:15}  {events:7,}  {figures}", flush=True)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        check(path)
    if not sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            scale(Path(folder))

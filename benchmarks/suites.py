"""Runs another project's TPU tests in the executor, unedited, and counts how they end.

    python benchmarks/suites.py path/to/jax             # tests/pallas, at the tag of the JAX that is installed
    python benchmarks/suites.py path/to/tpu-inference   # tests/kernels

The tests run with no network, so this needs Linux's `unshare`. They also need pytest-xdist, pytest-timeout, hypothesis,
flatbuffers, jaxtyping and sympy. Other arguments go to pytest.
"""

import argparse
import collections
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
JAX_FILES = """
    einshape export_back_compat_pallas fusion indexing ops pallas pallas_cost_estimate pallas_error_handling
    pallas_lowering_determinism pallas_shape_poly pallas_vmap tpu_all_gather tpu_fusible_matmul
    tpu_fusible_matmul_with_stateful_fusions tpu_gmm tpu_info tpu_ops tpu_paged_attention_kernel tpu_pallas
    tpu_pallas_async tpu_pallas_call_print tpu_pallas_distributed tpu_pallas_memory_space tpu_pallas_mpmd
    tpu_pallas_pipeline tpu_pallas_random tpu_pallas_state tpu_ragged_paged_attention tpu_side_effects
    tpu_sparsecore_pallas tpu_sparsecore_pallas_distributed tpu_splash_attention_kernel
    tpu_splash_attention_kernel_sharded tpu_trace_value
"""
INFERENCE_FILES = """
    quantized_matmul_kernel ragged_kv_cache_update_v2 ragged_paged_attention_kernel_v2 ragged_paged_attention_kernel_v3
    ragged_paged_attention_kernel_v3_hd64 gmm mla_v2 gdn_attention_v3 gdn_decode_kernel fused_gdn_kernel recurrent_scan
    causal_conv1d fused_moe_v1 dense_gather_reduce ragged_gather_v2 ragged_gather_reduce_v2 ragged_scatter
"""
# By a project's folder of tests: its files of tests, and the list of tests that are excluded from the count.
SUITES = {"tests/pallas": (JAX_FILES, "jax.txt"), "tests/kernels": (INFERENCE_FILES, "tpu-inference.txt")}
OUTCOMES = ("passed", "wrong value", "crashed", "too slow", "failed", "excluded", "skipped")
# Patterns that classify a failure by its message. Hypothesis reports a timeout as a flaky failure.
PATTERNS = {
    "crashed": "crashed while running",
    "too slow": "Timeout|FlakyFailure",
    "wrong value": "ot equal|Mismatched",
}


def outcome_of(report):
    """Returns which of `OUTCOMES` a test had."""
    if report["xfail_reason"] is not None and report["outcome"] != "passed":
        return "excluded"
    if report["outcome"] != "failed":
        return report["outcome"]
    return next((outcome for outcome, pattern in PATTERNS.items() if re.search(pattern, report["message"])), "failed")


def summarize(reports):
    """Prints a table of outcomes by file, and each failure. Returns whether a test failed, or none ran."""
    files = collections.defaultdict(collections.Counter)
    for report in reports:
        for name in (Path(report["test"].partition("::")[0]).stem, "all"):
            files[name][outcome_of(report)] += 1
    files["all"] = total = files.pop("all", collections.Counter())
    print(f"{'':48}", *(f"{outcome:>11}" for outcome in OUTCOMES))
    for name, counts in files.items():
        print(f"{name:48}", *(f"{counts[outcome]:11}" for outcome in OUTCOMES))
    ran = total.total() - total["excluded"] - total["skipped"]
    print(f"\n{total['passed']} of the {ran} tests that can run pass: {total['passed'] / max(ran, 1):.1%}")
    excluded = collections.Counter(report["xfail_reason"] for report in reports if outcome_of(report) == "excluded")
    for reason, count in excluded.most_common():
        print(f"{count:5} excluded: {reason}")
    for report in reports:
        if (outcome := outcome_of(report)) in OUTCOMES[1:5]:
            print(f"{outcome}: {report['test']}: {' '.join(report['message'].split())[:200]}")
    return total["passed"] < ran or not ran


def add_suite_options(parser):
    parser.add_argument("--chip", default="v6e")
    parser.add_argument("--devices", type=int, default=4, help="for the tests that need several")
    parser.add_argument("--files", nargs="+", metavar="NAME", help="without _test.py")
    parser.add_argument("--each", type=int, metavar="N", help="run at most N of each test's sets of parameters")
    parser.add_argument(
        "--first", action="store_true", help="run the first N, which are the smallest, not an even sample"
    )
    parser.add_argument("--jobs", default=str(os.cpu_count()))
    parser.add_argument("--timeout", default="600", help="for each test, in seconds")


def tests_folder(checkout):
    """Returns the folder of a checkout's kernel tests, which also identifies the project."""
    folder = next((folder for folder in SUITES if (checkout / folder).is_dir()), None)
    return folder or sys.exit(f"{checkout} has neither {' nor '.join(SUITES)}")


def run_pytest(checkout, options, log, arguments, **settings):
    """Runs tests of the checkout with no network, and returns how each ended. The plugins read `settings`."""
    log.write_text("", encoding="utf-8")
    settings |= {"checkout": str(checkout), "log": str(log)}
    settings |= {"each": options.each, "first": options.first, "devices": options.devices}
    path = os.pathsep.join(filter(None, [str(HERE / "suites"), os.environ.get("PYTHONPATH")]))
    # With -P the checkout's own `jax` folder does not hide the one that is installed.
    command = ["unshare", "--net", "--map-root-user", sys.executable, "-P", "-m", "pytest", "-q", "--tb=no", "-rN"]
    command += ["-p", "outside", "-p", "no:cacheprovider", "--import-mode=importlib", "--max-worker-restart=99"]
    command += [f"--smalti-interpret={options.chip}", f"-n{options.jobs}", f"--timeout={options.timeout}"]
    variables = {"PYTHONPATH": path, "OUTSIDE_SUITE": json.dumps(settings), "JAX_PLATFORMS": "cpu"}
    subprocess.run([*command, *arguments], cwd=checkout, env=os.environ | variables, check=False)
    return [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    add_suite_options(parser)
    parser.add_argument("--log", type=Path, help="keep a line of JSON for each test here")
    options, others = parser.parse_known_args()
    checkout = options.checkout.resolve()
    folder = tests_folder(checkout)
    names, exclusions = SUITES[folder]
    arguments = [f"--smalti-xfail={HERE / 'suites' / exclusions}"]
    if folder == "tests/pallas":
        arguments.append("--smalti-strict")
    arguments += [f"{folder}/{name}_test.py" for name in options.files or names.split()]
    with tempfile.TemporaryDirectory() as scratch:
        log = (options.log or Path(scratch, "log")).resolve()
        return summarize(run_pytest(checkout, options, log, [*arguments, *others]))


if __name__ == "__main__":
    sys.exit(main())

"""`read_profile` gives each op's own time, from either format, and says what is wrong with any other file."""

import gzip

import jax
import pytest

import smalti
from smalti.profiles import ProfileError, reading
from workloads.profiles import Run, back_to_back, write_trace, write_xplane

WRITERS = {"host.xplane.pb": write_xplane, "host.trace.json.gz": write_trace}
ADD = "%add.1 = f32[8]{0} add(f32[8]{0} %a, f32[8]{0} %b)"
EXP = "%exp = f32[8]{0} exponential(f32[8]{0} %a)"
ONE_OP = {"/device:TPU:0": {"XLA Ops": [Run(ADD, 0, 5)]}}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    return lambda devices: WRITERS[request.param](tmp_path / request.param, devices)


def times(path):
    return [(op.name, op.calls, round(op.seconds * 1e6, 6)) for op in smalti.read_profile(path).ops]


def test_an_op_in_a_loop_counts_once(write):
    outer, inner = (f"%while.{n} = (f32[8]) while((f32[8]) %t), condition=%c, body=%b" for n in (1, 2))
    ops = [
        Run(ADD, 10, 2),
        Run(inner, 10, 7),
        Run(ADD, 13, 3),
        Run(outer, 10, 20.5),
        Run(EXP, 17, 12),
        Run(ADD, 30.5, 1),
    ]
    path = write({"/device:TPU:0": {"XLA Ops": ops, "Async XLA Ops": [Run(EXP, 0, 99)]}})
    assert times(path) == [("exp", 1, 12), ("add.1", 3, 6), ("while.2", 1, 2), ("while.1", 1, 1.5)]
    assert smalti.read_profile(path).seconds == pytest.approx(21.5e-6)


def test_only_the_first_tensor_core_counts(write):
    names = "/host:CPU", "/device:TPU:10", "/device:TPU:2 SparseCore 0", "/device:TPU:2", "/device:TPU:3"
    devices = {name: {"XLA Ops": [Run(ADD, 0, number)]} for number, name in enumerate(names, 1)}
    assert times(write(devices)) == [("add.1", 1, 4)]


def test_ops_have_their_details_and_their_module(write):
    details = {"tf_op": "jit(f)/mlp/add:", "source": "/a/b.py:7", "model_flops": 8, "hlo_category": "elementwise"}
    modules = back_to_back([("jit_f(1)", 10), ("jit_g(2)", 10), ("jit_f(1)", 10)])
    ops = [Run(ADD, start, 4, details) for start in (0, 11, 26)]
    profile = smalti.read_profile(write({"/device:TPU:0": {"XLA Modules": modules, "XLA Ops": ops}}))
    assert [(op.name, op.module, op.calls) for op in profile.ops] == [
        ("add.1", "jit_f(1)", 2),
        ("add.1", "jit_g(2)", 1),
    ]
    assert {name: module.runs for name, module in profile.modules.items()} == {"jit_f(1)": 2, "jit_g(2)": 1}
    op = profile.ops[0]
    assert (op.hlo, op.scope, op.source, op.flops, op.category) == (
        ADD,
        "jit(f)/mlp/add",
        "/a/b.py:7",
        8,
        "elementwise",
    )


def test_events_that_overlap_only_by_the_hosts_clock_are_not_nested(write):
    ops = [Run(ADD, 0, 9, on_device=(0, 5)), Run(EXP, 2, 1, on_device=(5, 5))]
    profile = smalti.read_profile(write({"/device:TPU:0": {"XLA Ops": ops}}))
    assert [(op.seconds, op.device_seconds) for op in profile.ops] == [(9e-6, 5e-6), (1e-6, 5e-6)]


def test_a_folder_gives_the_xplane_of_its_latest_run(tmp_path):
    root = tmp_path / "my logs [1]"
    for run, duration in (("2026_01_02", 2), ("2026_01_01", 1)):
        folder = root / "plugins" / "profile" / run
        folder.mkdir(parents=True)
        write_xplane(folder / "a.xplane.pb", {"/device:TPU:0": {"XLA Ops": [Run(ADD, 0, duration)]}})
        write_trace(folder / "a.trace.json.gz", ONE_OP)
        (folder / "._a.xplane.pb").write_bytes(b"macOS")
    assert times(root) == times(str(root / "plugins" / "profile")) == [("add.1", 1, 2)]
    assert "has 2 runs" in smalti.read_profile(root).notes[0]
    assert times(folder) == [("add.1", 1, 1)]
    (folder / "a.xplane.pb").unlink()
    assert times(folder) == [("add.1", 1, 5)]


def test_a_trace_that_was_unpacked_or_saved_again_is_the_same(tmp_path):
    text = gzip.decompress(write_trace(tmp_path / "a.trace.json.gz", ONE_OP).read_bytes()).decode()
    for name, encoding in (("b.trace.json", "utf-8-sig"), ("c.trace.json.gz", "utf-16")):
        (tmp_path / name).write_text(text.replace("},", "},\r\n"), encoding)
        assert times(tmp_path / name) == [("add.1", 1, 5)]


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ({"/host:CPU": {"python": [Run("f", 0, 1)]}, "/device:GPU:0": {"XLA Ops": [Run(ADD, 0, 1)]}}, "on a GPU"),
        ({"/device:TPU:0": {"XLA Ops": []}}, "no TPU ran an op"),
    ],
)
def test_a_profile_without_ops_of_a_tpu(write, devices, message):
    with pytest.raises(ProfileError, match=message):
        smalti.read_profile(write(devices))


def test_a_real_profile_of_a_cpu(tmp_path):
    with jax.profiler.trace(tmp_path):
        jax.numpy.ones(8).block_until_ready()
    for path in (tmp_path, *tmp_path.rglob("*.*")):
        with pytest.raises(ProfileError, match="recorded on a CPU"):
            smalti.read_profile(path)


def test_a_cut_file(write):
    path = write(ONE_OP)
    data = path.read_bytes()
    for size, message in ((len(data) - 1, "cut short"), (len(data) // 2, "cut short"), (1, "cut short"), (0, "empty")):
        path.write_bytes(data[:size])
        with pytest.raises(ProfileError, match=f"{path.name}: it is {message}"):
            smalti.read_profile(path)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.xplane.pb", "version https://git-lfs.github.com/spec/v1", "no profile"),
        ("a.trace.json", "{}", "'traceEvents' is missing"),
        ("a.trace.json", "[1]", "not a trace"),
        ("a.trace.json", '{"traceEvents": []}', "no events"),
        ("a.trace.json", "[" * 100_000, "not JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_another_kind_of_file(tmp_path, name, contents, message):
    (tmp_path / name).write_text(contents)
    with pytest.raises(ProfileError, match=message):
        smalti.read_profile(tmp_path / name)


def test_a_missing_file(tmp_path):
    for path, message in ((tmp_path / "a.xplane.pb", "No such file"), (tmp_path, "the folder has no")):
        with pytest.raises(ProfileError, match=message):
            smalti.read_profile(path)


def test_the_limit_holds_before_and_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_PROFILE_BYTES", 1 << 20)
    (tmp_path / "a.xplane.pb").write_bytes(bytes(2 << 20))
    (tmp_path / "a.trace.json.gz").write_bytes(gzip.compress(bytes(2 << 20)))
    for name, message in (("a.xplane.pb", "limit of 1 MiB;"), ("a.trace.json.gz", "1 MiB after decompression")):
        with pytest.raises(ProfileError, match=message):
            smalti.read_profile(tmp_path / name)

"""A calibrated target goes to a file, whose path every function, pass and command accepts as a target."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import smalti
from smalti.framework import Pipeline
from smalti.report import report
from smalti.targets import TARGETS, CalibratedTarget, get_system, get_target
from smalti_tools.cli import main

V6E = get_target("v6e")
SLOW = CalibratedTarget.of(V6E, {"step_cycles": 20 * V6E.constants.step_cycles}, "slow")
X = np.ones((512, 128), np.float32)


@pytest.fixture(autouse=True)
def own_targets():
    before = dict(TARGETS)
    yield
    TARGETS.clear()
    TARGETS.update(before)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SLOW.save("2x h100 Chip.json")
    return tmp_path / "2x h100 Chip.json"


def double(x, rows=8):
    def kernel(x_ref, o_ref):
        o_ref[...] = 2 * x_ref[...]

    spec = pl.BlockSpec((rows, 128), lambda i: (i, 0))
    return pl.pallas_call(kernel, X, grid=(len(X) // rows,), in_specs=[spec], out_specs=spec)(x)


def test_a_file_gives_the_chip_back_however_it_was_saved(file):
    assert get_target(file) == get_target(file.name) == SLOW
    assert get_system(f"4x{file}:4x4").name == "4xslow:4x4"
    file.write_text(file.read_text().replace("\n", "\r\n"), "utf-8-sig")
    assert get_target(file.rename("no suffix").name) == SLOW and SLOW.is_checked


def test_chips_of_one_name_stay_apart(file):
    CalibratedTarget.of(V6E, {"step_cycles": 5}, "slow").save("other.json")
    CalibratedTarget.of(V6E, {"step_cycles": 6}, "v6e").save("v6e.json")
    chips = [get_target(path) for path in (file, "other.json", "other.json", "v6e.json")]
    assert [chip.name for chip in chips] == ["slow", "slow-2", "slow-2", "v6e-2"] and get_target("v6e") is V6E


def test_every_function_and_the_pass_take_the_file(file):
    seconds = smalti.estimate(double, X, target=SLOW).seconds
    assert seconds > 2 * smalti.estimate(double, X, target="v6e").seconds
    assert smalti.estimate(double, X, target=file).seconds == seconds
    assert report(double, X, target=file).estimates[0].seconds == seconds
    assert smalti.check(double, X, target=file).ok
    np.testing.assert_array_equal(smalti.interpret(double, target=file)(jnp.asarray(X)), 2 * X)
    module = smalti.lower(double, X, target=file).module
    Pipeline.parse(f'cost-annotate{{target="{file}"}}').run(module)
    assert smalti.cost.read_estimate(module).seconds == seconds


@pytest.mark.parametrize("command", [["report"], ["check"], ["run"], ["tune", "--space", "rows=8,64"]])
def test_every_command_takes_the_file(file, capsys, command):
    assert main([command[0], f"{__file__}:double", "f32[512,128]", *command[1:], "--target", file.name]) == 0
    assert "slow" in TARGETS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"schema": "smalti-report"}, "its schema is not"),
        ({"version": 2}, "has version 2"),
        ({"base": "v99"}, "base 'v99' is unknown"),
        ({"name": "../x"}, "cannot name a target"),
        ({"name": 3}, "must be a string"),
        ({"constant": {}}, "unknown field 'constant'"),
        ({"constants": {"hbm": 1}}, "no constant 'hbm'"),
        *(
            ({"constants": {"overlap": value}}, "a positive number")
            for value in (0, "1", True, np.nan, np.inf, 10**400)
        ),
    ],
)
def test_a_wrong_file_is_rejected(file, changes, message):
    file.write_text(json.dumps(SLOW.to_json() | changes))
    with pytest.raises(ValueError, match=f"Chip.json: .*{message}"):
        get_target(file)


@pytest.mark.parametrize(
    ("contents", "message"), [("", "not JSON"), (" " * 2**21, "past the limit"), (None, "No such")], ids=range(3)
)
def test_a_command_names_the_fault_in_a_file(file, capsys, contents, message):
    file.unlink() if contents is None else file.write_text(contents)
    assert main(["check", f"{__file__}:double", "f32[512,128]", "-t", file.name]) == 1
    assert message in capsys.readouterr().err


def test_a_chip_that_a_file_cannot_hold_is_not_saved(file):
    with pytest.raises(ValueError, match="differs in more"):
        dataclasses.replace(SLOW, vmem_bytes=1 << 20).save(file)
    assert get_target(file) == SLOW and list(file.parent.iterdir()) == [file]

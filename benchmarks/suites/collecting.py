"""The pytest plugin of verdicts.py: stores the first kernel that each test lowers, and ends the test there."""

import base64
import dataclasses
import dis
import json
import re
import sys
import unittest
from unittest import mock

import hypothesis
import pytest
from outside import SETTINGS

import smalti.compat.patches
import smalti.pallas  # noqa: F401
from smalti.compat.interception import Interceptor, current, intercept
from smalti.frontend.check import options_for
from smalti.mosaic.custom_call import serialize

HYPOTHESIS_EXAMPLES = 6
REFERENCE = re.compile(r"(^|_)ref(erence)?(_|$)")


@dataclasses.dataclass(eq=False)
class Test:
    name: str
    kernels: int = 0
    expects_error: bool = False


@dataclasses.dataclass(frozen=True)
class Collector(Interceptor):
    test: Test

    everywhere = True
    changes_kernels = False
    only_checks = True

    def lower_kernel(self, call):
        body = base64.b64encode(serialize(call.module)).decode()
        self.store(kernel=call.name, body=body, options=options_for(call))

    def refuse(self, error, kind, sources):
        if isinstance(error, hypothesis.errors.UnsatisfiedAssumption):
            raise error
        self.store(kernel=sources[-1].func_name, refusal=f"{kind}: {error}"[:300])

    def store(self, **fields):
        entry = {"test": self.test.name, "chip": self.target.name, "expects_error": self.test.expects_error} | fields
        with open(SETTINGS["kernels"], "ab", buffering=0) as file:
            file.write(f"{json.dumps(entry)}\n".encode())
        self.test.kernels += 1
        if hypothesis.currently_in_test_context() and self.test.kernels < HYPOTHESIS_EXAMPLES:
            hypothesis.reject()
        pytest.skip("collected")


class NotComputed(mock.MagicMock):
    """The result of a reference function that was not run. It unpacks into as many values as its caller wants."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        type(self).__iter__ = NotComputed.parts

    def parts(self):
        caller = sys._getframe(1)
        now = next(each for each in dis.get_instructions(caller.f_code) if each.offset == caller.f_lasti)
        return iter([self] * (now.arg if now.opname == "UNPACK_SEQUENCE" else 1))


def skip_references(monkeypatch):
    """tpu-inference's tests run a reference before the kernel, and some take minutes."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("tpu_inference.kernels.", "tests.")):
            for attribute, value in list(vars(module).items()):
                is_public_function = callable(value) and not attribute.startswith("get_")
                if REFERENCE.search(attribute) and is_public_function and not attribute.endswith("_ref"):
                    monkeypatch.setattr(module, attribute, lambda *args, **kwargs: NotComputed())


def note_expected_errors(monkeypatch, test):
    """A kernel that is lowered within `assertRaises` is one that the compiler is expected to reject."""
    original = unittest.case._AssertRaisesContext

    class Context(original):
        def __enter__(self):
            test.expects_error = True
            return super().__enter__()

        def __exit__(self, *exception):
            test.expects_error = False
            return super().__exit__(*exception)

    monkeypatch.setattr(unittest.case, "_AssertRaisesContext", Context)


@pytest.fixture(autouse=True)
def _collect_kernels(request, monkeypatch):
    test = Test(request.node.nodeid)
    skip_references(monkeypatch)
    note_expected_errors(monkeypatch, test)
    with intercept(Collector(current().target, test)):
        yield

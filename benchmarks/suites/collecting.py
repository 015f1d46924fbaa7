"""The pytest plugin of verdicts.py: stores the kernels of the first program that has any, and ends the test."""

import base64
import dataclasses
import dis
import functools
import itertools
import json
import re
import sys
import unittest
from unittest import mock

import hypothesis
import jax
import numpy as np
import pytest
from jax._src import compiler
from outside import SETTINGS

import smalti.pallas  # noqa: F401
from smalti.compat.interception import Interceptor, current, intercept
from smalti.frontend.check import options_for
from smalti.mosaic.custom_call import serialize

HYPOTHESIS_EXAMPLES = 3
REFERENCE = re.compile(r"(^|_)ref(erence)?(_|$)")


@dataclasses.dataclass(eq=False)
class Test:
    """The state of the running test."""

    name: str
    has_kernel: bool = False
    expects_error: bool = False


@dataclasses.dataclass(frozen=True)
class Collector(Interceptor):
    """Appends each kernel, or Pallas's reason to reject it, to the file of kernels."""

    test: Test

    everywhere = True
    changes_kernels = False
    only_checks = True

    def lower_kernel(self, call):
        body = base64.b64encode(serialize(call.module)).decode()
        self.store(kernel=call.name, body=body, options=options_for(call))
        return call.emit(for_reading=True)

    def handle_rejection(self, error, kind, sources):
        self.store(kernel=sources[-1].func_name, rejection=f"{kind}: {error}"[:300])

    def store(self, **fields):
        entry = {"test": self.test.name, "chip": self.target.name, "expects_error": self.test.expects_error} | fields
        with open(SETTINGS["kernels"], "ab", buffering=0) as file:
            file.write(f"{json.dumps(entry)}\n".encode())
        self.test.has_kernel = True


def end_before_compiling(monkeypatch, test):
    """Ends the test, or goes on to Hypothesis's next example, when JAX is about to compile a kernel."""
    compile_program, examples = compiler.compile_or_get_cached, itertools.count(1)

    def compile_or_end(*args, **kwargs):
        if not test.has_kernel:
            return compile_program(*args, **kwargs)
        test.has_kernel = False
        if hypothesis.currently_in_test_context() and next(examples) < HYPOTHESIS_EXAMPLES:
            hypothesis.reject()
        pytest.skip("collected")

    monkeypatch.setattr(compiler, "compile_or_get_cached", compile_or_end)


def skip_random_floats(monkeypatch):
    """Replaces random inputs by zeros, which need no compiling. No kernel runs, so their values do not matter."""

    def zeros_in_place_of(draw):
        def zeros(key, shape=(), dtype=None, *args, **kwargs):
            if isinstance(key, jax.core.Tracer):
                return draw(key, shape, dtype, *args, **kwargs)
            return jax.device_put(np.zeros(shape, dtype or np.float32))

        return zeros

    for name in ("normal", "uniform"):
        monkeypatch.setattr(jax.random, name, zeros_in_place_of(getattr(jax.random, name)))


class NotComputed(mock.MagicMock):
    """The result of a reference function that was not run. It unpacks into as many values as its caller wants."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        type(self).__iter__ = NotComputed.parts

    def parts(self):
        caller = sys._getframe(1)
        now = next(each for each in dis.get_instructions(caller.f_code) if each.offset == caller.f_lasti)
        return iter([self] * (now.arg if now.opname == "UNPACK_SEQUENCE" else 1))


def skipped(reference, *args, **kwargs):
    """Stands in for a reference function. Under `jit` it calls the real one, which is then only traced."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs)))
    return reference(*args, **kwargs) if is_traced else NotComputed()


def skip_references(monkeypatch):
    """Replaces tpu-inference's reference functions, which run before the kernel and can take minutes."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("tpu_inference.kernels.", "tests.")):
            for attribute, value in list(vars(module).items()):
                is_public_function = callable(value) and not attribute.startswith("get_")
                if REFERENCE.search(attribute) and is_public_function and not attribute.endswith("_ref"):
                    monkeypatch.setattr(module, attribute, functools.wraps(value)(functools.partial(skipped, value)))


def note_expected_errors(monkeypatch, test):
    """Marks the kernels that are lowered within `assertRaises`, since the compiler is expected to reject them."""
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
    skip_random_floats(monkeypatch)
    end_before_compiling(monkeypatch, test)
    note_expected_errors(monkeypatch, test)
    with intercept(Collector(current().target, test)):
        yield

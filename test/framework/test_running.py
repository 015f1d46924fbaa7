"""Running pipelines: order, nesting, diagnostics, verification and instrumentation."""

import inspect
import threading
import traceback
from collections.abc import Callable

import pytest
from jaxlib.mlir import ir

from smalti.framework import (
    CompileError,
    Instrumentation,
    MissingPass,
    Pass,
    PassError,
    Pipeline,
    new_context,
    parse_module,
    remark,
    source_line,
    walk,
    warning,
)

SOURCE = """
func.func @f(%x: i32) -> (i32, i32) {
  %0 = arith.addi %x, %x : i32 loc("add"(callsite("/lib/jax/_src/lax.py":9:0 at callsite("mine.py":3:4 at "main.py":8:0))))
  %1 = arith.addi %x, %x : i32
  return %0, %1 : i32, i32
}
func.func private @declared()
func.func @g() { return }
"""  # noqa: E501


class Call(Pass):
    name = "test-call"
    anchor = "func.func"
    function: Callable

    def run(self, op):
        self.function(op)


class Log(Instrumentation):
    def __init__(self):
        self.events = []

    def before_pass(self, step, module):
        self.events.append(f"before {step.name}")

    def after_pass(self, step, module):
        self.events.append(f"after {step.name}")

    def after_pass_failed(self, step, module):
        self.events.append(f"failed {step.name}")


def adds(op):
    return [inner for inner in walk(op) if inner.name == "arith.addi"]


def failure(function, *arguments, **keywords):
    with pytest.raises(CompileError) as raised:
        Pipeline.parse(Call(function=function), "cse").run(parse_module(SOURCE), *arguments, **keywords)
    return raised.value


def jax_context():
    from jax.interpreters import mlir

    return mlir.make_ir_context()


@pytest.mark.parametrize("make_context", [new_context, jax_context])
def test_python_and_native_passes_interleave_on_each_function_with_a_body(make_context):
    seen = []
    count = Call(function=lambda op: seen.append((op.attributes["sym_name"].value, len(adds(op)))))
    Pipeline.parse(count, "func.func(cse)", count).run(parse_module(SOURCE, make_context()))
    assert seen == [("f", 2), ("g", 0), ("f", 1), ("g", 0)]


def test_warnings_and_remarks_come_back_in_order():
    def comment(op):
        for add in adds(op)[:1]:
            warning(add, "careful")
            remark(add.result, "noted")

    found = Pipeline.parse(Call(function=comment)).run(parse_module(SOURCE))
    assert [str(diagnostic) for diagnostic in found] == ["mine.py:3:4: warning: careful", "mine.py:3:4: remark: noted"]


def test_an_error_names_the_op_and_the_users_line_and_stops_the_run():
    def reject(op):
        raise PassError(adds(op)[0], "too wide")

    log = Log()
    error = failure(reject, [log])
    assert str(error) == "mine.py:3:4: error: 'arith.addi': too wide"
    assert error.__cause__ is None
    assert log.events == ["before test-call", "failed test-call"]


def test_an_error_survives_mlirs_own_walk():
    def reject(op):
        raise MissingPass(op, "infer-memref-layout")

    error = failure(lambda func: func.walk(reject))
    assert "run infer-memref-layout first" in error.diagnostics[0].message
    assert error.__cause__ is None


def test_an_error_emitted_through_mlir_fails_the_run():
    assert failure(lambda op: op.location.emit_error("from the C API")).diagnostics[0].message == "from the C API"


def test_a_crash_keeps_its_traceback():
    def buggy_helper(op):
        return {}["key"]

    error = failure(buggy_helper)
    assert "test-call raised KeyError: 'key'" in str(error)
    assert traceback.extract_tb(error.__cause__.__traceback__)[-1].name == "buggy_helper"


def test_an_interrupt_is_not_a_diagnostic():
    def interrupt(op):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Pipeline.parse(Call(function=interrupt)).run(parse_module(SOURCE))


@pytest.mark.parametrize(
    ("verify_each", "blamed", "last"), [(True, "test-call", "test-call"), (False, "the pipeline", "cse")]
)
def test_broken_ir_is_caught_after_the_pass_or_at_the_end(verify_each, blamed, last):
    def retype(op):
        for add in adds(op):
            add.result.set_type(ir.IntegerType.get_signless(8))

    log = Log()
    assert f"does not verify after {blamed}" in str(failure(retype, [log], verify_each=verify_each))
    assert log.events[-1] == f"failed {last}"


def test_instrumentation_can_fail_the_run():
    class Veto(Instrumentation):
        def after_pass(self, step, module):
            raise PassError(module, f"{step.name} changed the results")

    assert "test-call changed the results" in str(failure(lambda op: None, [Veto()]))


def test_threads_keep_their_own_diagnostics():
    barrier, found = threading.Barrier(2, timeout=60), {}

    def compile_as(word):
        def speak(op):
            barrier.wait()
            warning(op, word)

        found[word] = [each.message for each in Pipeline.parse(Call(function=speak)).run(parse_module(SOURCE))]

    threads = [threading.Thread(target=compile_as, args=(word,)) for word in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {"a": ["a", "a"], "b": ["b", "b"]}


def test_a_location_without_a_file_has_no_source_line():
    with new_context():
        assert source_line(ir.Location.name("x", ir.Location.unknown())) is None
        assert source_line(ir.Location.fused([ir.Location.name("x"), ir.Location.file("a.py", 1, 2)])) == ("a.py", 1, 2)


def wrapped_methods():
    return vars(ir._OperationBase)["erase"], vars(ir.InsertionPoint)["insert"]


def is_wrapped():
    return [inspect.isfunction(method) for method in wrapped_methods()]


def run_as_pass(function):
    class Call(Pass):
        def run(self, op):
            function()

    Pipeline.parse(Call()).run(parse_module("module {}"))


def test_the_bindings_are_wrapped_only_while_a_pass_runs():
    seen = []

    def outer():
        run_as_pass(lambda: seen.append(is_wrapped()))
        seen.append(is_wrapped())
        raise ValueError("on purpose")

    assert is_wrapped() == [False, False]
    with pytest.raises(CompileError, match="on purpose"):
        run_as_pass(outer)
    assert seen == [[True, True]] * 2
    assert is_wrapped() == [False, False]


def test_a_pass_stays_guarded_when_one_in_another_thread_ends():
    started, may_end, seen = threading.Event(), threading.Event(), []
    other = threading.Thread(target=run_as_pass, args=[lambda: (started.set(), may_end.wait(60))])

    def outlive_the_other():
        may_end.set()
        other.join()
        seen.append(is_wrapped())

    other.start()
    assert started.wait(60)
    run_as_pass(outlive_the_other)
    assert seen == [[True, True]]
    assert is_wrapped() == [False, False]

"""An analysis is computed once, and again only after something that may have changed the IR."""

from pathlib import Path

import pytest

from smalti.framework import Instrumentation, Pass, Pipeline, Timing, parse_module, walk
from smalti.mosaic import Graph

SCALE = (Path(__file__).parents[2] / "examples/scale.mlir").read_text()
computed = []


def size(function, name=None):
    computed.append(function.attributes["sym_name"].value)
    return sum(name in (None, op.name) for op in walk(function))


class Asks(Pass):
    anchor = "func.func"

    def run(self, op):
        assert self.analysis(size, op) == self.analysis(size, op) == sum(1 for _ in walk(op))


class Keeps(Asks):
    preserves = (size,)


class KeepsAll(Asks):
    preserves = "all"


class KeepsAnother(Asks):
    preserves = (Graph,)


class Heir(Keeps):
    pass


@pytest.mark.parametrize(
    ("steps", "instruments", "times"),
    [
        ([Asks(), Asks()], [], 2),
        ([Keeps(), KeepsAll(), Asks()], [], 1),
        ([KeepsAnother(), Asks()], [], 2),
        ([Keeps(), "cse", Asks()], [], 2),
        ([Keeps(), Heir(), Asks()], [], 3),
        ([Keeps(), Asks()], [Timing()], 1),
        ([Keeps(), Asks()], [Instrumentation()], 2),
    ],
)
def test_how_often_it_is_computed_for_each_function(steps, instruments, times):
    computed.clear()
    Pipeline.parse(*steps).run(parse_module(SCALE), instruments)
    assert computed == ["scale", "rows"] * times


def test_arguments_tell_results_apart():
    class Counts(Pass):
        def run(self, module):
            function = module.regions[0].blocks[0].operations[0]
            found.extend(self.analysis(size, function, name) for name in ("arith.constant", "arith.mulf"))

    found = []
    Pipeline.parse(Counts()).run(parse_module(SCALE))
    assert found == [2, 1]


def test_the_layout_passes_read_each_function_once(monkeypatch):
    read, original = [], Graph.__init__
    monkeypatch.setattr(Graph, "__init__", lambda self, op: read.append(op.name) or original(self, op))
    pipeline = Pipeline.parse("infer-memref-layout,infer-vector-layout,insert-relayouts,apply-vector-layout")
    pipeline.run(parse_module(SCALE))
    assert 1 <= len(read) <= 2

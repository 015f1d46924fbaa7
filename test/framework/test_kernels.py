"""Which function of a module is its kernel, and what its arguments are."""

import itertools

import pytest

from smalti.framework import PassError, parse_module
from smalti.framework.kernels import arguments_of
from smalti.mosaic.kernel import kernel_of

BEST_FIRST = [
    "func.func @core() attributes {tpu.core_type = #tpu.core_type<tc>} { return }",
    "func.func @marked() attributes {scratch_operands = 0} { return }",
    "func.func @returns_nothing() { return }",
    "func.func @index_map(%i: i32) -> i32 { return %i : i32 }",
]


def function_of(text):
    module = parse_module(text)
    return module, kernel_of(module.operation)


@pytest.mark.parametrize(("better", "worse"), list(itertools.combinations(BEST_FIRST, 2)))
def test_the_likelier_kernel_wins_wherever_it_stands(better, worse):
    for text in (better + worse, worse + better):
        _module, function = function_of(text)
        assert f"@{function.attributes['sym_name'].value}(" in better


def test_the_arguments_fall_into_groups():
    refs = ", ".join(f"%r{k}: memref<8xi32>" for k in range(5))
    counts = "iteration_bounds = array<i64: 4, -9223372036854775808>, scalar_prefetch = 1, scratch_operands = {}"
    text = f"func.func @k(%i: i32, %j: i32, {refs}) attributes {{{{{counts}}}}} {{{{ return }}}}"
    _module, function = function_of(text.format(2))
    assert (arguments_of(function).grid, arguments_of(function).windows) == ((4, None), slice(3, 5))
    _module, function = function_of(text.format(5))
    with pytest.raises(PassError, match="too few arguments"):
        arguments_of(function)

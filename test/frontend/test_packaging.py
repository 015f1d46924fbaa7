import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.framework import CompileError, Pipeline, parse_module
from smalti.mosaic.custom_call import is_lowered, read_kernels
from workloads.case import Case, data

X = jax.ShapeDtypeStruct((16, 128), jnp.float32)

DOUBLE = """
!ref = memref<16x128xf32, #tpu.memory_space<vmem>>
func.func @double(%x: !ref, %o: !ref) {
  %zero = arith.constant 0 : index
  %value = vector.load %x[%zero, %zero] : !ref, vector<16x128xf32>
  %sum = arith.addf %value, %value : vector<16x128xf32>
  vector.store %sum, %o[%zero, %zero] : !ref, vector<16x128xf32>
  return
}
"""

DOUBLE_IN_HLO = DOUBLE.replace(
    "%sum = arith.addf %value, %value : vector<16x128xf32>",
    """%tensor = builtin.unrealized_conversion_cast %value : vector<16x128xf32> to tensor<16x128xf32>
    %twice = stablehlo.add %tensor, %tensor : tensor<16x128xf32>
    %sum = builtin.unrealized_conversion_cast %twice : tensor<16x128xf32> to vector<16x128xf32>""",
)

BARRIER = DOUBLE.replace(
    "return", "%b = tpu.sem_barrier : memref<!tpu.semaphore, #tpu.memory_space<semaphore_mem>>\nreturn"
)


def lowered(text):
    module = parse_module(text)
    Pipeline.parse("mosaic-pipeline{target=v5e}").run(module)
    return module


def case(module):
    return Case(smalti.as_tpu_kernel(module, X), (data(X.shape, X.dtype),), lambda x: x + x)


CASES = {
    "plain": lambda: case(DOUBLE),
    "lowered": lambda: case(lowered(DOUBLE)),
    "in_hlo": lambda: case(DOUBLE_IN_HLO),
}


def sent_to_xla(fn):
    (kernel,) = read_kernels(fn.trace(X).lower(lowering_platforms=("tpu",)).compiler_ir())
    return kernel


@pytest.mark.parametrize("name", CASES)
def test_a_module_runs_as_a_function(name):
    case = CASES[name]()
    case.check(smalti.interpret(case.fn)(*case.args))


def test_layout_passes_are_off_exactly_when_the_module_is_lowered():
    def needs_layout_passes(module):
        return sent_to_xla(smalti.as_tpu_kernel(module, X)).config["custom_call_config"].get("needs_layout_passes")

    assert needs_layout_passes(DOUBLE)
    assert not needs_layout_passes(lowered(DOUBLE))
    with smalti.hook("v5e", "mosaic-pipeline"):
        assert not needs_layout_passes(DOUBLE)
        assert is_lowered(sent_to_xla(smalti.as_tpu_kernel(DOUBLE, X)).module)


def test_every_option_reaches_the_call():
    fn = smalti.as_tpu_kernel(
        BARRIER,
        X,
        cost_estimate=pl.CostEstimate(flops=1, transcendentals=2, bytes_accessed=3),
        vmem_limit_bytes=1 << 20,
        internal_scratch_in_bytes=4096,
        flags={"a_flag": 3},
        allow_input_fusion=[True],
        input_output_aliases={0: 0},
        kernel_name='a "name"',
        collective_id=7,
        has_communication=True,
        has_side_effects=True,
    )
    kernel = sent_to_xla(fn)
    fields = kernel.config["custom_call_config"]
    assert (kernel.name, kernel.vmem_limit_bytes) == ('a "name"', 1 << 20)
    assert {"flops": 1, "transcendentals": 2, "bytes_accessed": 3}.items() <= kernel.cost_estimate.items()
    assert (fields["internal_scratch_in_bytes"], fields["collective_id"], fields["has_communication"]) == (
        4096,
        7,
        True,
    )
    assert fields["allow_input_fusion"] == [True]
    assert [flag["flag_type"] for flag in kernel.config["flag_configs"]] == ["a_flag"]
    assert len(kernel.call.attributes["output_operand_aliases"]) == 1
    assert kernel.call.attributes["has_side_effect"].value
    assert kernel.version is not None


def test_a_pallas_kernel_makes_the_round_trip():
    def kernel(order, x, total, twice):
        total[...], twice[...] = x[...] + order[0], x[...] * 2

    def fn(count, order, x):
        rows = pl.BlockSpec((8, 128), lambda i, order: (order[i], 0))
        spec = pltpu.PrefetchScalarGridSpec(1, (count,), [rows], [rows, rows])
        return pl.pallas_call(kernel, [X, X], grid_spec=spec)(order, x)

    args = jnp.int32(2), jnp.array([1, 0]), data(X.shape, X.dtype)
    module = smalti.lower(fn, *args).kernels[0].module
    got = smalti.interpret(smalti.as_tpu_kernel(module, {"total": X, "twice": X}))(*args)
    np.testing.assert_array_equal(got["total"], args[2] + 1)
    np.testing.assert_array_equal(got["twice"], args[2] * 2)


@pytest.mark.parametrize(
    ("module", "out_type", "options", "message"),
    [
        (BARRIER, X, {}, "collective_id has to be specified"),
        (DOUBLE, X, {"collective_id": 0}, "collective_id has to be unspecified"),
        (DOUBLE, [X] * 3, {}, "out_type has 3 arrays, but double has only 2"),
        (DOUBLE, X.update(shape=(8, 128)), {}, r"result 0 .* f32\[16,128\], not f32\[8,128\]"),
        (DOUBLE, X, {"input_output_aliases": {1: 0}}, "cannot alias operand 1 of 1"),
        (DOUBLE, X, {"allow_input_fusion": [True, True]}, "2 entries for 1 operands"),
        (DOUBLE, X, {"cost_estimate": {"flops": 1}}, "lacks transcendentals, bytes_accessed"),
        ("module {}", X, {}, "the module has no kernel"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_bad_arguments(module, out_type, options, message):
    with pytest.raises(ValueError, match=message):
        smalti.as_tpu_kernel(module, out_type, **options)


def test_bad_calls():
    with pytest.raises(CompileError, match="error"):
        smalti.as_tpu_kernel(DOUBLE[:-10], X)
    fn, x = smalti.as_tpu_kernel(DOUBLE, X), jnp.zeros(X.shape)
    with pytest.raises(TypeError, match="takes 1 operands, but got 2"):
        fn(x, x)
    with pytest.raises(ValueError, match=r"operand 0 .* f32\[16,128\], not bf16\[16,128\]"):
        fn(x.astype(jnp.bfloat16))
    with pytest.raises(NotImplementedError, match=r"smalti\.interpret runs it without one"):
        fn(x)

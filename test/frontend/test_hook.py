import concurrent.futures
import contextlib
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import cache_key, compiler
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import smalti
from smalti.framework import CompileError, Pass, PassError, Pipeline, walk
from smalti.mosaic.custom_call import is_lowered, read_kernels

X = jax.ShapeDtypeStruct((32, 256), jnp.float32)


def exponential(name="exponential", dtype=jnp.float32, **options):
    def kernel(x, o):
        o[...] = jnp.exp(x[...] + 1)

    return jax.jit(pl.pallas_call(kernel, X.update(dtype=dtype), name=name, **options))


def sent_to_xla(fn, x=X):
    """The kernels in what JAX hands to XLA for a TPU."""
    return read_kernels(fn.trace(x).lower(lowering_platforms=("tpu",)).compiler_ir())


def is_ours(fn):
    (kernel,) = sent_to_xla(fn)
    assert is_lowered(kernel.module) != kernel.config["custom_call_config"].get("needs_layout_passes", False)
    return kernel.cost_estimate is not None


def test_nothing_is_reused_across_the_edge_of_a_hook():
    fn = exponential()
    assert not is_ours(fn)
    with smalti.hook("v5e"):
        assert is_ours(fn)
    assert not is_ours(fn)


def test_a_hook_ends_with_an_exception():
    fn = exponential()
    with pytest.raises(KeyError), smalti.hook("v5e"):
        assert is_ours(fn)
        raise KeyError
    assert not is_ours(fn)


def test_one_hook_can_be_entered_again_and_decorate():
    fn, hook = exponential(), smalti.hook("v5e")
    for _ in range(2):
        with hook, hook:
            assert is_ours(fn)
    assert hook(is_ours)(fn) and not is_ours(fn)


def test_a_hook_inside_a_jitted_function_takes_the_kernels_traced_under_it():
    def fn(x):
        with smalti.hook("v5e"):
            x = exponential("inside")(x)
        return exponential("outside")(x)

    kernels = sent_to_xla(jax.jit(fn))
    assert {kernel.name: bool(kernel.cost_estimate) for kernel in kernels} == {"inside": True, "outside": False}


def test_the_persistent_caches_key_tells_hooked_programs_from_plain_ones():
    def key(hook):
        with hook:
            module = exponential().trace(X).lower(lowering_platforms=("tpu",)).compiler_ir()
        devices = np.array(jax.devices()[:1])
        return cache_key.get(module, devices, compiler.get_compile_options(1, 1), devices[0].client)

    plain, ours, again = map(key, [contextlib.nullcontext(), smalti.hook("v5e"), smalti.hook("v5e")])
    assert plain != ours == again


def test_equal_hooks_share_lowerings():
    class Count(Pass):
        def run(self, op):
            runs.append(op)

    runs, fn = [], exponential()
    Count.name = "count"
    pipeline = Pipeline.parse(Count(), "mosaic-pipeline")
    for _ in range(2):
        with smalti.hook("v5e", pipeline):
            assert is_ours(fn)
    assert len(runs) == 1


def test_compiler_parameters_are_intact():
    parameters = pltpu.CompilerParams(
        vmem_limit_bytes=1 << 21,
        internal_scratch_in_bytes=4096,
        allow_input_fusion=[True],
        flags={"XLA_TPU_FORCE_LP_LLO_SCHEDULER": True},
        disable_bounds_checks=True,
        has_side_effects=True,
    )
    estimate = pl.CostEstimate(flops=1, transcendentals=2, bytes_accessed=3)
    fn = exponential(
        compiler_params=parameters, cost_estimate=estimate, input_output_aliases={0: 0}, metadata={"a": "b"}
    )
    (theirs,) = sent_to_xla(fn)
    with smalti.hook("v5e"):
        (ours,) = sent_to_xla(fn)
    assert ours.config == theirs.config
    assert (ours.vmem_limit_bytes, ours.cost_estimate["flops"]) == (1 << 21, 1)
    for name in set(theirs.call.attributes) - {"backend_config"}:
        assert str(ours.call.attributes[name]) == str(theirs.call.attributes[name])


def test_a_kernel_without_a_cost_estimate_gets_ours():
    with smalti.hook("v5e"):
        (kernel,) = sent_to_xla(exponential())
    counts = {"flops": X.size, "transcendentals": X.size, "bytes_accessed": 2 * 4 * X.size}
    assert counts.items() <= kernel.cost_estimate.items()


def test_hooks_nest_and_outer_callbacks_see_inner_kernels():
    outer, inner, fn = [], [], exponential()
    with smalti.hook("v6e", callback=outer.append):
        with smalti.hook("v4", "mosaic-pipeline", callback=inner.append):
            sent_to_xla(fn)
        with smalti.hook():
            sent_to_xla(fn)
    assert [kernel.target.name for kernel in outer] == ["v4", "v6e"]
    (kernel,) = inner
    assert (kernel.name, kernel.cost.transcendentals) == ("exponential", X.size)
    assert is_lowered(kernel.module) and not is_lowered(kernel.original)


def test_a_callback_sees_a_kernel_that_an_earlier_hook_lowered():
    seen, fn = [], exponential()
    for _ in range(2):
        with smalti.hook("v5e", callback=seen.append):
            sent_to_xla(fn)
    assert len(seen) == 2


def test_each_thread_has_its_own_hook():
    fn, everyone_is_in = exponential(), threading.Barrier(3)

    def lower(target):
        if target is None:
            everyone_is_in.wait(60)
            return is_ours(fn)
        seen = []
        with smalti.hook(target, callback=seen.append):
            everyone_is_in.wait(60)
            assert is_ours(fn)
        return [kernel.target.name for kernel in seen]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lower, ["v5e", "v6e", None])) == [["v5e"], ["v6e"], False]


def test_pallas_sees_the_target():
    def kernel(x, o):
        o[...] = jnp.full_like(o, pltpu.get_tpu_info().generation)

    fn = jax.jit(lambda x: pl.pallas_call(lambda *refs: kernel(*refs), X)(x))
    for target, generation in ("v4", "4.0"), ("v6e", "6.0"):
        with smalti.hook(target):
            assert generation in str(sent_to_xla(fn)[0].module)


def test_dumps_have_a_folder_for_each_kernel_and_a_file_for_each_pass(tmp_path):
    for _ in range(2):
        with smalti.hook("v5e", "mosaic-pipeline", dump_to=tmp_path / "dumps"):
            sent_to_xla(exponential("../up"))
    folders = sorted(tmp_path.glob("*/*"))
    assert [folder.name for folder in folders] == ["___up.0", "___up.1"]
    files = list(folders[0].rglob("*.mlir"))
    assert len(files) == 1 + len(Pipeline.parse("mosaic-pipeline").steps)
    assert all("test_hook.py" in file.read_text() for file in files)


def test_a_failure_names_the_users_line():
    class Reject(Pass):
        def run(self, op):
            raise PassError(next(inner for inner in walk(op) if inner.name == "math.exp"), "not today")

    Reject.name = "reject"
    with pytest.raises(CompileError, match=r"test_hook\.py:\d+:\d+: error: .*not today"), smalti.hook("v5e", Reject()):
        sent_to_xla(exponential())


@pytest.mark.parametrize(("pipeline", "lowers"), [((), False), (("cse",), False), (("mosaic-pipeline",), True)])
def test_googles_layout_passes_stay_on_unless_the_pipeline_replaces_them(pipeline, lowers):
    with warnings.catch_warnings(action="error"), smalti.hook("v5e", *pipeline):
        (kernel,) = sent_to_xla(exponential())
    assert is_lowered(kernel.module) == lowers != kernel.config["custom_call_config"].get("needs_layout_passes", False)


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="unknown target 'v9'"):
        smalti.hook("v9")
    with pytest.raises(ValueError, match="did you mean 'canonicalize'"):
        smalti.hook("v5e", "canonicalise")
    with pytest.raises(TypeError, match="callback must be a function"):
        smalti.hook(callback=[])
    mismatched = smalti.hook("v5e", "mosaic-pipeline{target=v6e}")
    with pytest.raises(ValueError, match=r"the target is v5e, but .* is for v6e"), mismatched:
        sent_to_xla(exponential())


@pytest.mark.parametrize("pipeline", ["legalize-mosaic", "mosaic-pipeline"])
def test_half_precision_operands_go_as_integers(pipeline):
    with smalti.hook("v5e", pipeline):
        (kernel,) = sent_to_xla(exponential(dtype=jnp.float16), X.update(dtype=jnp.float16))
    assert "xf16" not in str(kernel.module.body.operations[0].type)
    assert [str(value.type) for value in (*kernel.call.operands, *kernel.call.results)] == ["tensor<32x256xi16>"] * 2
    assert kernel.call.parent.verify()


def test_a_sparse_core_kernel_passes_through():
    def body(x, o):
        pltpu.sync_copy(x, o)

    def fn(x):
        mesh = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=1)
        return pl.kernel(body, X, mesh=mesh)(x)

    device = jax.sharding.AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        with warnings.catch_warnings(action="error", category=UserWarning):
            (theirs,) = sent_to_xla(jax.jit(fn))
        with pytest.warns(UserWarning, match="is a SparseCore kernel"), smalti.hook("v6e"):
            (ours,) = sent_to_xla(jax.jit(fn))
    assert (ours.config, str(ours.module)) == (theirs.config, str(theirs.module))

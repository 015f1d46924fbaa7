"""XLA's HLO as input: before optimisation, after it, and damaged."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import smalti
from smalti.framework import CompileError, parse_module
from smalti.report import report
from smalti.targets import TARGETS
from workloads.costs import LAYER, W, X, layer, shape

pytestmark = pytest.mark.filterwarnings("error::smalti.cost.CostWarning")
MIB = 1 << 20
TILED = "{1,0:T(8,128)(2,1)}"
BIG, BIG_IN_VMEM = f"bf16[2048,2048]{TILED}", "bf16[2048,2048]{1,0:T(8,128)(2,1)S(1)}"
ADD = """%add (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %s = f32[] add(%a, %b)
}"""


def unoptimised(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",)).as_text("hlo", debug_info=True)


def module(*lines, before="", heading=""):
    return "\n".join([f"HloModule m, is_scheduled=true{heading}", before, "ENTRY %main {", *lines, "}"])


def estimate(*lines, **parts):
    return smalti.estimate(module(*lines, **parts), target="v6e")


def matmul(name, lhs="%x"):
    return f"%{name} = {BIG} convolution({lhs}, %x), dim_labels=bf_io->bf"


def mesh():
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)


def sharded(*spec):
    return jax.ShapeDtypeStruct((256, 256), jnp.float32, sharding=NamedSharding(mesh(), P(*spec)))


def two_results(x):
    def kernel(x, y, z):
        y[...], z[...] = x[...] @ x[...], x[...]

    return pl.pallas_call(kernel, out_shape=[W, W], input_output_aliases={0: 1})(x)


def mapped(x):
    def body(x):
        return lax.psum(x @ x.T, "a") + lax.all_to_all(x, "b", 0, 0, tiled=True)[:, :128]

    return jax.shard_map(body, mesh=mesh(), in_specs=P("a"), out_specs=P("a"), check_vma=False)(x)


def mapped_twice(x):
    inner = jax.shard_map(lambda x: lax.psum(x @ x.T, "b"), in_specs=P(None, "b"), out_specs=P(), axis_names={"b"})
    return jax.shard_map(inner, mesh=mesh(), in_specs=P("a"), out_specs=P("a"), axis_names={"a"})(x)


def nested(x, w):
    return lax.fori_loop(0, 3, lambda i, x: lax.fori_loop(0, i + 2, lambda _, x: layer(x, w), x), x)


@pytest.mark.parametrize(
    "call",
    [
        lambda: (nested, X, W),
        lambda: (lambda x, w: lax.cond(x[0, 0] > 0, layer, lambda x, _: x, x, w), X, W),
        lambda: (lambda x: lax.top_k(x, 4), X),
        lambda: (lambda x, w: jnp.dot(x, w, precision=lax.DotAlgorithmPreset.BF16_BF16_F32_X3), X, W),
        lambda: (lax.ragged_dot, X, shape(4, 256, 256), jax.ShapeDtypeStruct((4,), jnp.int32)),
        lambda: (two_results, W),
        lambda: (lambda x, w: lax.with_sharding_constraint(x @ w, sharded().sharding), sharded("a", "b"), sharded("b")),
        lambda: (mapped, sharded("a")),
        lambda: (mapped_twice, sharded("a", "b")),
    ],
    ids=["loops", "branch", "top_k", "algorithm", "ragged", "kernel", "sharded", "shard_map", "nested shard_maps"],
)
def test_unoptimised_hlo_costs_what_its_function_does(call):
    direct, read = smalti.estimate(*call()), smalti.estimate(unoptimised(*call()))
    for figure in ("flops", "bytes_accessed", "ici_bytes", "devices", "peak_hbm_bytes"):
        assert getattr(read, figure) == getattr(direct, figure), figure
    assert read.seconds == pytest.approx(direct.seconds) and direct.seconds > 0


def test_donations_and_names_of_arguments_are_read():
    lowered = jax.jit(lambda cache, row: cache.at[0].set(row), donate_argnums=0).lower(W, shape(256))
    found = smalti.estimate(lowered.as_text("hlo", debug_info=True))
    assert found.peak_hbm_bytes == 4 * 257 * 256
    assert "argument row" in [live.name for live in found.live]


def test_a_program_compiled_for_a_cpu_keeps_its_lines_and_says_whose_it_is():
    def model(x, w):
        with jax.named_scope("stack"):
            return lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=5)[0]

    compiled = jax.jit(model).lower(X, W).compile()
    found = smalti.estimate(compiled, target="v6e")
    assert found.matmul_flops == found.scopes["stack"].matmul_flops == 5 * LAYER
    assert (found.lines[0].file, found.lines[0].line) == (__file__, model.__code__.co_firstlineno + 2)
    assert [each.runs for each in found.instructions.values() if each.matmul_flops == LAYER] == [5]
    assert any("compiled for a CPU" in note for note in found.notes)
    assert report(compiled, target="v6e").estimates[0].seconds == found.seconds
    with pytest.raises(TypeError, match="only a function takes arguments"):
        smalti.estimate(compiled, X, W)


def test_a_partitioned_program_is_that_of_one_device():
    found = smalti.estimate(jax.jit(mapped).lower(sharded("a")).compile())
    assert (found.devices, found.per_device, found.matmul_flops) == (4, True, 2 * 128 * 256 * 128)
    assert {each.kind: len(each.axes) for each in found.collectives} == {"all_reduce": 1, "all_to_all": 1}
    assert len(found.ici_bytes) == 2


@pytest.mark.parametrize("stage", ["before_optimizations", "cpu_after_optimizations"])
def test_the_files_of_a_dump_have_the_flops_and_collectives_of_their_function(stage, tmp_path):
    def step(x, w):
        y = lax.fori_loop(0, 3, lambda _, x: lax.with_sharding_constraint(jnp.tanh(x @ w), x_split), x)
        return jax.shard_map(lambda y: lax.psum(y, "a"), mesh=mesh(), in_specs=P("a"), out_specs=P())(y), w

    x_split = sharded("a").sharding
    call = jax.jit(step, out_shardings=(sharded().sharding, x_split)), sharded("a"), sharded()
    call[0].lower(*call[1:]).compile(compiler_options={"xla_dump_to": str(tmp_path)})
    (path,) = tmp_path.glob(f"*.{stage}.txt")
    direct, read = smalti.estimate(*call), smalti.estimate(path)
    assert (read.per_device, read.matmul_flops) == (True, direct.matmul_flops)
    assert list(read.ici_bytes.values()) == list(direct.ici_bytes.values()) == [128 * 256 * 4]


def test_xlas_fusions_are_kept():
    fused = f"%fused {{\n %p = {BIG} parameter(0)\n %e = {BIG} exponential(%p)\n ROOT %n = {BIG} negate(%e)\n}}"
    one = estimate(f"%x = {BIG} parameter(0)", f"%f = {BIG} fusion(%x), kind=kLoop, calls=%fused", before=fused)
    two = estimate(f"%x = {BIG} parameter(0)", f"%e = {BIG} exponential(%x)", f"%n = {BIG} negate(%e)")
    assert (one.bytes_accessed, list(one.instructions)) == (16 * MIB, ["f"])
    assert (two.bytes_accessed, list(two.instructions)) == (32 * MIB, ["e", "n"])
    assert sum(each.seconds for each in two.instructions.values()) == pytest.approx(two.seconds)


def test_a_fusion_reads_and_writes_only_the_slices_that_it_touches():
    row = f"bf16[16,2048]{TILED}"
    fused = f"""%fused {{
      %p = {BIG} parameter(0)
      %i = s32[] parameter(1)
      %s = {row} dynamic-slice(%p, %i, %i), dynamic_slice_sizes={{16,2048}}
      %n = {row} negate(%s)
      %u = {BIG} dynamic-update-slice(%p, %n, %i, %i)
      ROOT %b = bf16[1,2048,2048]{{2,1,0:T(8,128)(2,1)}} bitcast(%u)
    }}"""
    found = estimate(
        f"%x = {BIG} parameter(0)",
        "%i = s32[]{:T(128)S(6)} parameter(1)",
        "%f = bf16[1,2048,2048]{2,1,0:T(8,128)(2,1)} fusion(%x, %i), kind=kLoop, calls=%fused",
        before=fused,
        heading=", input_output_alias={ {}: (0, {}, may-alias) }",
    )
    assert (found.bytes_accessed, found.peak_hbm_bytes) == (2 * 2 * 16 * 2048, 8 * MIB)


def test_layouts_decide_the_padding_and_what_a_reshape_moves():
    def moved(layout, op):
        found = estimate(f"%x = f32[1024,1]{layout} parameter(0)", f"%y = f32[1024]{{0:T(1024)}} {op}(%x)")
        return found.bytes_accessed

    assert moved("{1,0:T(8,128)}", "reshape") == 4 * 1024 * (128 + 1)
    assert moved("{1,0:T(8,128)S(1)}", "reshape") == 4 * 1024
    assert moved("{0,1:T(1,128)}", "bitcast") == 0


def test_joining_the_slices_of_a_prefetch_is_free():
    half = "bf16[1024,2048]{1,0:T(8,128)(2,1)S(1)}"
    lines = [f"%x = {BIG} parameter(0)"]
    for at in 0, 1024:
        lines.append(f"%start{at} = (({BIG}), {half}, s32[]) slice-start(%x), slice={{[{at}:{at + 1024}], [0:2048]}}")
    lines += [f"%done{at} = {half} slice-done(%start{at})" for at in (0, 1024)]
    found = estimate(
        *lines, f'%whole = {BIG_IN_VMEM} custom-call(%done0, %done1024), custom_call_target="ConcatBitcast"'
    )
    assert (list(found.instructions), found.bytes_accessed) == (["done0", "done1024"], 8 * MIB)


def test_a_prefetch_is_waited_for_only_if_no_work_hides_it():
    start = f"%copy-start = ({BIG_IN_VMEM}, {BIG}, u32[]{{:S(2)}}) copy-start(%w)"
    done = f"%copy-done = {BIG_IN_VMEM} copy-done(%copy-start)"
    given = f"%x = {BIG_IN_VMEM} parameter(0)", f"%w = {BIG} parameter(1)"
    hidden = estimate(*given, start, matmul("first"), done, matmul("second", "%copy-done"))
    exposed = estimate(*given, matmul("first"), start, done, matmul("second", "%copy-done"))
    assert hidden.instructions["copy-done"].seconds == 0
    wait = exposed.instructions["copy-done"].seconds
    assert 1 < wait / (8 * MIB / TARGETS["v6e"].hbm_bytes_per_second) < 1.5
    assert exposed.seconds - hidden.seconds == pytest.approx(wait)
    assert hidden.peak_host_bytes == 0
    assert hidden.bytes_accessed == exposed.bytes_accessed == 3 * 8 * MIB


SHARD = f"bf16[512,2048]{TILED}"
GATHER = "all-gather(%w), channel_id=1, replica_groups=[1,4]<=[4], dimensions={0}, use_global_device_ids=true"
GATHERING = f"%w = {SHARD} parameter(0)\n %g = {BIG} {GATHER}"
ASYNCHRONOUS = {
    "start and done": (
        "",
        f"%start = ({SHARD}, {BIG}) {GATHER.replace('gather(', 'gather-start(')}",
        f"%done = {BIG} all-gather-done(%start)",
    ),
    "offloaded": (
        f'%offloaded {{\n {GATHERING}\n}}, execution_thread="sparsecore"',
        f'%start = (({SHARD}), {BIG}) async-start(%w), async_execution_thread="sparsecore", calls=%offloaded',
        f"%done = {BIG} async-done(%start)",
    ),
    "in fusions": (
        f'%begin {{\n {GATHERING}\n %c = ({SHARD}, {BIG}) custom-call(%g), custom_call_target="AsyncCollectiveStart"'
        f'\n}}\n%end {{\n {GATHERING}\n %c = {BIG} custom-call(%w, %g), custom_call_target="AsyncCollectiveDone"\n}}',
        f"%start = ({SHARD}, {BIG}) fusion(%w), kind=kCustom, calls=%begin\n"
        f"%same = {SHARD} get-tuple-element(%start), index=0",
        f"%done = {BIG} fusion(%same), kind=kCustom, calls=%end",
    ),
}


@pytest.mark.parametrize(("before", "start", "done"), ASYNCHRONOUS.values(), ids=ASYNCHRONOUS)
def test_a_collective_overlaps_what_lies_between_its_start_and_its_end(before, start, done):
    given = f"%x = {BIG} parameter(0)", f"%w = {SHARD} parameter(1)"
    early = estimate(*given, start, matmul("first"), done, matmul("second", "%done"), before=before)
    late = estimate(*given, matmul("first"), start, done, matmul("second", "%done"), before=before)
    assert early.ici_bytes == late.ici_bytes == {"devices": 3 * 2 * MIB}
    assert late.seconds - early.seconds == pytest.approx(late.instructions["first"].seconds)
    assert late.instructions["done"].seconds > late.instructions["first"].seconds


def test_a_collective_that_several_fusions_advance_counts_once():
    before, start, done = ASYNCHRONOUS["in fusions"]
    before += f"\n%advance {{\n {GATHERING}\n %n = {SHARD} negate(%w)\n %t = ({SHARD}, {BIG}) tuple(%n, %g)\n}}"
    middle = f"%middle = ({SHARD}, {BIG}) fusion(%same), kind=kOutput, calls=%advance"
    found = estimate(f"%w = {SHARD} parameter(0)", start, middle, done, before=before)
    assert [each.count for each in found.collectives] == [1]
    assert found.instructions["middle"].bytes_accessed == 2 * 2 * MIB


def test_a_collective_that_another_iteration_waits_for_counts_once():
    flight, pairs = f"({BIG}, {BIG}, u32[], u32[])", "channel_id=1, source_target_pairs={{0,1},{1,0}}"
    found = estimate(
        f"%earlier = {flight} parameter(0)",
        f"%done = {BIG} collective-permute-done(%earlier)",
        f"%start = {flight} collective-permute-start(%done), {pairs}",
    )
    assert [(each.kind, each.count, each.bytes) for each in found.collectives] == [("collective_permute", 1, 8 * MIB)]


def test_an_all_reduce_that_is_fused_with_a_slice_is_a_reduce_scatter():
    fused = f"""{ADD}
    %all-reduce-scatter {{
      %p = {BIG} parameter(0)
      %r = {BIG} all-reduce(%p), channel_id=1, replica_groups={{}}, use_global_device_ids=true, to_apply=%add
      %i = u32[] partition-id()
      ROOT %s = {SHARD} dynamic-slice(%r, %i, %i), dynamic_slice_sizes={{512,2048}}
    }}"""
    lines = f"%x = {BIG} parameter(0)", f"%f = {SHARD} fusion(%x), kind=kCustom, calls=%all-reduce-scatter"
    found = estimate(*lines, before=fused, heading=", num_partitions=4")
    assert ([each.kind for each in found.collectives], found.ici_bytes) == (["reduce_scatter"], {"devices": 6 * MIB})


def test_tuple_elements_may_be_abbreviated():
    lines = f"%t = (s32[], ({BIG}, {SHARD})) parameter(0)", f"%y = {SHARD} negate(%t#1#1)"
    assert estimate(*lines).bytes_accessed == 2 * 2 * MIB


def test_mixed_precision_is_read():
    found = estimate(
        "%x = bf16[1024]{0:T(1024)} parameter(0)",
        "%y = f32[1024]{0:T(1024)} parameter(1)",
        "%sum = f32[1024]{0:T(1024)} add(%x, %y)",
        "%both = (bf16[1024], f32[1024]) all-reduce(%x, %sum), replica_groups={{0,1}}, to_apply=%add",
        before=ADD,
    )
    assert found.instructions["sum"].bytes_accessed == (2 + 4 + 4) * 1024
    assert found.ici_bytes == {"devices": (2 + 4) * 1024}


def test_a_copy_from_the_host_takes_the_host_link():
    found = estimate("%x = bf16[2048,2048]{1,0:T(8,128)(2,1)S(5)} parameter(0)", f"%y = {BIG} copy(%x)")
    assert (found.bound, found.peak_hbm_bytes, found.peak_host_bytes) == ("host link", 8 * MIB, 8 * MIB)
    assert found.seconds > 8 * MIB / TARGETS["v6e"].host_bytes_per_second


@pytest.mark.parametrize(
    ("lhs", "rhs", "result", "window"),
    [
        ("8,512,256", "8,256,1024", "8,512,1024", "size=8 stride=7 lhs_dilate=8}, dim_labels=0bf_0io->0bf"),
        ("4096,256,1", "8,256,128", "4096,8,128", "size=8 pad=7_7 rhs_reversal=1}, dim_labels=bf0_0io->b0f"),
        ("4,4096,64", "4,64,1024", "1,4096,1024", "size=4}, dim_labels=0bf_0io->0bf"),
    ],
    ids=["batch", "columns", "depth"],
)
def test_the_convolution_that_xla_makes_of_a_dot_fills_the_mxu_as_the_dot_does(lhs, rhs, result, window):
    found = estimate(
        f"%x = bf16[{lhs}] parameter(0)",
        f"%w = bf16[{rhs}] parameter(1)",
        f"%y = bf16[{result}] convolution(%x, %w), window={{{window}",
    )
    dot = smalti.estimate(
        jnp.dot, *(jax.ShapeDtypeStruct(n, jnp.bfloat16) for n in [(4096, 256), (256, 1024)]), target="v6e"
    )
    assert found.matmul_flops == dot.matmul_flops
    assert found.unit_seconds["matrix"] == pytest.approx(dot.unit_seconds["matrix"])


def loop(limit, config=""):
    state = f"(s32[], s32[], {BIG})"
    parts = f"""%p = {state} parameter(0)
      %i = s32[] get-tuple-element(%p), index=0
      %n = s32[] get-tuple-element(%p), index=1"""
    before = f"""%test {{
      {parts}
      ROOT %less = pred[] compare(%i, %n), direction=LT
    }}
    %body {{
      {parts}
      %x = {BIG} get-tuple-element(%p), index=2
      {matmul("y")}
      %one = s32[] constant(1)
      %same = s32[] copy(%i)
      %next = s32[] add(%same, %one)
      ROOT %t = {state} tuple(%next, %n, %y)
    }}"""
    return estimate(
        f"%x = {BIG} parameter(0)",
        "%zero = s32[] constant(0)",
        limit,
        f"%t = {state} tuple(%zero, %n, %x)",
        f"%loop = {state} while(%t), condition=%test, body=%body{config}",
        before=before,
    )


def test_a_trip_count_is_solved_for_or_stated_and_never_made_up():
    left_out = (
        "%table = s32[64]{0} constant({...})\n%first = s32[1] slice(%table), slice={[0:1]}\n%n = s32[] reshape(%first)"
    )
    assert loop("%n = s32[] constant(7)").instructions["y"].runs == 7
    assert loop(left_out, ', backend_config={"known_trip_count":{"n":"9"}}').instructions["y"].runs == 9
    with pytest.warns(smalti.cost.CostWarning, match="unknown trip count"):
        loop(left_out)


@pytest.mark.parametrize("offset", [0, 1])
def test_stack_frames_are_followed_out_of_libraries(offset):
    tables = f"""
FileNames
1 "/app/m\\303\\266del.py"
2 "/venv/site-packages/flax/linear.py"

FunctionNames
1 "f"

FileLocations
1 {{file_name_id=1 function_name_id=1 line=12 column=4}}
2 {{file_name_id=2 function_name_id=1 line=500 column=4}}

StackFrames
1 {{file_location_id=1 parent_frame_id={offset}}}
2 {{file_location_id=2 parent_frame_id={1 + offset}}}
"""
    found = estimate(
        f"%x = {BIG} parameter(0)",
        f'{matmul("y")}, metadata={{op_name="jit(f)/a \\"{{name,/dot_general" stack_frame_id=2}}',
        f"%z = {BIG} copy(%y)",
        f'%old = {BIG} negate(%z), metadata={{op_name="jit(f)/neg" source_file="/app/old.py" source_line=3}}',
        f"%last = {BIG} copy(%old)",
        before=tables,
    )
    places = {name: (each.file, each.line) for name, each in found.instructions.items()}
    assert places == {"y": ("/app/mödel.py", 12)} | dict.fromkeys(["z", "old", "last"], ("/app/old.py", 3))
    assert list(found.scopes) == ['a "{name,']


def test_a_gpus_matmul_is_read_from_its_call_of_cublas():
    numbers = '{"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["0"]}'
    text = module(
        "%x = bf16[512,256]{1,0} parameter(0)",
        "%w = bf16[256,128]{1,0} parameter(1)",
        '%y = (bf16[512,128]{1,0}, s8[64]{0}) custom-call(%x, %w), custom_call_target="__cublas$gemm",',
        f'    backend_config={{"gemm_backend_config":{{"dot_dimension_numbers":{numbers}}}}}',
    )
    assert smalti.estimate(text, target="h100").matmul_flops == 2 * 512 * 256 * 128
    assert any("compiled for a GPU" in note for note in smalti.estimate(text, target="v5e").notes)


SMALL = module(f"%x = {BIG} parameter(0)", matmul("y"), before=ADD)


def test_a_file_as_people_save_it(tmp_path):
    path = tmp_path / "module_0001.jit f.after_optimizations.txt"
    path.write_bytes(("\ufeff" + SMALL).replace("\n", "\r\n").encode())
    for found in smalti.estimate(path), smalti.estimate(str(path)), report(str(path)).estimates[0]:
        assert found.seconds == smalti.estimate(SMALL).seconds
        assert (found.lines[0].file, found.lines[0].line) == (str(path), 9)


def test_what_was_read_can_be_printed_and_read_again():
    printed = parse_module(SMALL).operation.get_asm(enable_debug_info=True)
    assert smalti.estimate(printed) == smalti.estimate(SMALL)


def test_hlo_that_is_cut_anywhere_is_rejected():
    for end in range(len("HloModule"), len(SMALL)):
        with pytest.raises(CompileError, match="HLO"):
            parse_module(SMALL[:end])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the input is empty"),
        ("BufferAssignment:\nallocation 0: size 4", "neither MLIR nor HLO text"),
        (SMALL[:-20], "-:9:1: error: the HLO is cut short"),
        (f"{SMALL}\n{SMALL}", "-:11:1: error: a second HloModule starts here"),
        (SMALL.replace("(%x,", "(%z,"), "-:9:1: error: %y uses %z, which the HLO does not define"),
        (SMALL.replace("%b = f32[] parameter(1)", "%b = f32[] parameter(2)"), "-:4:1: error: %b has a number"),
        (SMALL.replace("add(%a, %b)", "get-tuple-element(%a), index=0"), "-:5:1: error: %s takes an element"),
        (SMALL.replace("is_scheduled=true", "frontend_attributes={xla.sdy.meshes={m = 1 2}}"), "read the shardings"),
        (SMALL.replace("convolution", "involution"), "-:9:1: error: cannot read %y in the HLO: .*involution"),
        (SMALL.replace("%y = bf16[2048", "%y = bf16[2047"), "-:9:1: error: cannot read %y in the HLO"),
    ],
)
def test_bad_text_gets_its_line_and_its_cause(text, message):
    with pytest.raises(CompileError, match=message):
        smalti.estimate(text)

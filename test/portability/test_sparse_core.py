"""`smalti.check` on SparseCore kernels. A line that a finding must name ends in `# Here.`"""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import smalti
from smalti.targets import TARGETS
from workloads.sparse_core import QUIET, gather_rows, in_vmem, ints, on_subcores, subcore, vmem

pytestmark = pytest.mark.filterwarnings(QUIET)

X = ints(8)


def findings(fn, *arrays, target="v6e"):
    """Returns each finding's severity and kind. The verdict must be the same for the lowered program."""
    verdicts = (
        smalti.check(fn, *arrays, target=target),
        smalti.check(smalti.lower(fn, *arrays, target=target)),
    )
    direct, stored = ([(one.severity, one.kind) for one in (*verdict.errors, *verdict.risks)] for verdict in verdicts)
    assert direct == stored
    return direct


def marked_line(function):
    source, first = inspect.getsourcelines(function)
    return next(first + at for at, text in enumerate(source) if text.endswith("# Here.\n"))


def copy_through(x, out, *buffers):
    for buffer in buffers:
        pltpu.sync_copy(x, buffer.at[0, :8])
        pltpu.sync_copy(buffer.at[0, :8], out)


def test_each_chips_figures_are_jaxs():
    for chip in TARGETS.values():
        seen = []
        smalti.lower(lambda: seen.append(pltpu.get_tpu_info().sparse_core), target=chip)  # noqa: B023
        if chip.sparse_core or seen[0]:
            ours, theirs = chip.sparse_core, seen[0]
            assert (ours.cores, ours.subcores, ours.lanes) == (theirs.num_cores, theirs.num_subcores, theirs.num_lanes)
            if jax.__version_info__ >= (0, 12, 2):
                assert ours.vmem_bytes == theirs.vmem_capacity_bytes
                assert ours.dma_granule_bytes == theirs.dma_granule_size_bytes


def test_a_subcores_vmem_depends_on_the_chip():
    exact, over = (on_subcores(copy_through, X, vmem(rows, 128)) for rows in (512, 520))
    assert findings(exact, X) == []
    assert findings(over, X) == [("error", "sc-vmem")]
    assert findings(over, X, target="7x") == []
    assert "266,240 bytes of 262,144" in smalti.check(over, X, target="v6e").errors[0].reason


def test_shared_vmem_is_striped_over_the_subcores():
    def fn(rows):
        return on_subcores(copy_through, X, vmem(256, 128), pltpu.VMEM_SHARED((rows, 128), jnp.int32))

    assert findings(fn(16 * 256), X) == []
    assert findings(fn(16 * 264), X) == [("error", "sc-vmem")]


def test_padding_counts_only_under_the_tensor_cores_tiling():
    assert findings(on_subcores(copy_through, X, vmem(1024, 8)), X) == [("risk", "sc-padding")]
    assert findings(on_subcores(copy_through, X, vmem(1024, 8), use_tc_tiling_on_sc=False), X) == []


def test_a_scalar_can_be_taken_from_a_vector():
    def body(x, out):
        out[...] = x[...] + x[...][3]

    assert findings(in_vmem(body, X), X) == []


def test_a_gather_needs_the_layout_passes_off():
    def body(x, out):
        out[...] = plsc.load_gather(x, [x[...]])  # Here.

    assert findings(in_vmem(body, X), X) == []
    (risk,) = smalti.check(in_vmem(body, X, needs_layout_passes=True), X, target="v6e").risks
    assert (risk.kind, risk.line) == ("sc-layout", marked_line(body))


def test_without_the_layout_passes_a_vector_is_one_register():
    def body(x, out):
        out[...] = jnp.concatenate([x[...], x[...]])[4:12]

    assert findings(in_vmem(body, X), X) == [("risk", "sc-shape")]
    assert findings(in_vmem(body, X, needs_layout_passes=True), X) == []


def test_a_load_that_pallas_rejects_for_this_chip_is_an_error_at_its_line():
    def body(x, out):
        y = x[...]  # Here.
        out[...] = y

    (error,) = smalti.check(in_vmem(body, X), X, target="7x").errors
    assert "(16,)" in error.reason and (error.file, error.line) == (__file__, marked_line(body))


@pytest.mark.parametrize(
    ("dtype", "width", "want"),
    [
        (jnp.float32, 128, []),
        (jnp.bfloat16, 128, [("error", "sc-indirect-type")]),
        (jnp.int32, 64, [("risk", "sc-row")]),
    ],
)
def test_the_rows_of_an_indirect_dma(dtype, width, want):
    assert findings(gather_rows, jax.ShapeDtypeStruct((64, width), dtype), ints(256)) == want


@pytest.mark.parametrize(("size", "want"), [(8, []), (4, [("risk", "sc-granule")])])
def test_a_dma_starts_at_a_granule(size, want):
    def kernel(x, out):
        part = pl.ds(subcore() * size, size)
        pltpu.sync_copy(x.at[part], out.at[part])

    assert findings(on_subcores(kernel, ints(128), subcores=16), ints(128)) == want

"""XLA's flags change the limits in the same way for `check`, `estimate`, `tune` and the hook."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.cost import CostWarning
from smalti.framework import CompileError
from smalti.targets import get_target
from smalti.targets.flags import environment_flags, with_flags
from workloads.rejected import S, apply, bump, copy_of, ones

LIMIT, TALL = "xla_tpu_scoped_vmem_limit_kib", "xla_tpu_enable_large_2nd_minor_layout_for_x16"
X = S((2560, 2048), jnp.float32)  # With its result, 40 MiB.
MIB = 1 << 20


@pytest.mark.parametrize(
    ("text", "mib", "is_tall"),
    [
        ("", 32, False),
        (f"--{LIMIT}=98304", 96, False),
        (f" --other=1\t-{LIMIT} 65536 --{TALL}", 64, True),
        (f"--{LIMIT}=1024 --{LIMIT}='2048' --{TALL}=TRUE --no{TALL}", 2, False),
        (f"--{LIMIT}=-1 --{TALL}=1", 32, True),
        (f"--{LIMIT}=999999 --not_{LIMIT}=1", 128, False),
    ],
)
def test_spellings(text, mib, is_tall, monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", text)
    chip = with_flags(get_target("v6e"), environment_flags())
    assert (chip.vmem_limit(None), chip.tall_operands) == (mib * MIB, is_tall)


@pytest.mark.parametrize("text", [f"--{LIMIT}=96M", f"--{LIMIT}", f"--{TALL}=maybe"])
def test_a_malformed_flag_is_named(text, monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", text)
    with pytest.raises(ValueError, match="XLA's flag xla_tpu_"):
        smalti.check(*apply(bump, X))


@pytest.mark.parametrize("place", ["environment", "jit", "kernel"])
def test_the_flag_raises_the_limit_everywhere(place, monkeypatch):
    flags = {LIMIT: 98304}
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{LIMIT}={98304 if place == 'environment' else 1024}")
    fn, _ = apply(bump, X, compiler_params=pltpu.CompilerParams(flags=flags if place == "kernel" else None))
    fn = jax.jit(fn, compiler_options=flags) if place == "jit" else fn
    assert smalti.check(fn, X, target="v6e").ok
    assert smalti.estimate(fn, X, target="v6e").kernels[0].vmem_limit_bytes == 96 * MIB
    assert len(smalti.tune(lambda: fn, [{}], X, target="v6e", processes=1)) == 1


def test_the_hook_and_modules_see_the_flag_and_a_kernels_own_limit_wins(monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{LIMIT}=98304")
    seen, (fn, _) = [], apply(bump, X)
    with smalti.hook("v6e", callback=seen.append):
        jax.jit(fn).trace(X).lower(lowering_platforms=("tpu",))
    assert seen[0].cost.fits and smalti.check(smalti.lower(fn, X, target="v6e")).ok
    limited, _ = apply(bump, X, compiler_params=pltpu.CompilerParams(vmem_limit_bytes=MIB))
    assert [error.kind for error in smalti.check(limited, X, target="v6e").errors] == ["vmem"]


def test_a_memory_error_names_settings_that_make_it_fit(monkeypatch):
    fn, _ = apply(bump, X)
    settings = rf"vmem_limit_bytes={40 * MIB} .*--{LIMIT}=40960 in LIBTPU_INIT_ARGS"
    (error,) = smalti.check(fn, X, target="v6e").errors
    with pytest.warns(CostWarning, match=settings):
        smalti.estimate(fn, X, target="v6e")
    with pytest.warns(CostWarning, match=settings):
        smalti.tune(lambda: fn, [{}], X, target="v6e", processes=1)
    assert f"--{LIMIT}=40960" in error.advice
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{LIMIT}=40960")
    assert smalti.check(fn, X, target="v6e").ok
    assert "more than the chip's 16 MiB" in smalti.check(fn, X, target="v4").errors[0].advice


@pytest.mark.parametrize("is_tall", [False, True])
def test_check_and_the_hook_agree_on_tall_tiles(is_tall, monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{TALL}={is_tall}")
    fn, x = copy_of(np.s_[8:32], ones(64, 256, dtype=jnp.bfloat16))
    try:
        with smalti.hook("v6e"):
            jax.jit(fn).trace(x).lower(lowering_platforms=("tpu",))
        is_accepted = True
    except CompileError:
        is_accepted = False
    assert smalti.check(fn, x, target="v6e").ok == is_accepted != is_tall

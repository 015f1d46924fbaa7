"""smalti patches JAX only as far as each feature needs, and survives a JAX that lacks an optional target."""

import concurrent.futures
import importlib
import json
import pkgutil
import subprocess
import sys
import threading
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import smalti.compat
from smalti.compat.patches import Attribute, Patch, apply, wrapped
from smalti.compat.private import PrivateModule, UnsupportedJaxError


def declared_patches():
    for module in pkgutil.walk_packages(smalti.compat.__path__, "smalti.compat."):
        for name, value in vars(importlib.import_module(module.name)).items():
            if name.endswith("PATCHES"):
                yield from value


OPTIONAL = sorted({patch.target.path for patch in declared_patches() if patch.optional})
ONLY_READ = [
    "jax._src.pallas.mosaic.error_handling:MosaicError",
    "jax._src.pallas.mosaic.lowering:_slice_memref",
    "jax._src.state.discharge:_addupdate_discharge",
    "jax._src.frozen_dict:FrozenDict",
    "jax._src.tpu_custom_call:_tpu_custom_call_lowering",
    "jax._src.pallas.mpmd:_mpmd_map_tpu_lowering",
]
REQUIRED = "jax._src.pallas.mpmd:mpmd_map_p"

CAPTURE = "lower_module_to_custom_call pallas_call_p mpmd_map_p tpu_custom_call_p"
SOURCE_LINES = "source_info_to_location _emit_detached_func tracing_grid_env"
EXTENSIONS = "CoreType.TC aval_to_ir_type _check_block_mappings _trace_kernel_to_jaxpr _bitcast_memref _reshape_memref"
AS_THE_CHIP = """get_device_kind get_num_device_cores get_abstract_mesh get_backend canonicalize_platform local_devices
process_count platform_index_p cond_p Client.platform Device.platform Device.device_kind Device.num_cores Device.coords
Device.core_on_chip"""


def in_a_new_process(program, *arguments):
    command = [sys.executable, Path(__file__).with_name("patched_jax.py"), program, json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_each_feature_patches_jax_when_it_is_first_used():
    seen = in_a_new_process("first_uses")
    assert seen["changed by import"] == []
    needed = " ".join([CAPTURE, SOURCE_LINES, EXTENSIONS, AS_THE_CHIP]).split()
    needed += [] if hasattr(pltpu.ChipVersion, "TPU_8T") else ["_get_tpu_info_impl", "TpuInfo.get_sublane_tiling"]
    assert seen["applied by check"] == sorted(needed)
    declared = {name.rpartition(".")[2].removesuffix("_p") for name in needed}
    assert "get_backend" in seen["changed by check"]
    assert set(seen["changed by check"]) <= declared
    assert seen["errors"] == seen["errors with a callback"] == 1

    # What JAX has compiled before a patch is used only where the patch changes nothing.
    assert (seen["branch before"], seen["branch in check"], seen["branch after"]) == (0, 1, 0)
    assert seen["matmul before"] == seen["matmul after"] == pytest.approx(128 / 3)
    assert seen["matmul inside"] == 128 * float(np.float32(1 / 3).astype(jax.numpy.bfloat16))


def test_every_entry_point_works_without_any_optional_target():
    messages = in_a_new_process("removals", OPTIONAL, ONLY_READ, REQUIRED)
    assert len(messages["all"]) == len(OPTIONAL) > 15
    for path in OPTIONAL:
        (warning,) = messages[path]
        assert warning.startswith(f"JAX {jax.__version__} has no {path}, so smalti cannot ")
    assert messages[REQUIRED].startswith(f"JAX {jax.__version__} has no {REQUIRED}, which smalti needs to ")
    assert messages["changed by the failure"] == []


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("a_library")
    module.first = module.second = lambda: 0
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_threads_apply_a_patch_once_and_none_goes_on_before_all_are_in_place(library):
    first_is_in_place, add_one = threading.Event(), wrapped(lambda original: original() + 1)

    def slowly(original):
        first_is_in_place.set()
        concurrent.futures.wait([other], timeout=0.05)
        return add_one(original)

    def use():
        apply(patches)
        return library.first(), library.second()

    patches = [
        Patch(Attribute("a_library:first"), "test", add_one),
        Patch(Attribute("a_library:second"), "test", slowly),
    ]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: first_is_in_place.wait(60) and use())
        assert use() == other.result() == (1, 1)
    assert patches[0].original() == 0


def test_a_private_name_is_missed_only_when_it_is_used(library):
    private, moved = PrivateModule("a_library"), PrivateModule("a_library.moved")
    assert private.first() == 0
    with pytest.raises(UnsupportedJaxError, match=f"JAX {jax.__version__} has no a_library:third"):
        private.third()
    with pytest.raises(UnsupportedJaxError, match=r"has no a_library\.moved:first"):
        moved.first()

"""The programs of test_patches.py. Each needs a process in which smalti has not been imported yet."""

import importlib
import json
import pkgutil
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import stages
from jax._src.interpreters import mlir, pxla
from jax._src.pallas.mosaic import lowering
from jax.experimental import pallas as pl
from jaxlib import xla_client

X = np.ones((8, 128), np.float32)


def new_program():
    """Returns a function that JAX has no cache for. Its kernel needs an extension."""

    def kernel(x, o):
        o[...] = jnp.cumsum(x[...], 0)

    return lambda x: pl.pallas_call(kernel, X, name="totals")(x)


def import_all_of_smalti():
    import smalti

    for module in pkgutil.walk_packages(smalti.__path__, "smalti."):
        if module.name.split(".")[1] in ("compat", "frontend", "pallas"):
            importlib.import_module(module.name)
    return smalti


def contents_of_jax():
    """Returns the functions and rules that JAX has now, without asking smalti what it has changed."""
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "jax"]
    classes = xla_client.Device, xla_client.Client, stages.Lowered, stages.Compiled, pxla.ExecuteReplicated
    found = {
        (owner.__name__, name): value
        for owner in (*modules, *classes)
        for name, value in vars(owner).items()
        if callable(value) or isinstance(value, property)
    }
    for platform, table in (("all", mlir._lowerings), *mlir._platform_specific_lowerings.items()):
        found |= {(platform, primitive.name): entry.rule for primitive, entry in table.items()}
    found |= {("types", kind.__name__): handler for kind, handler in mlir.ir_type_handlers.items()}
    return found | {("pallas", core.name): table for core, table in lowering.lowering_rules.items()}


def changed_since(before):
    now = contents_of_jax()
    return sorted({name for (owner, name), value in before.items() if now[owner, name] is not value})


def first_uses():
    """Returns what each first use of a feature has changed in JAX, and has computed."""
    branch = jax.jit(lambda: jax.lax.platform_dependent(tpu=lambda: 1, default=lambda: 0))
    matmul, third = jax.jit(jnp.matmul), X / 3
    seen = {"branch before": int(branch()), "matmul before": float(matmul(third, X.T)[0, 0])}
    before = contents_of_jax()
    smalti = import_all_of_smalti()
    from smalti.compat import patches
    from smalti.compat.interception import intercept
    from smalti.frontend.interpreter import Interpreter

    seen["changed by import"] = changed_since(before)

    def asks_for_the_branch(x):
        with jax.ensure_compile_time_eval():
            seen["branch in check"] = int(branch())
        return new_program()(x)

    seen["errors"] = len(smalti.check(asks_for_the_branch, X).errors)
    seen["changed by check"] = changed_since(before)
    seen["applied by check"] = sorted(patch.target.path.partition(":")[2] for patch in patches.applied())

    def prints(x):
        y = new_program()(x)
        jax.debug.print("{}", y)
        return y

    seen["errors with a callback"] = len(smalti.check(prints, X).errors)
    with intercept(Interpreter(smalti.targets.get_target(), whole_program=True)):
        seen["matmul inside"] = float(matmul(third, X.T)[0, 0])
    return seen | {"branch after": int(branch()), "matmul after": float(matmul(third, X.T)[0, 0])}


def remove(path):
    """Takes a name out of JAX, and returns a function that puts it back.

    JAX's own code goes on finding a name of a module, as it would after a rename.
    """
    module_name, _, attributes = path.partition(":")
    module = importlib.import_module(module_name)
    class_name, _, name = attributes.rpartition(".")
    if class_name:
        owner = getattr(module, class_name)
        method = vars(owner)[name]
        delattr(owner, name)
        return lambda: setattr(owner, name, method)

    def get(module):
        if sys._getframe(1).f_globals["__name__"].startswith("smalti"):
            raise AttributeError(name)
        return vars(module)[name]

    kind = type(module)
    module.__class__ = type("Renamed", (kind,), {name: property(get)})
    return lambda: setattr(module, "__class__", kind)


def undo_patches():
    from smalti.compat import patches, private

    for patch in reversed(patches.applied()):
        patch.target.set(patch.original)
    for state in patches._originals, patches._finished, private._warned_of:
        state.clear()


def use_every_entry_point(smalti):
    """Returns the warnings about JAX."""
    from smalti.compat.private import UnsupportedJaxWarning

    fn, totals = jax.jit(new_program()), np.cumsum(X, 0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [error.kind for error in smalti.check(fn, X).errors] == ["pallas"]
        (kernel,) = smalti.lower(fn, X).kernels
        seconds = smalti.estimate(fn, X).seconds
        assert seconds > 0 and smalti.estimate(jnp.exp, X, target="h100").transcendentals == X.size
        np.testing.assert_array_equal(smalti.interpret(fn, compiled=False)(X), totals)
        packaged = smalti.as_tpu_kernel(kernel.module, X)
        np.testing.assert_array_equal(smalti.interpret(packaged, compiled=False)(X), totals)
        with smalti.hook("v5e"):
            assert "tpu_custom_call" in str(fn.trace(X).lower(lowering_platforms=("tpu",)).compiler_ir())
            assert len(smalti.tune(lambda n: fn, {"n": [1]}, X, processes=1, progress=False)) == 1
        assert smalti.report.report(fn, X).estimates[0].seconds == seconds
    return [str(each.message) for each in caught if each.category is UnsupportedJaxWarning]


def removals(optional, only_read, required):
    """Removes all optional targets and imports smalti, and then removes each alone. Returns the messages."""
    put_back = [remove(path) for path in (*optional, *only_read)]
    smalti = import_all_of_smalti()
    messages = {"all": use_every_entry_point(smalti)}
    for path in optional:
        undo_patches()
        while put_back:
            put_back.pop()()
        put_back.append(remove(path))
        messages[path] = use_every_entry_point(smalti)
    undo_patches()
    before = contents_of_jax()
    remove(required)
    try:
        smalti.check(new_program(), X)
    except RuntimeError as error:
        messages[required] = str(error)
    return messages | {"changed by the failure": changed_since(before)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))

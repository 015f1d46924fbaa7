"""Pickles users' functions for worker processes."""

import io
import site
import sys
from collections.abc import Mapping
from types import ModuleType

import cloudpickle
import jax

_MAX_BYTES = 64 << 20


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        if isinstance(value, jax.custom_vjp):  # In JAX 0.10.2 its `__new__` needs arguments that pickle does not give.
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def pickled(jobs: Mapping[int, object]) -> dict[int, bytes]:
    """Pickles jobs in order, and stops at the first that fails or that makes them too large together.

    Modules that are not installed are pickled by value, since importing them again would rerun the user's script.
    """
    found: dict[int, bytes] = {}
    modules = _users_modules()
    room = _MAX_BYTES
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        for number, job in jobs.items():
            stream = io.BytesIO()
            _Pickler(stream).dump(job)
            room -= stream.tell()
            if room < 0:
                break
            found[number] = stream.getvalue()
    except Exception:  # Whatever a user's object raises.
        pass
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return found


def _users_modules() -> list[ModuleType]:
    """Lists the loaded modules that are neither installed nor smalti's own."""
    installed = sys.prefix, sys.base_prefix, site.getusersitepackages()
    already_registered = cloudpickle.list_registry_pickle_by_value()
    return [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and not (vars(module).get("__file__") or sys.prefix).startswith(installed)
        and name == module.__name__
        and name.partition(".")[0] not in ("smalti", "smalti_passes")
        and name not in already_registered
    ]

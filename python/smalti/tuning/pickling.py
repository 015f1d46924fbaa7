"""Users' functions as bytes for another process."""

import io
import site
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import cloudpickle
import jax

_MOST_BYTES = 64 << 20


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, jax.custom_vjp):  # In JAX 0.10.2 its `__new__` needs arguments that pickle does not give.
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def pickled(jobs: Mapping[int, Any]) -> dict[int, bytes]:
    """The jobs up to the first that cannot be pickled, or that would make them too large together.

    Code that is not installed goes as it is now. To import it again would run the user's script a second time.
    """
    found: dict[int, bytes] = {}
    modules, room = _own_modules(), _MOST_BYTES
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        for number, job in jobs.items():
            _Pickler(stream := io.BytesIO()).dump(job)
            if (room := room - stream.tell()) < 0:
                break
            found[number] = stream.getvalue()
    except Exception:  # Whatever a user's object raises.
        pass
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return found


def _own_modules() -> list[ModuleType]:
    installed = sys.prefix, sys.base_prefix, site.getusersitepackages()
    left_alone = cloudpickle.list_registry_pickle_by_value()
    return [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and not (vars(module).get("__file__") or sys.prefix).startswith(installed)
        and name == module.__name__
        and name.partition(".")[0] not in ("smalti", "smalti_passes")
        and name not in left_alone
    ]

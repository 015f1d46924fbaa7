"""Turns a Mosaic module into a JAX function, through JAX's `tpu_custom_call` primitive."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
from jaxlib.mlir import ir

from smalti.compat.capture.kernels import PACKAGED_KERNELS, side_effect_type
from smalti.compat.kernel_calls import with_body
from smalti.compat.patches import apply
from smalti.compat.private import PrivateModule, read
from smalti.mosaic.custom_call import is_lowered, serialize

__all__ = ["package"]

tpu_custom_call = PrivateModule("jax._src.tpu_custom_call")


def package(
    module: ir.Module,
    out_type: Sequence[jax.ShapeDtypeStruct],
    *,
    kernel_name: str,
    input_output_aliases: tuple[tuple[int, int], ...],
    metadata: Mapping[str, str] | None,
    has_side_effects: bool,
    has_communication: bool | None,
    **options: object,
) -> Callable[..., Sequence[jax.Array]]:
    """Returns a jitted function that calls the kernel. `options` are those of JAX's config."""
    apply([PACKAGED_KERNELS])
    config = tpu_custom_call._lower_to_custom_call_config(module, serialization_format=1, **options)
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    fields["needs_layout_passes"] = config.needs_layout_passes and not is_lowered(module)
    fields["flags"] = _hashable(config.flags)
    if has_communication is not None:
        fields["has_communication"] = has_communication
    return tpu_custom_call._as_jax_callable(
        with_body(_config_class()(**fields), serialize(module)),
        side_effect_type(bool(has_side_effects)),
        out_type,
        kernel_name=kernel_name,
        input_output_aliases=input_output_aliases,
        metadata=_hashable(metadata),
    )


@functools.cache
def _config_class() -> type:
    """Returns a class of configs that tells smalti's packaged kernels from those of JAX's own `as_tpu_kernel`."""
    return type("SmaltiBackendConfig", (tpu_custom_call.CustomCallBackendConfig,), {"is_from_smalti": True})


def _hashable(mapping: Mapping[str, object] | None) -> Mapping[str, object] | None:
    """Returns a copy that can be a primitive's parameter."""
    return None if mapping is None else read("jax._src.frozen_dict:FrozenDict")(mapping)

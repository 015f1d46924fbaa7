"""Every change that smalti makes to JAX. Importing a module makes its changes, which wait for an interceptor."""

from smalti.compat import (
    analyses,  # `stages.Lowered` and `Compiled`: their text and their cost analysis
    callbacks,  # `emit_python_callback`
    chips,  # The three queries behind `pltpu.get_tpu_info`
    cudnn,  # The queries of cuDNN's version, and of a GPU's compute capability
    executions,  # `pxla.ExecuteReplicated`
    identity,  # The properties of devices and clients, the lookups of backends and devices, and `get_abstract_mesh`
    interception,  # `lower_module_to_custom_call`; the lowerings of `pallas_call`, `mpmd_map` and `tpu_custom_call`
    kernel_constants,  # Pallas's tracing of a kernel
    pallas_rules,  # Pallas's table of TensorCore rules, its types and its checks of blocks
    pins,  # The lowerings of `pin` and `unpin`, and their type
    plain_matmuls,  # The lowerings of `dot_general`, `ragged_dot_general` and `conv_general_dilated`
    platform_branches,  # The lowerings of `platform_index` and `cond`
    source_lines,  # `source_info_to_location`, and Pallas's detached functions
    squeezed_blocks,  # Pallas's lowering of reshaped and bitcast refs
    tags,  # The clearing of XLA metadata, and its lowering to attributes
)

__all__ = [
    "analyses",
    "callbacks",
    "chips",
    "cudnn",
    "executions",
    "identity",
    "interception",
    "kernel_constants",
    "pallas_rules",
    "pins",
    "plain_matmuls",
    "platform_branches",
    "source_lines",
    "squeezed_blocks",
    "tags",
]

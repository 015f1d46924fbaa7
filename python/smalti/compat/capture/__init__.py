"""Takes kernels out of JAX's lowering, with their source lines, and hands them to the active interceptor."""

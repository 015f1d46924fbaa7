"""Makes JAX describe the target chip, and not the real device, while an interceptor is active."""

"""Makes the program around a kernel behave as on a chip. Only `interpret` needs this."""

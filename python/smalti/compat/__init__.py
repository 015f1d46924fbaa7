"""Everything that touches JAX's private modules, a module for each topic. `patches` lists what is changed."""

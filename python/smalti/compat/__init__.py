"""Everything that touches JAX's private modules or differs between JAX versions, a module for each topic."""

"""Helps other projects to test with smalti: a plugin for pytest, and a configuration for lit."""

from smalti.testing.lit import configure_lit

__all__ = ["configure_lit"]

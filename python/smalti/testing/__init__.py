"""Helps other projects to test with smalti."""

"""Reads profiles from a real TPU."""

from smalti.profiles.reading import read_profile
from smalti.profiles.records import Profile, ProfiledOp, ProfileError

__all__ = ["Profile", "ProfileError", "ProfiledOp", "read_profile"]

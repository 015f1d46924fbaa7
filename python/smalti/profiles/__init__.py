"""Reads profiles from a real TPU, compares them with predictions, and calibrates the cost model to them.

`reading.py` and `comparing.py` are the files to read first.
"""

from smalti.profiles.comparing import compare
from smalti.profiles.comparisons import ProfileComparison
from smalti.profiles.reading import read_profile
from smalti.profiles.records import Profile, ProfiledOp, ProfileError
from smalti.profiles.rows import ComparedTime

__all__ = ["ComparedTime", "Profile", "ProfileComparison", "ProfileError", "ProfiledOp", "compare", "read_profile"]

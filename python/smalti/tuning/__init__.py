"""Chooses a kernel's block sizes by predicted time, with no TPU."""

from smalti.tuning.records import Candidate, Ranking, Rejection
from smalti.tuning.search import tune
from smalti.tuning.spaces import attention_space, matmul_space

__all__ = ["Candidate", "Ranking", "Rejection", "attention_space", "matmul_space", "tune"]

"""Chooses a kernel's blocks, or a model's mesh and batch, by predicted time, with no TPU."""

from smalti.tuning.records import Candidate, Ranking, Rejection
from smalti.tuning.search import tune
from smalti.tuning.spaces import attention_space, matmul_space, mesh_space

__all__ = ["Candidate", "Ranking", "Rejection", "attention_space", "matmul_space", "mesh_space", "tune"]

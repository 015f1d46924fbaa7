"""Generates random kernels: chains of ops over random shapes, types, memory accesses and loops, each fixed by a seed.

    PYTHONPATH=test python -m workloads.generator 0:1000 --chip v6e

A kernel is Python source. Run against Pallas it is the kernel under test; run against `reference`, which spells the
same names in NumPy, it gives the right answer. Only kernels with exactly one right answer are made.
"""

from workloads.generator import control, memory, values  # noqa: F401
from workloads.generator.building import KINDS, generate
from workloads.generator.cases import case_of
from workloads.generator.programs import Program, shrink
from workloads.generator.reference import DTYPES

__all__ = ["DTYPES", "KINDS", "Program", "case_of", "generate", "shrink"]

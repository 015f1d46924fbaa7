"""Describes what the program around a kernel's call adds to its time."""

from collections.abc import Set
from typing import NamedTuple

from smalti_passes.cost_annotate.kernel.call import Operand
from smalti_passes.cost_annotate.kernel.links import Links


class Surroundings(NamedTuple):
    """What a kernel's module does not say about its call.

    Attributes:
        links: The paths to the other devices, if the mesh is known.
        operands_in_vmem, results_in_vmem: The positions of the arrays that XLA keeps in VMEM. The kernel uses their
            blocks in place, with no copies.
        checks_bounds: False for a call with `disable_bounds_checks`, which starts its DMAs sooner.
    """

    links: Links | None = None
    operands_in_vmem: Set[int] = frozenset()
    results_in_vmem: Set[int] = frozenset()
    checks_bounds: bool = True

    def copies(self, operand: Operand) -> bool:
        """Returns whether the grid copies an operand's blocks from or to HBM."""
        in_vmem = self.results_in_vmem if operand.is_output else self.operands_in_vmem
        space = operand.argument.type.space
        return space == "smem" or (space == "vmem" and operand.position not in in_vmem)


ALONE = Surroundings()

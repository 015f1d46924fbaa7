"""Defines guards: the markers through which the executor checks accesses as they were written.

A lowered access touches whole vregs, and so more memory than it uses. A masked access touches less than it names. So
neither op can tell whether it is out of bounds. The pass `insert-guards` puts a guard before each access that may be:

    tpu.log(%row, %c8, %c64) {tag = "smalti.guard vector.load unmasked argument 2"}

The operands come in threes: a start, a size and a limit. This one checks that `0 <= row` and `row + 8 <= 64`. If any
size is zero or less, the access is empty and passes. A guard is a `tpu.log` because every pass keeps those.
"""

from typing import NamedTuple, Self

from smalti.executor.program import ArrayType

GUARD = "smalti.guard"
"""The first word of a guard's tag, and the name of its op once it is decoded."""

PADDED = "smalti.padded_buffers"
"""The attribute of a function that lists the buffers whose slices had run-time sizes as the kernel was written.

Such a slice may end in the padding of its buffer's last tile, even after a pass has folded its size.
"""

UNKNOWN_BUFFER = "a ref that is chosen at run time"


class Guard(NamedTuple):
    """Describes the access that a guard checks. `buffer` is from `argument_name` or `scoped_name`, if it is known."""

    op_name: str
    is_masked: bool
    buffer: str

    @property
    def tag(self) -> str:
        return f"{GUARD} {self.op_name} {'masked' if self.is_masked else 'unmasked'} {self.buffer}"

    @classmethod
    def parse(cls, tag: str) -> Self | None:
        """Returns None for the tag of an ordinary `tpu.log`."""
        words = tag.split(" ", 3)
        if len(words) < 4 or words[0] != GUARD:
            return None
        return cls(words[1], words[2] == "masked", words[3])


def argument_name(position: int) -> str:
    """Returns how the IR names a kernel's argument. Only the call knows whether that is an input or an output."""
    return f"argument {position}"


def scoped_name(type: ArrayType) -> str:
    """Returns how the IR and messages name an allocation inside a kernel."""
    return f"a scoped {type}"

"""Says what Google's compiler accepts on each generation of chips, as far as that differs between them."""

import dataclasses

WIDENED_OPS = (
    *(f"arith.{name}" for name in ("addf", "subf", "mulf", "divf", "maximumf", "minimumf", "cmpf", "addi")),
    *(f"math.{name}" for name in ("powf", "tanh", "exp", "exp2", "log")),
)
"""The elementwise ops that Google's compiler widens from bf16 or i16 by itself, unless `Subset.packed` has them."""


@dataclasses.dataclass(frozen=True)
class Subset:
    """A chip's part of the portable subset, which `check-mosaic` and `legalize-mosaic` read. The defaults are a v4's.

    Attributes:
        packed: The ops of `WIDENED_OPS` that stay on bf16 or i16.
        select_bits: The narrowest elements that a select keeps packed.
        mask_bits: The narrowest elements that a mask can tell apart within a word.
        tall_bits: The widths at which a narrowed vector, and a scratch buffer, get tiles of a whole vreg.
        transpose_bits: Narrower elements are widened to this around a transpose.
        strided_rolls: Whether each row can be rolled by its own amount.
        narrowest_float: The fewest bits of a float that it converts to.
        converts_matmul_integers: Whether a matmul's integers of 4 and 8 bits are turned into floats.
        dmas_signal_any_semaphore: Whether a DMA can signal a regular semaphore.
    """

    packed: tuple[str, ...] = ("arith.divf",)
    select_bits: int = 32
    mask_bits: int = 16
    tall_bits: tuple[int, ...] = (2,)
    transpose_bits: int = 16
    strided_rolls: bool = False
    narrowest_float: int = 8
    converts_matmul_integers: bool = False
    dmas_signal_any_semaphore: bool = False


_V4 = Subset()
_V5 = dataclasses.replace(_V4, packed=(*_V4.packed, "arith.cmpf"), select_bits=8, mask_bits=8, strided_rolls=True)
_V6 = dataclasses.replace(_V5, packed=WIDENED_OPS, tall_bits=(2, 16), transpose_bits=8, dmas_signal_any_semaphore=True)
_V7 = dataclasses.replace(_V6, narrowest_float=4, converts_matmul_integers=True)
_BY_GENERATION = {4: _V4, 5: _V5, 6: _V6, 7: _V7}


def subset_of_generation(generation: int) -> Subset:
    """Returns the subset of the nearest generation that is known."""
    return _BY_GENERATION[min(_BY_GENERATION, key=lambda known: abs(known - generation))]

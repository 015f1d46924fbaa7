"""Ops, and forms of ops, that several passes name."""

_ELEMENTWISE = {
    "arith": """addf subf mulf divf remf negf maximumf minimumf addi subi muli divsi divui remsi remui maxsi minsi
        andi ori xori shli shrsi shrui cmpi""",
    "math": """absf absi atan2 ceil cos ctpop erf exp exp2 floor log log1p powf round roundeven rsqrt sin sqrt
        tan tanh trunc""",
    "tpu": "reciprocal weird logistic",
}
ELEMENTWISE = tuple(f"{dialect}.{name}" for dialect, names in _ELEMENTWISE.items() for name in names.split())
"""Those that the chip has for words, and that give the same result if narrow operands are widened first."""

INTEGER_TESTS = "eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"
FLOAT_TESTS = tuple("false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true".split())  # noqa: SIM905
"""The predicates of `arith.cmpi` and `arith.cmpf`, by their numbers."""

ERASE_LAYOUT = "tpu.erase_memref_layout"
SAME_ELEMENTS = "tpu.memref_pad", "tpu.annotate", "memref.cast", "memref.memory_space_cast"
"""Views of a memref in which each index names the element that it named before."""

REARRANGING_VIEWS = "tpu.memref_slice", "tpu.memref_squeeze", "tpu.memref_reshape", "tpu.memref_bitcast"
TRACED_VIEWS = *REARRANGING_VIEWS, ERASE_LAYOUT
"""Lowered loads and stores go round these, so they are erased unless something else uses them."""

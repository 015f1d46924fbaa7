"""Converts vectors to and from the form that every op of the subset accepts: 32-bit words in a plain layout."""

from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.framework import Builder, constant_of, producer
from smalti.framework.values import element_of, like, predicate_of, shape_of, width_of
from smalti_passes.canonicalize_mosaic.legalizing import Legalizer


def as_words(b: Builder, value: ir.Value) -> ir.Value:
    """Returns each element in a word of its own, whose other bits mean nothing. A true mask gives a nonzero word."""
    if width_of(value) == 32:
        return value
    if width_of(value) == 1:
        test = producer(value, "arith.cmpi")
        if (
            test
            and predicate_of(test) == "ne"
            and width_of(test.operands[0]) == 32
            and constant_of(test.operands[1]) == 0
        ):
            return test.operands[0]
        return b.widened(value, unsigned=True)
    integers = b.cast("bitcast", value, f"i{width_of(value)}")
    cut = producer(integers, "arith.trunci")
    return cut.operands[0] if cut and width_of(cut.operands[0]) == 32 else b.widened(integers)


def from_words(b: Builder, words: ir.Value, kind: ir.Type) -> ir.Value:
    """Undoes `as_words`, giving elements of this type."""
    if width_of(kind) == 32:
        return words
    return b.compare("ne", words, 0) if width_of(kind) == 1 else b.from_bits(words, kind)


def packed(b: Builder, value: ir.Value) -> ir.Value:
    """Returns the words in which a narrow vector's rows lie in memory, as i32."""
    sizes = shape_of(value)
    return b.op("tpu.bitcast", like(value, "i32", resized(sizes, -2, sizes[-2] * width_of(value) // 32)), value)


def resized(sizes: Sequence[int], axis: int, size: int) -> list[int]:
    """Returns the shape with another size along one axis."""
    return [size if at == axis % len(sizes) else old for at, old in enumerate(sizes)]


def zeros(b: Builder, value: ir.Value, axis: int, size: int) -> ir.Value:
    """Returns zeros of the value's type, but with this size along the axis."""
    return b.constant(like(value, element_of(value), resized(shape_of(value), axis, size)), 0)


def joined(b: Builder, parts: Sequence[ir.Value], axis: int) -> ir.Value:
    """Concatenates vectors along an axis."""
    sizes = resized(shape_of(parts[0]), axis, sum(shape_of(part)[axis] for part in parts))
    kind = like(parts[0], element_of(parts[0]), sizes)
    return b.op("tpu.concatenate", kind, *parts, dimension=f"{axis % len(sizes)} : i32")


def padded(b: Builder, value: ir.Value, axis: int, size: int) -> ir.Value:
    """Pads the end of an axis with zeros, up to this size."""
    missing = size - shape_of(value)[axis]
    return joined(b, [value, zeros(b, value, axis, missing)], axis) if missing > 0 else value


def taken(b: Builder, words: ir.Value, axis: int, indices: list[int]) -> ir.Value:
    """Returns the entries at these indices along an axis."""
    sizes = shape_of(words)
    if indices == list(range(sizes[axis])):
        return words
    kind = like(words, element_of(words), resized(sizes, axis, len(indices)))
    return b.op(
        "tpu.gather", kind, words, indices=ir.DenseI32ArrayAttr.get(indices), dimension=f"{axis % len(sizes)} : i32"
    )


def as_matrix(b: Builder, value: ir.Value) -> ir.Value:
    """Adds leading axes until the vector has at least two."""
    return b.reshape(value, [*[1] * (2 - len(shape_of(value))), *shape_of(value)])


def made_plain(b: Legalizer, value: ir.Value) -> ir.Value:
    """Forces a vector of words into the plain layout.

    It puts a tile of zeros before the vector and slices that off again, which costs no instruction.
    """
    matrix = as_matrix(b, value)
    behind = joined(b, [zeros(b, matrix, -2, b.chip.sublanes), matrix], -2)
    return b.reshape(b.slice(behind, -2, b.chip.sublanes, shape_of(behind)[-2]), shape_of(value))

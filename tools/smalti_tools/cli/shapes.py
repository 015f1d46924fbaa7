"""Parses arrays and values from the command line.

array := type "[" sizes "]" ("=" numbers)?  |  sizes  |  "vector<" sizes "x" type ">"  |  path ".npy"
"""

import ast
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from smalti.framework.options import suggestion
from smalti_tools.console import UsageError, warn

MAX_RANK = 32
MAX_ELEMENTS = 1 << 48

_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}
_FULL_NAMES = [
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(name for name in ml_dtypes.__all__ if re.fullmatch(r"(b?float|u?int)\d\w*", name)),
]
_SIZES = r"\d{1,18}(?:\s*[,x]\s*\d{1,18})*"
_BRACKETED = re.compile(rf"(?P<type>\w+)\[\s*(?P<sizes>{_SIZES})?\s*,?\s*\](?:=(?P<values>.*))?", re.A | re.S)
_MLIR = re.compile(r"(?:vector|tensor|memref)<(?P<sizes>(?:\d{1,18}x)*)(?P<type>[a-wyz]\w*)>", re.A)
_BARE = re.compile(rf"[\[(]?(?P<sizes>{_SIZES}),?[\])]?", re.A)


def short_name(dtype: np.dtype | str) -> str:
    """Returns a type's name as JAX prints it: bf16, i32, f8_e5m2."""
    return re.sub("|".join(_PREFIXES), lambda prefix: _PREFIXES[prefix[0]], str(dtype), count=1)


def _type_names() -> dict[str, np.dtype]:
    """Maps each spelling to its dtype: those of JAX and NumPy, of XLA (s32, pred), and of MLIR (ui32, i1)."""
    names = {spelling: np.dtype(name) for name in _FULL_NAMES for spelling in (short_name(name), name)}
    for name, dtype in list(names.items()):
        if integer := re.fullmatch(r"([iu])(\d+)", name):
            names |= dict.fromkeys([f"s{integer[2]}", f"s{name}"] if integer[1] == "i" else [f"ui{integer[2]}"], dtype)
        names[name.replace("_", "")] = dtype
    return names | dict.fromkeys(["pred", "i1"], np.dtype(bool))


_TYPES = _type_names()


@dataclasses.dataclass(frozen=True)
class Shape:
    """An array without values. `dtype` is None if only sizes were given."""

    sizes: tuple[int, ...]
    dtype: np.dtype | None

    def __str__(self) -> str:
        return f"{short_name(self.dtype) if self.dtype else ''}[{','.join(map(str, self.sizes))}]"


def parse_arrays(words: Sequence[str]) -> list[Shape | np.ndarray]:
    """Parses a function's array arguments. Each that has no values becomes a `Shape`."""
    arrays = [_load(text) if text.endswith(".npy") else parse_array(text) for text in _joined(words)]
    for array in arrays:
        if isinstance(array, Shape) and array.dtype is None:
            raise UsageError(f"the shape {array} needs an element type, as in 'f32{array}'")
    return arrays


def parse_array(text: str) -> Shape | np.ndarray:
    """Parses one array, such as `f32[8,128]`, `i32[2]=3,5`, `8x128` or `vector<8x128xf32>`."""
    found = next(filter(None, (form.fullmatch(text.strip()) for form in (_BRACKETED, _MLIR, _BARE))), None)
    if not found:
        raise UsageError(f"cannot read the shape {text[:60]!r}: write it like 'bf16[1024,512]'")
    parts = found.groupdict()
    sizes = tuple(map(int, re.findall(r"\d+", parts["sizes"] or "")))
    if len(sizes) > MAX_RANK or math.prod(size or 1 for size in sizes) > MAX_ELEMENTS:
        raise UsageError(f"the shape {text[:60]!r} is past the limits of {MAX_RANK} dimensions and 2^48 elements")
    name = parts.get("type")
    if name is not None and name.lower() not in _TYPES:
        raise UsageError(f"unknown element type '{name[:60]}'{suggestion(name, _TYPES)}")
    shape = Shape(sizes, None if name is None else _TYPES[name.lower()])
    return shape if parts.get("values") is None else _filled(shape, parts["values"])


def parse_value(text: str) -> object:
    """Parses a Python literal, `true`, `false` or an element type. Anything else stays text."""
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return (_TYPES | {"true": True, "false": False}).get(text.strip(), text.strip())


def parse_assignments(flag: str, words: Sequence[str]) -> dict[str, str]:
    """Splits the NAME=VALUE words given to `flag`."""
    assignments = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals or not name.strip().isidentifier() or not value.strip():
            raise UsageError(f"{flag} takes NAME=VALUE, not {word[:60]!r}")
        if name.strip() in assignments:
            raise UsageError(f"{flag} gives '{name}' twice")
        assignments[name.strip()] = value
    return assignments


def parse_candidates(text: str) -> list[object]:
    """Parses values separated by commas. `(8,128),(16,128)` is two values."""
    return [parse_value(item) for item in _joined(text.split(","), ",") if item.strip()]


def parse_trips(words: list[str]) -> dict[str, int] | int | None:
    """Parses --trips into one count for all loops, or counts by `file:line`, or None."""
    entries = [word.rpartition("=") for word in words]
    has_bare_count = any(not key for key, _, _ in entries)
    if not all(count.isdecimal() for _, _, count in entries) or (has_bare_count and len(entries) > 1):
        raise UsageError("--trips takes one COUNT for all unknown loops, or FILE:LINE=COUNT for each")
    trips = {key: int(count) for key, _, count in entries}
    if len(trips) < len(entries):
        raise UsageError("--trips gives two counts for one FILE:LINE")
    return trips.get("", trips or None)


def _joined(pieces: Sequence[str], separator: str = " ") -> Iterator[str]:
    """Rejoins pieces that were split inside brackets, as a shell splits `f32[8, 128]`."""
    pending: list[str] = []
    depth = 0
    for piece in pieces:
        pending.append(piece)
        depth += sum(map(piece.count, "([")) - sum(map(piece.count, ")]"))
        if depth <= 0:
            yield separator.join(pending)
            pending, depth = [], 0
    if pending:
        yield separator.join(pending)


def _filled(shape: Shape, text: str) -> np.ndarray:
    """Makes an array from the numbers in `text`. One is repeated, and several fill it in row-major order."""
    parsed = parse_candidates(re.sub(r"[\[\]()]", "", text))
    values = [value for value in parsed if isinstance(value, int | float)]
    count = math.prod(shape.sizes)
    if len(values) < len(parsed) or len(values) not in (1, count):
        raise UsageError(f"{shape} takes one number or {count}, not {text[:60]!r}")
    assert shape.dtype is not None
    limits: tuple[float, float]
    if shape.dtype.kind == "b":
        limits = 0, 1
    elif is_integer(shape.dtype):
        limits = ml_dtypes.iinfo(shape.dtype).min, ml_dtypes.iinfo(shape.dtype).max
    else:
        limits = -float(ml_dtypes.finfo(shape.dtype).max), float(ml_dtypes.finfo(shape.dtype).max)
    for value in values:
        if not limits[0] <= value <= limits[1] or (is_integer(shape.dtype) and value % 1):
            raise UsageError(f"{shape} cannot hold {str(value)[:60]}")
    array = _converted(values, shape)
    return array.reshape(shape.sizes) if len(values) == count else np.broadcast_to(array[0], shape.sizes)


def _converted(values: list[int | float], shape: Shape) -> np.ndarray:
    """Converts values that are in range. It warns if an integer changes, or if a fraction becomes 0."""
    assert shape.dtype is not None
    if is_integer(shape.dtype):
        wide = np.uint64 if shape.dtype == np.uint64 else np.int64
        return np.array([int(value) for value in values], wide).astype(shape.dtype)
    array = np.array([float(value) for value in values]).astype(shape.dtype)
    for value, held in zip(values, array.real.astype(np.float64).tolist(), strict=True):
        if math.isnan(held):
            raise UsageError(f"{shape} cannot hold {str(value)[:60]}")
        if held != value and (isinstance(value, int) or held == 0):
            warn(f"{shape} holds {str(value)[:60]} as {held:.17g}")
            break
    return array


def bit_width(dtype: np.dtype) -> int:
    """Returns the bits of one element. A boolean has 1."""
    digits = re.search(r"\d+", dtype.name)
    return int(digits[0]) if digits else 1


def is_integer(dtype: np.dtype) -> bool:
    """Returns whether a dtype is an integer or a boolean."""
    return "int" in dtype.name or dtype.kind == "b"


def _load(path: str) -> np.ndarray:
    """Maps a .npy file into memory."""
    try:
        array = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not an array that np.save wrote"
        raise UsageError(f"cannot read {path}: {reason}") from None
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
        raise UsageError(f"cannot read {path}: it must hold one array of numbers, of a type that NumPy itself has")
    if array.dtype.name not in _TYPES:
        raise UsageError(f"cannot read {path}: JAX has no {array.dtype.name}")
    return np.asarray(array, array.dtype.newbyteorder("="))

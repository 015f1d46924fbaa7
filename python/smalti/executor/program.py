"""Decodes a Mosaic module into plain Python objects, so that running it never calls into MLIR."""

import ast
import contextlib
import dataclasses
import enum
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir

from smalti.executor.errors import Unsupported
from smalti.executor.tiling import MemoryTiling
from smalti.framework import CompileError, PassError
from smalti.mosaic import Trait, graph, ops_with, types
from smalti.mosaic.cores import CoreKind, core_kind, owner_of, sparse_core_functions
from smalti.mosaic.definitions import source_indices
from smalti.mosaic.exactness import is_exact
from smalti.mosaic.kernel import Kernel, kernels_of
from smalti.mosaic.types import DYNAMIC

_DTYPES: dict[str, type | str] = {
    "i1": np.bool_,
    "index": np.int32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    **{f"{sign}i{bits}": f"int{bits}" for sign in ("", "u", "s") for bits in (2, 4, 8, 16, 32, 64)},
    **dict.fromkeys(("!tpu.semaphore", "!tpu.dma_semaphore"), np.int32),
}
_NOT_FOR_RUNNING = ("smalti.", "arg_attrs", "res_attrs", "fastmath", "overflowFlags", "in_layout", "out_layout")
USUAL_SUBLANES = 8
"""The sublanes of a vreg, where no chip is named."""

_LARGEST = 1 << 34
_DEFINED_MOVEMENTS = ops_with(Trait.INDEX_MAP)


class Numerics(enum.Enum):
    """How closely floats follow a chip."""

    EXACT = enum.auto()
    CHIP = enum.auto()
    """Matmuls round their operands, and conversions treat NaNs and subnormals, as a chip does."""
    CHIP_IN_ORDER = enum.auto()
    """Matmuls also add their terms in one order, whatever their shape. That takes two or three times as long."""


class Quirks(NamedTuple):
    """The ways in which a chip's integer results differ from JAX's."""

    breaks_ties: bool = False
    """Whether an argmax or an argmin follows Mosaic's order of comparisons, so the first of equals may lose."""
    f32_sum_depth: int | None = None
    """If set, a matmul of narrow integers adds this many terms at a time to a total in f32."""


NO_QUIRKS = Quirks()


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayType:
    """The type of a scalar, a vector or a memref. Integers are held signed, and each op says how to read them."""

    dtype: np.dtype
    shape: tuple[int, ...] = ()
    space: str | None = None
    """A memref's memory space."""
    tiling: MemoryTiling | None = None
    counts_bytes: bool = False
    """Whether it is a DMA semaphore. A DMA adds only 1 to any other semaphore."""
    owner: CoreKind | None = None
    """The kind of core in whose memory it lies, if its type says so."""

    @functools.cached_property
    def bits(self) -> int:
        return bit_width(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return "semaphore" if self.space == "semaphore_mem" else f"{self.dtype}{list(self.shape)}"


def _no_rule(context: object, op: "DecodedOp", *operands: object) -> NoReturn:
    raise Unsupported(op.location, f"'{op.name}' cannot be executed: it has no execution rule")


@dataclasses.dataclass(eq=False, slots=True)
class DecodedOp:
    """An op as the executor's rules get it. `op["name"]` reads an attribute, as a Python value.

    Operands and results are numbers, by which a machine finds their values in a list.
    """

    name: str
    operands: list[int]
    results: list[int]
    types: list[ArrayType]
    """The types of its results."""
    operand_types: list[ArrayType]
    attributes: dict[str, Any]
    blocks: list["DecodedBlock"]
    location: ir.Location
    rule: Callable[..., Any] = _no_rule
    """Its entry in `MEANINGS` if it is `pure`, and otherwise in `EFFECTS`."""
    pure: bool = False
    numerics: Numerics = Numerics.EXACT
    quirks: Quirks = NO_QUIRKS
    sublanes: int = USUAL_SUBLANES
    """How many sublanes the vregs of its chip have."""
    has_constant: bool = False
    """Whether one of its operands is a constant."""
    in_bounds: bool = False
    """Whether its accesses are proven to need no check. This and the next three fields come from `analyse`."""
    multiples: tuple[int, ...] = ()
    """For an access or a slice, a number that divides its offset along each axis."""
    is_awaited: bool = False
    """Whether it is a DMA that nothing can observe in flight, or the wait for one."""
    trips: int | None = None
    """The most iterations that this loop can have."""
    mask: int | None = None
    """The value that says which of this load's elements are used. It is set only for the checked mode."""
    sources: np.ndarray | None = None
    """For a `MovementOp`, the flat index in its operand of each element of its result."""

    @property
    def type(self) -> ArrayType:
        """The type of its first result."""
        return self.types[0]

    @property
    def exact(self) -> bool:
        """Whether it is to give JAX's values, even where a chip's differ."""
        return self.numerics is Numerics.EXACT

    @property
    def lane_multiple(self) -> int:
        """A number that divides its offset along the last axis of its memref."""
        return self.multiples[-1] if self.multiples else 1

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)


@dataclasses.dataclass(eq=False, slots=True)
class DecodedBlock:
    """A block of decoded ops. `yields` are the operands of its terminator."""

    arguments: list[int]
    ops: list[DecodedOp]
    """Its ops, without the terminator."""
    yields: list[int]
    allocations: list[Any] = dataclasses.field(default_factory=list)
    """The buffers that live until the block ends."""

    def walk(self) -> Iterator[DecodedOp]:
        """Yields its ops in order, each followed by those inside it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@functools.cache
def bit_width(dtype: np.dtype) -> int:
    """Returns the width of an element type, which is 1 for a mask and can be less than its size in NumPy."""
    if dtype == np.bool_:
        return 1
    return int((ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits)


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


class Decoder:
    """Decodes functions, and numbers their values. A call gets a copy of its callee's body as its block."""

    def __init__(self, functions: Mapping[str, ir.Operation]) -> None:
        self.types: list[ArrayType] = []
        """The type of each value, by its number."""
        self.values: list[graph.Value] = []
        self.numbers: dict[graph.Value, int] = {}
        self.ops: dict[DecodedOp, graph.Op] = {}
        self.graphs: dict[DecodedBlock, graph.Graph] = {}
        """The graph of each function, by its body. Like `values` and `ops`, it is valid until the module changes."""
        self._functions = functions
        self._callers: set[str] = set()
        self._types: dict[str, ArrayType] = {}
        self._attribute = functools.cache(_decode_attribute)

    def function(self, function: ir.Operation) -> DecodedBlock:
        """Decodes a function, and returns its body."""
        with _as_compile_error():
            read = graph.Graph(function)
            try:
                body = self._block(read.body)
            except ValueError as error:
                raise Unsupported(function.location, f"the function cannot be executed: {error}") from None
        self.graphs[body] = read
        return body

    def alone(self, op: graph.Op) -> DecodedOp:
        """Decodes one op without its function."""
        self._define(op.operands)
        return self._op(op)

    def _op(self, op: graph.Op) -> DecodedOp:
        name, types, numbers, location = op.name, self.types, self.numbers, op.ir.location
        try:
            given = op.ir.attributes
            attributes = {key: self._attribute(given[key]) for key in given if not key.startswith(_NOT_FOR_RUNNING)}
            operands = [numbers[value] for value in op.operands]
            results = self._define(op.results)
            blocks = (
                self._callee(str(attributes["callee"])) if name == "func.call" else list(map(self._block, op.regions))
            )
        except ValueError as error:
            raise Unsupported(location, f"'{name}' cannot be executed: {error}") from None
        if name == "vector.maskedstore":  # The same store, with its value last.
            name, operands = "tpu.vector_store", [operands[-1], *operands[:-1]]
        result_types, operand_types = [types[k] for k in results], [types[k] for k in operands]
        decoded = DecodedOp(name, operands, results, result_types, operand_types, attributes, blocks, location)
        if name in _DEFINED_MOVEMENTS:
            decoded.sources = np.ravel_multi_index(source_indices(op), operand_types[0].shape).astype(np.int32).ravel()
        self.ops[decoded] = op
        return decoded

    def _callee(self, name: str) -> list[DecodedBlock]:
        if name in self._callers or name not in self._functions:
            raise ValueError(f"@{name} is recursive or has no body")
        self._callers.add(name)
        body = self.function(self._functions[name])
        self._callers.remove(name)
        return [body]

    def _block(self, scope: graph.Scope) -> DecodedBlock:
        arguments = self._define(scope.arguments)
        *ops, terminator = map(self._op, scope.ops)
        return DecodedBlock(arguments, ops, terminator.operands)

    def _define(self, values: list[graph.Value]) -> list[int]:
        numbers = []
        for value in values:
            type = self._types.get(value.type.text)
            if type is None:
                type = self._types[value.type.text] = array_type(value.type)
            number = self.numbers[value] = len(self.types)
            numbers.append(number)
            self.types.append(type)
            self.values.append(value)
        return numbers


class DecodedKernel:
    """A kernel's function, decoded before the arrays of its call are known. `refs` are its memref arguments."""

    def __init__(self, module: ir.Operation, entry: ir.Operation | None = None) -> None:
        self.entry, self.is_exact = entry or _only_entry(module), is_exact(module)
        with _as_compile_error():
            self.kernel = kernel = Kernel(self.entry)
        self.decoder, self.core_kind = Decoder(kernel.functions), core_kind(self.entry)
        self.body = self.decoder.function(self.entry)
        self.grid = tuple(DYNAMIC if bound is None else bound for bound in kernel.grid)
        self.refs = self.body.arguments[len(self.grid) :]
        self.types = [self.decoder.types[ref] for ref in self.refs]
        if any(type.space is None for type in self.types):
            message = "a kernel's arguments must be its indices in the grid, then memrefs"
            raise Unsupported(self.entry.location, message)
        self.prefetched, self.operand_count = len(kernel.prefetched), len(kernel.prefetched) + len(kernel.block_specs)

    def index_map(self, function: ir.Operation, rank: int) -> DecodedBlock:
        """Decodes an index map, and checks that it gives `rank` indices."""
        block = self.decoder.function(function)
        if len(block.arguments) != len(self.grid) + self.prefetched or len(block.yields) != rank:
            name = function.attributes["sym_name"].value
            raise Unsupported(function.location, f"@{name} does not map the grid to the indices of a block")
        return block


def _only_entry(module: ir.Operation) -> ir.Operation:
    entries = kernels_of(module)
    if entries and sparse_core_functions(module):  # It has one for each kind of core, and `Runnable` finds the others.
        return entries[0]
    entries = [op for op in entries if op.attributes["sym_name"].value == "main"] or entries
    if len(entries) != 1:
        raise Unsupported(module.location, f"the module has {len(entries)} kernels, and only one can be executed")
    return entries[0]


@contextlib.contextmanager
def _as_compile_error() -> Iterator[None]:
    try:
        yield
    except PassError as error:
        raise CompileError([error.diagnostic]) from None


def array_type(type: types.Type) -> ArrayType:
    """Returns the executor's form of a type. Raises ValueError if it cannot hold such values."""
    if math.prod(type.shape) > _LARGEST or (type.is_vector and type.ir.scalable):
        raise ValueError(f"the executor cannot hold a {type}")
    tiling = MemoryTiling.parse(str(type.ir.layout)) if type.space else None
    return ArrayType(
        _dtype(type.element), type.shape, type.space, tiling, "dma_sem" in type.element, owner_of(type.text)
    )


def _decode_type(type: ir.Type) -> ArrayType:
    return array_type(types.Type.of(type))


def _dtype(name: str) -> np.dtype:
    small_float = re.fullmatch(r"f(\d)(E\w+)", name)
    found = getattr(ml_dtypes, f"float{small_float[1]}_{small_float[2].lower()}", None) if small_float else None
    if found is None and name not in _DTYPES:
        raise ValueError(f"the executor has no values of type {name}")
    return np.dtype(found or _DTYPES[name])


def _decode_attribute(attribute: ir.Attribute) -> object:
    match attribute:
        case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr() | ir.FlatSymbolRefAttr():
            return attribute.value
        case ir.StringAttr():
            return attribute.value_bytes.decode(errors="replace")
        case ir.DenseI32ArrayAttr() | ir.DenseI64ArrayAttr() | ir.DenseBoolArrayAttr():
            return tuple(attribute)
        case ir.ArrayAttr():
            return tuple(map(_decode_attribute, attribute))
        case ir.DictAttr():
            return {entry.name: _decode_attribute(entry.attr) for entry in attribute}
        case ir.TypeAttr():
            return None if isinstance(attribute.value, ir.FunctionType) else _decode_type(attribute.value)
        case ir.AffineMapAttr():
            return attribute.value
        case ir.DenseElementsAttr():
            return _decode_elements(attribute)
    text = str(attribute)
    inside = text[text.find("<") + 1 : -1]
    return ast.literal_eval(f"({inside},)") if re.fullmatch(r"[][\d, ]*\]", inside) else inside


def _decode_elements(attribute: ir.DenseElementsAttr) -> np.ndarray:
    """Decodes a dense constant through its text, because the buffer protocol has no narrow types."""
    type = _decode_type(attribute.type)
    if attribute.is_splat:
        return np.broadcast_to(np.array(attribute.get_splat_value().value).astype(type.dtype), type.shape)
    text = str(attribute).partition("<")[2].partition(">")[0]
    unsigned = np.dtype(f"u{type.dtype.itemsize}")
    if text.startswith('"0x'):
        raw = np.frombuffer(bytes.fromhex(text[3:-1]), unsigned)
        if len(raw) != type.size:  # Some versions of MLIR store eight booleans in a byte.
            raw = np.unpackbits(raw, bitorder="little")[: type.size]
        return (raw != 0 if type.bits == 1 else raw.view(type.dtype)).reshape(type.shape)

    def element(word: str) -> np.ndarray:
        if word.startswith("0x"):
            return np.array(int(word, 16), unsigned).view(type.dtype)
        return np.array(ast.literal_eval(word.capitalize())).astype(type.dtype)

    return np.array([element(word) for word in re.findall(r"[\w.+-]+", text)], type.dtype).reshape(type.shape)

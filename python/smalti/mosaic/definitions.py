"""Lets a plugin define an op in one class, from which its values, checks, layout and cost all follow.

A definition only declares the op and is stored in `DEFINITIONS`. The executor, the lowering, the cost and
`legalize-mosaic` each have one rule for all the ops of a kind, which reads it from there.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from typing import ClassVar, NamedTuple

import numpy as np
from jaxlib.mlir import ir

from smalti.framework import PassError, PluginError
from smalti.framework.registry import origin
from smalti.mosaic.graph import Op
from smalti.mosaic.ops import OPS, Trait, declare_op

_UNITS = "vector", "transcendental", "cross-lane", "load", "store"

_elementwise_names: set[str] = set()
DEFINED_ELEMENTWISE: Set[str] = _elementwise_names
"""The names of the ops that an `ElementwiseOp` defines. Those of `MovementOp` are `ops_with(Trait.INDEX_MAP)`."""

DEFINITIONS: dict[str, "ElementwiseOp | MovementOp"] = {}


class ElementwiseOp:
    """Defines an op that computes each element of its result from the same element of its operands.

        class Softplus(ElementwiseOp):
            name = "my.softplus"
            cost = {"transcendental": 1}

            def semantics(self, xp, op, x):
                return xp.logaddexp(x, 0)

    Attributes:
        name: Giving a subclass a name declares the op.
        semantics: Computes the result. `xp` is NumPy or `jax.numpy`, `op["name"]` reads an attribute, and there is one
            more parameter for each operand.
        cost: The instructions for each vreg, by unit. Without it, estimates list the op as an unknown.
        traits: Any further traits, such as `Trait.TEST` for an op that gives a mask.
    """

    name: ClassVar[str]
    semantics: Callable[..., object]
    cost: ClassVar[Mapping[str, int] | None] = None
    traits: ClassVar[Sequence[Trait]] = ()

    def __init_subclass__(cls) -> None:
        if not _is_complete(cls, "semantics", "self, xp, op, x", leading=3):
            return
        _check_cost(cls)
        traits = [Trait.ELEMENTWISE, *cls.traits]
        if cls.cost and cls.cost.get("transcendental"):
            traits.append(Trait.TRANSCENDENTAL)
        declare_op(cls.name, *traits, operands=_parameter_count(cls.semantics, leading=3))
        DEFINITIONS[cls.name] = cls()
        _elementwise_names.add(cls.name)


class MovementOp:
    """Defines an op that copies each element of its result from some element of its one operand.

        class Flip(MovementOp):
            name = "my.flip"

            def index_map(self, op, row, column):
                return op.result.shape[-2] - 1 - row, column

    Attributes:
        name: Giving a subclass a name declares the op.
        index_map: Takes the index of an element of the result, and returns its index in the operand. Its parameters
            stand for the last axes, and any axes before those are kept; `*index` takes them all. It can read
            `op.result.shape`, `op.operands[0].shape` and attributes, as `op["name"]`. It is first called with NumPy
            arrays of indices, and if it cannot take those, once for each element.
    """

    name: ClassVar[str]
    index_map: Callable[..., object]

    def __init_subclass__(cls) -> None:
        if _is_complete(cls, "index_map", "self, op, row, column", leading=2):
            declare_op(cls.name, Trait.INDEX_MAP, operands=1, verify=_verify_movement)
            DEFINITIONS[cls.name] = cls()


class AxisMap(NamedTuple):
    """A movement that treats each axis by itself: a transpose by `order`, and then a `take` along each axis.

    For a flip of 4 rows of 2 columns, `order` is (0, 1) and `takes` is ([3, 2, 1, 0], [0, 1]).
    """

    order: tuple[int, ...]
    takes: tuple[list[int], ...]


def elementwise_definition(name: str) -> ElementwiseOp | None:
    """Returns the `ElementwiseOp` that defines this op, if there is one."""
    definition = DEFINITIONS.get(name)
    return definition if isinstance(definition, ElementwiseOp) else None


def source_indices(op: "Op | ir.Operation") -> tuple[np.ndarray, ...]:
    """Returns where each element of a `MovementOp`'s result comes from, so that `x[source_indices(op)]` is the result.

    There is one read-only array for each axis of the operand, and each has the result's shape. Raises PassError if the
    index map fails or points outside the operand.
    """
    op = op if isinstance(op, Op) else Op.alone(op.operation)
    definition = DEFINITIONS[op.name]
    assert isinstance(definition, MovementOp)
    attributes = tuple((name, str(value)) for name, value in op.attributes())
    slot = _cache_slot(definition, op.operands[0].type.text, op.result.type.text, attributes)
    if not slot:
        slot.extend(_evaluate(definition, op))
    return tuple(slot)


def axis_map(op: "Op | ir.Operation") -> AxisMap | None:
    """Returns a `MovementOp` as one `take` for each axis, or None if it mixes axes or changes the rank."""
    indices = source_indices(op)
    rank = indices[0].ndim
    if len(indices) != rank:
        return None
    source_axes: dict[int, int] = {}
    fixed = []
    for source_axis, index in enumerate(indices):
        varying = [axis for axis in range(rank) if (index != index.take([0], axis)).any()]
        if not varying:
            fixed.append(source_axis)
        elif len(varying) > 1 or source_axes.setdefault(varying[0], source_axis) != source_axis:
            return None
    order = tuple(source_axes[axis] if axis in source_axes else fixed.pop(0) for axis in range(rank))
    lines = [np.moveaxis(indices[source], axis, -1)[(0,) * (rank - 1)] for axis, source in enumerate(order)]
    return AxisMap(order, tuple(line.tolist() for line in lines))


@functools.lru_cache(64)
def _cache_slot(*key: object) -> list[np.ndarray]:
    """Returns the list that holds the indices for this key. The op itself cannot be a key, since it can be erased."""
    return []


def _is_complete(cls: type, method: str, parameters: str, leading: int) -> bool:
    """Returns False for a base class that defines no op. Raises PluginError if a definition lacks a part."""
    function = getattr(cls, method, None)
    if "name" not in vars(cls):
        if function is not None and not cls.__name__.startswith("_"):
            raise PluginError(
                f'{cls.__name__} needs a name, such as name = "my.op"; if it is only a base class, call it '
                f"_{cls.__name__}"
            )
        return False
    name = vars(cls)["name"]
    if not inspect.isfunction(function) or _parameter_count(function, leading) == 0:
        raise PluginError(f"{cls.__name__} must define {method}({parameters})")
    is_reloaded = name in DEFINITIONS and origin(type(DEFINITIONS[name])) == origin(cls)
    if name in OPS and not is_reloaded:
        raise PluginError(f"'{name}' is declared already")
    return True


def _parameter_count(function: Callable[..., object], leading: int) -> int | None:
    """Returns how many positional parameters follow the leading ones, or None if it takes any number."""
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return None
    return max(sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds) - leading, 0)


def _check_cost(cls: type[ElementwiseOp]) -> None:
    if cls.cost is None:
        return
    if not isinstance(cls.cost, Mapping) or not all(
        unit in _UNITS and isinstance(count, int) and count >= 0 for unit, count in cls.cost.items()
    ):
        raise PluginError(
            f'the cost of {cls.__name__} must count instructions by unit, as in {{"vector": 2}}, not {cls.cost!r}; '
            f"the units are {', '.join(_UNITS)}"
        )


def _verify_movement(op: ir.Operation) -> None:
    types = [value.type for value in (*op.operands, *op.results)]
    are_vectors = all(isinstance(type_, ir.VectorType) and type_.rank for type_ in types)
    if len(op.results) != 1 or len(op.regions) or not are_vectors or types[0].element_type != types[1].element_type:
        raise PassError(op, "a movement op takes one vector, and gives one vector with the same element type")
    source_indices(op)


def _evaluate(definition: MovementOp, op: Op) -> list[np.ndarray]:
    shape, source_shape = op.result.shape, op.operands[0].shape
    culprit = f"the index map of '{op.name}'"
    mapped = _parameter_count(definition.index_map, leading=1) or len(shape)
    if mapped > len(shape):
        raise PassError(op.ir, f"{culprit} takes {mapped} indices, but the result is a {op.result.type}")
    kept = len(shape) - mapped
    try:
        found = _call(definition.index_map, op, shape[kept:])
    except PassError:
        raise
    except Exception as error:
        raise PassError(op.ir, f"{culprit} raised {type(error).__name__}: {error}") from error
    if any(index.dtype.kind not in "iu" for index in found):
        raise PassError(op.ir, f"{culprit} must return integers; to divide, use //")
    if kept + len(found) != len(source_shape):
        raise PassError(
            op.ir, f"{culprit} gives {kept + len(found)} indices, but the operand is a {op.operands[0].type}"
        )
    leading = np.indices(shape, sparse=True)[:kept]
    indices = [np.broadcast_to(index.astype(np.intp), shape) for index in (*leading, *found)]
    for index, size in zip(indices, source_shape, strict=True):
        outside = (index < 0) | (index >= size)
        if outside.any():
            element = tuple(np.argwhere(outside)[0].tolist())
            source = tuple(int(each[element]) for each in indices)
            raise PassError(
                op.ir, f"{culprit} takes element {element} from {source}, which is outside the {op.operands[0].type}"
            )
    return indices


def _call(index_map: Callable[..., object], op: Op, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Calls the index map on all indices at once, or on each in turn if it uses `if`, `min` or the like."""
    try:
        with np.errstate(all="raise"):
            found = _as_sequence(index_map(op, *np.indices(shape)))
            return [np.broadcast_to(index, shape) for index in found]
    except (ValueError, TypeError, FloatingPointError):
        table = np.array([_as_sequence(index_map(op, *element)) for element in np.ndindex(shape)])
        return [column.reshape(shape) for column in table.T]


def _as_sequence(found: object) -> Sequence[np.ndarray]:
    """Lets a map for a 1-D operand return its one index without a tuple."""
    return [np.asarray(index) for index in (found if isinstance(found, tuple | list) else [found])]

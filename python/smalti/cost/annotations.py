"""Stores cost records as MLIR attributes, and reads them back.

A record is a dictionary attribute with one entry for each field that differs from its default:

    smalti.cost         on an op: a `Cost`, with loop trips and the grid multiplied in
    smalti.kernel_cost  on a Mosaic kernel's function: a `KernelCost`, and the format's version
    smalti.estimate     on the module: an `Estimate`, and the format's version

Two attributes go the other way, and tell `cost-annotate` what the IR does not:

    smalti.given_cost   on an op: the `Cost` of one run
    smalti.value        on an argument of the entry function: its value, as dense elements

Readers skip entries that they do not know, so adding a field needs no new version; changing what one means does.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from jaxlib.mlir import ir

from smalti.cost.deferred import Deferred
from smalti.cost.records import Cost, Estimate, KernelCost
from smalti.cost.rules import COST_RULES, OpInfo, apply_rule, checked
from smalti.framework import PassError

VERSION = 1
OP_COST = "smalti.cost"
KERNEL_COST = "smalti.kernel_cost"
ESTIMATE = "smalti.estimate"
GIVEN_COST = "smalti.given_cost"
VALUE = "smalti.value"

Record = TypeVar("Record")


def write_cost(op: ir.Operation | ir.OpView, cost: Cost) -> None:
    """Stores an op's cost on it. An op that costs nothing gets no attribute."""
    with op.context:
        if entries := _entries(cost):
            op.attributes[OP_COST] = ir.DictAttr.get(entries)
        elif OP_COST in op.attributes:
            del op.attributes[OP_COST]


def read_cost(op: ir.Operation | ir.OpView) -> Cost:
    """Returns the cost that `cost-annotate` stored on an op, or a zero cost."""
    return _decoder(Cost)(op.attributes[OP_COST]) if OP_COST in op.attributes else Cost()


def write_given_cost(op: ir.Operation | ir.OpView, cost: Cost) -> None:
    """Tells `cost-annotate` the cost of one run of an op."""
    with op.context:
        op.attributes[GIVEN_COST] = ir.DictAttr.get(_entries(cost))


def read_given_cost(op: ir.Operation | ir.OpView) -> Cost | None:
    """Returns the op's `smalti.given_cost`, if it has one. Raises ValueError if that is malformed."""
    if GIVEN_COST not in op.attributes:
        return None
    try:
        given = ir.DictAttr(op.attributes[GIVEN_COST])
        for name, _ in _items(given):
            if name not in _field_types(Cost):
                raise ValueError(f"it has no field {name}")
        return checked(_decoder(Cost)(given))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{GIVEN_COST} must be a dictionary such as {{flops = 8, bytes_accessed = 4}}: {error}"
        ) from None


def given_cost(op: ir.Operation, name: str) -> Cost | None:
    """Returns the user's cost for one run of the op: its attribute, or else `COST_RULES[name]`, or None."""
    try:
        given = read_given_cost(op)
        if given is None and name in COST_RULES:
            return apply_rule(COST_RULES[name], OpInfo.of(op))
        return given
    except (TypeError, ValueError) as error:
        raise PassError(op, str(error)) from None


def write_kernel_cost(function: ir.Operation | ir.OpView, cost: KernelCost) -> None:
    """Stores a kernel's cost on its function."""
    _write_versioned(function, KERNEL_COST, cost)


def read_kernel_cost(function: ir.Operation | ir.OpView) -> KernelCost:
    """Returns the cost that `cost-annotate` stored on a kernel's function."""
    return _read_versioned(function, KERNEL_COST, KernelCost)


def write_estimate(module: ir.Operation | ir.OpView, estimate: Estimate) -> None:
    """Stores a program's cost on its module."""
    _write_versioned(module, ESTIMATE, estimate)


def read_estimate(module: ir.Module | ir.Operation | ir.OpView) -> Estimate:
    """Returns the estimate that `cost-annotate` stored on a StableHLO or Mosaic module."""
    return _read_versioned(module.operation, ESTIMATE, Estimate)


def argument_attributes(function: ir.Operation) -> list[dict[str, ir.Attribute]]:
    """Returns the attributes of each of a function's arguments."""
    return listed_attributes(function, "arg_attrs") or [{} for _ in function.regions[0].blocks[0].arguments]


def listed_attributes(function: ir.Operation, key: str) -> list[dict[str, ir.Attribute]]:
    """Returns the dictionaries under `key`, "arg_attrs" or "res_attrs", or an empty list if it is absent."""
    return [dict(_items(each)) for each in function.attributes.get(key, ())]


def _write_versioned(op: ir.Operation | ir.OpView, name: str, record: object) -> None:
    with op.context:
        op.attributes[name] = ir.DictAttr.get(_entries(record) | {"version": _encode(VERSION)})


def _read_versioned(op: ir.Operation | ir.OpView, name: str, kind: type[Record]) -> Record:
    if name not in op.attributes:
        raise ValueError(f"{op.operation.name} has no {name} attribute; run cost-annotate first")
    attribute = ir.DictAttr(op.attributes[name])
    version = ir.IntegerAttr(attribute["version"]).value
    if version > VERSION:
        raise ValueError(f"{name} has version {version}, and this smalti reads up to {VERSION}; upgrade smalti")
    return _decoder(typing.cast(Hashable, kind))(attribute)


@functools.cache
def _defaults(kind: type) -> dict[str, object]:
    return vars(kind())


@functools.cache
def _field_types(kind: type) -> dict[str, type]:
    hints = typing.get_type_hints(kind)
    return {name: typing.get_args(own)[0] if typing.get_origin(own) is Deferred else own for name, own in hints.items()}


def _entries(record: object) -> dict[str, ir.Attribute]:
    """Encodes the fields of a record that differ from their defaults."""
    kind: type = type(record)
    defaults = _defaults(kind)
    values = ((name, getattr(record, name)) for name in vars(record))
    return {name: _encode(value) for name, value in values if value != defaults.get(name, value)}


def _encode(value: Any) -> ir.Attribute:
    if isinstance(value, float):
        return ir.FloatAttr.get_f64(value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if hasattr(value, "__index__") and abs(value) < 1 << 63:
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(value))
    if isinstance(value, tuple | list):
        return ir.ArrayAttr.get([_encode(item) for item in value])
    if dataclasses.is_dataclass(value):
        return ir.DictAttr.get(_entries(value))
    if isinstance(value, Mapping):
        return ir.DictAttr.get({key: _encode(item) for key, item in value.items()})
    return ir.FloatAttr.get_f64(float(value))


@functools.cache
def _decoder(kind: Any) -> Callable[[ir.Attribute], Any]:
    """Returns the function that reads a value of this type from its attribute."""
    if kind in (int, float, str, bool):
        return lambda attribute: kind(attribute.value)
    if typing.get_origin(kind) is tuple:
        item = _decoder(typing.get_args(kind)[0])
        return lambda attribute: tuple(item(attribute[index]) for index in range(len(attribute)))
    if hasattr(kind, "__dataclass_fields__"):
        fields = {name: _decoder(field) for name, field in _field_types(kind).items()}
        return lambda attribute: kind(**{name: fields[name](own) for name, own in _items(attribute) if name in fields})
    value = _decoder(typing.get_args(kind)[1])
    return lambda attribute: {name: value(own) for name, own in _items(attribute)}


def _items(dictionary: ir.DictAttr) -> list[tuple[str, ir.Attribute]]:
    return [(entry.name, entry.attr) for entry in map(dictionary.__getitem__, range(len(dictionary)))]

"""Converts options to and from text. They are the typed parameters of a pass class or of a pipeline's builder."""

import enum
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from smalti.framework.syntax import PipelineError
from smalti.targets import System, Target

Built = TypeVar("Built")
REQUIRED = inspect.Parameter.empty

BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class PassOption(NamedTuple):
    """One option: the name of its parameter, its type, and its default or `REQUIRED`."""

    parameter: str
    type: object
    default: object


def options_of(factory: Callable[..., object]) -> dict[str, PassOption]:
    """Returns the options of a pass class or a pipeline builder, keyed by their spelling in a pipeline."""
    hints = typing.get_type_hints(factory)
    return {
        name.replace("_", "-"): PassOption(name, _without_none(hints.get(name, str)), parameter.default)
        for name, parameter in inspect.signature(factory).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    }


def call_with_options(name: str, factory: Callable[..., Built], written: Mapping[str, str | None]) -> Built:
    """Calls the factory with the written options converted to its types. A `**` parameter gets the rest as text."""
    options = options_of(factory)
    takes_any = len(options) < len(inspect.signature(factory).parameters)
    arguments = {}
    for key, text in written.items():
        if key not in options and not takes_any:
            known = f"its options are {', '.join(options)}" if options else "it takes none"
            raise PipelineError(f"{name} has no option '{key}'{suggestion(key, options)} ({known})")
        option = options.get(key, PassOption(key.replace("-", "_"), str, None))
        if text is None and key in options and option.type is not bool:
            raise PipelineError(f"{name}: the option '{key}' needs a value: {key}=<{describe(option.type)}>")
        try:
            arguments[option.parameter] = _convert("true" if text is None else text, option.type)
        except (ValueError, KeyError):
            raise PipelineError(f"{name}: the option '{key}' takes <{describe(option.type)}>, not {text!r}") from None
    for key, option in options.items():
        if option.default is REQUIRED and key not in written:
            raise PipelineError(f"{name} needs the option '{key}'")
    try:
        return factory(**arguments)
    except ValueError as error:
        raise PipelineError(f"{name}: {error}") from None


def format_value(value: object) -> str:
    """Returns an option's value as it is written in a pipeline."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, enum.Enum):
        return str(value.value)
    if isinstance(value, Target | System):
        return value.name
    if isinstance(value, tuple | list):
        return ",".join(map(format_value, value))
    return str(value)


def describe(kind: object) -> str:
    """Returns an option's type as help text shows it, such as "int,..." for a tuple of integers."""
    if choices := _choices(kind):
        return "|".join(choices)
    if typing.get_origin(kind) in (tuple, list):
        return f"{describe(typing.get_args(kind)[0])},..."
    return getattr(kind, "__name__", str(kind)).lower()


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns a "did you mean" clause with the nearest known word, or "" if none is near."""
    import difflib  # Only a mistake needs it.

    nearest = difflib.get_close_matches(word[:100], list(known), n=1)
    return f"; did you mean '{nearest[0]}'?" if nearest else ""


def _convert(text: str, kind: object) -> object:
    if kind is bool:
        return BOOLEANS[text.lower()]
    if choices := _choices(kind):
        return choices[text]
    if (sequence := typing.get_origin(kind)) in (tuple, list):
        return sequence(_convert(item, typing.get_args(kind)[0]) for item in text.split(",") if item)
    if kind in (Any, object):
        return text
    return typing.cast(Callable[[str], object], kind)(text)


def _choices(kind: object) -> dict[str, object]:
    if typing.get_origin(kind) is Literal:
        return {format_value(choice): choice for choice in typing.get_args(kind)}
    if isinstance(kind, enum.EnumType):
        members: Mapping[str, enum.Enum] = kind.__members__
        return {format_value(choice): choice for choice in members.values()}
    return {}


def _without_none(kind: object) -> object:
    """Returns the type that text is converted to. For a union, that is the first member other than None."""
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return next(member for member in typing.get_args(kind) if member is not types.NoneType)
    return kind

"""Lets a record compute one of its fields only when that is first read."""

from collections.abc import Callable
from typing import Generic, TypeVar

Held = TypeVar("Held")


class Deferred(Generic[Held]):
    """A field of a dataclass that takes a value, or a function that returns the value. Reading it gives the value."""

    def __init__(self, default: Held) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, record: object, owner: type) -> Held:
        if record is None:
            return self._default
        if callable(held := vars(record)[self._name]):
            held = vars(record)[self._name] = held()
        return held  # type: ignore[no-any-return]

    def __set__(self, record: object, value: Held | Callable[[], Held]) -> None:
        vars(record)[self._name] = value

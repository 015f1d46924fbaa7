"""Tables from op names to rules, which plugins can extend."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from jaxlib.mlir import ir

from smalti.framework.diagnostics import PassError
from smalti.framework.dialects import declare
from smalti.framework.registry import PluginError, load_installed_plugins, origin

Rule = TypeVar("Rule")
Definition = TypeVar("Definition")


class Rules(Mapping[str, Rule]):
    """A table of one kind of rule, such as "layout", by op name. A module may hold any op that has a rule."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._rules: dict[str, object] = {}
        self._defaults: list[tuple[Collection[str], object]] = []

    def register(self, *op_names: str, replace: bool = False) -> Callable[[Definition], Definition]:
        """Returns a decorator that registers the rule for these ops. Overriding a rule takes `replace=True`."""

        def add(rule: Definition) -> Definition:
            for name in op_names:
                if name in self._rules and not replace and origin(self._rules[name]) != origin(rule):
                    raise PluginError(f"'{name}' has a {self.kind} rule already; pass replace=True to override it")
                self._rules[name] = rule
                declare(name)
            return rule

        return add

    def default_for(self, op_names: Collection[str]) -> Callable[[Definition], Definition]:
        """Returns a decorator that registers the rule for those of these ops that have none. The set may grow later."""

        def add(rule: Definition) -> Definition:
            self._defaults.append((op_names, rule))
            return rule

        return add

    def for_op(self, op: "ir.Operation | ir.OpView") -> Rule:
        """Returns the op's rule. Raises PassError at the op if it has none."""
        name = op.operation.name
        try:
            return self[name]
        except KeyError:
            raise PassError(op, f"'{name}' is not supported: it has no {self.kind} rule") from None

    def get(self, op_name: str, default: Any = None) -> Any:
        if op_name not in self._rules:
            load_installed_plugins()
        if op_name in self._rules:
            return self._rules[op_name]
        for names, rule in self._defaults:
            if op_name in names:
                return rule
        return default

    def __getitem__(self, op_name: str) -> Rule:
        if (rule := self.get(op_name, self)) is self:
            raise KeyError(op_name)
        return rule  # type: ignore[no-any-return]

    def __contains__(self, op_name: object) -> bool:
        return isinstance(op_name, str) and self.get(op_name, self) is not self

    def __iter__(self) -> Iterator[str]:
        return iter({**self._rules, **{name: None for names, _ in self._defaults for name in names}})

    def __len__(self) -> int:
        return sum(1 for _ in self)

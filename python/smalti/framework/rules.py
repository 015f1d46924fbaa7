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
    """One kind of rule ("layout", "price"), by op name. Modules may hold any op that has a rule."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._rules: dict[str, Any] = {}
        self._defaults: list[tuple[Collection[str], Any]] = []

    def register(self, *op_names: str, replace: bool = False) -> Callable[[Definition], Definition]:
        """A decorator that makes its argument the rule for these ops. Overriding a rule takes `replace=True`."""

        def add(rule: Definition) -> Definition:
            for name in op_names:
                if name in self._rules and not replace and origin(self._rules[name]) != origin(rule):
                    raise PluginError(f"'{name}' has a {self.kind} rule already; pass replace=True to override it")
                self._rules[name] = rule
                declare(name)
            return rule

        return add

    def default_for(self, op_names: Collection[str]) -> Callable[[Definition], Definition]:
        """The same, for those of these ops that get no rule of their own. The collection may grow later."""

        def add(rule: Definition) -> Definition:
            self._defaults.append((op_names, rule))
            return rule

        return add

    def for_op(self, op: "ir.Operation | ir.OpView") -> Rule:
        """The op's rule. An op without one is an error at its location."""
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

    def __contains__(self, op_name: Any) -> bool:
        return self.get(op_name, self) is not self

    def __iter__(self) -> Iterator[str]:
        return iter({**self._rules, **{name: None for names, _ in self._defaults for name in names}})

    def __len__(self) -> int:
        return sum(1 for _ in self)

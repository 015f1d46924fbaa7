"""Tables from op names to rules, which plugins can extend."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from jaxlib.mlir import ir

from smalti.framework.diagnostics import PassError
from smalti.framework.registry import PluginError, load_installed_plugins, origin

Rule = TypeVar("Rule")
Definition = TypeVar("Definition")


class Rules(Mapping[str, Rule]):
    """One kind of rule ("layout", "price"), by op name."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._rules: dict[str, Any] = {}

    def register(self, *op_names: str, replace: bool = False) -> Callable[[Definition], Definition]:
        """A decorator that makes its argument the rule for these ops. Overriding a rule takes `replace=True`."""

        def add(rule: Definition) -> Definition:
            for name in op_names:
                if name in self._rules and not replace and origin(self._rules[name]) != origin(rule):
                    raise PluginError(f"'{name}' has a {self.kind} rule already; pass replace=True to override it")
                self._rules[name] = rule
            return rule

        return add

    def for_op(self, op: "ir.Operation | ir.OpView") -> Rule:
        """The op's rule. An op without one is an error at its location."""
        name = op.operation.name
        try:
            return self[name]
        except KeyError:
            raise PassError(op, f"'{name}' is not supported: it has no {self.kind} rule") from None

    def __getitem__(self, op_name: str) -> Rule:
        if op_name not in self._rules:
            load_installed_plugins()
        return self._rules[op_name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

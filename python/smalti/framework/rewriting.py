"""Passes that are made of rewrite patterns, which MLIR's drivers apply."""

import functools
import inspect
from collections.abc import Callable
from typing import ClassVar, TypeVar

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs._mlir import rewrite

from smalti.framework.builder import Builder
from smalti.framework.diagnostics import PassError, count
from smalti.framework.mistakes import driver_erasing, erase_unchecked
from smalti.framework.passes import Pass

Method = TypeVar("Method", bound=Callable[..., object])

_MOST_SWEEPS = 100
_MOST_REWRITES = 200_000


def pattern(*op_names: str, benefit: int = 1) -> Callable[[Method], Method]:
    """Marks a method `(self, b, op)` of a `PatternPass` as a pattern for these ops. A greater benefit is tried first.

    It returns what replaces the op's results, built with `b`: a value, or a list of them, which is empty to erase an
    op that has none. It returns the op itself if it has changed it in place, and None to leave it.
    """
    if not op_names or not all(isinstance(name, str) and "." in name for name in op_names):
        raise TypeError('a pattern names the ops that it matches, as in @pattern("arith.divf")')

    def mark(method: Method) -> Method:
        vars(method)["matches"] = op_names, benefit
        return method

    return mark


class PatternPass(Pass):
    """Applies its methods that are marked with `pattern`, until none applies, and erases the ops that are left unused.

    With `repeats = False` it visits each op once, leaves alone what the patterns build, and erases nothing more.
    """

    anchor = "func.func"
    repeats: ClassVar[bool] = True

    def run(self, op: ir.Operation) -> None:
        methods = inspect.getmembers(
            type(self), lambda member: inspect.isfunction(member) and "matches" in vars(member)
        )
        if not methods:
            raise PassError(op, f"{self.name} has no method that is marked with @pattern")
        patterns = rewrite.RewritePatternSet()
        rewriting = _Rewriting(self)
        for name, method in methods:
            op_names, benefit = method.matches
            for op_name in op_names:
                patterns.add(op_name, functools.partial(rewriting.fails, name), benefit)
        with driver_erasing():
            settled = _apply_greedily(op, patterns.freeze()) if self.repeats else _apply_once(op, patterns.freeze())
        if rewriting.error:
            raise rewriting.error
        if not settled:
            raise rewriting.endless(op.location)


class _Rewriting:
    """The state of one run of a pattern driver.

    No exception may unwind through MLIR's C++. So the first one is kept, and no pattern applies after it.
    """

    def __init__(self, owner: PatternPass) -> None:
        self.owner = owner
        self.error: BaseException | None = None
        self.rewrites = 0
        self.latest: tuple[str, ir.Location] | None = None

    def fails(self, name: str, view: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
        """Applies one pattern, and returns True if it did not match, which is what MLIR's driver expects."""
        try:
            return self.error is not None or not self._apply(name, view.operation, rewriter)
        except BaseException as error:
            self.error = error
            return True

    def endless(self, otherwise: ir.Location) -> PassError:
        """Returns the error for patterns that do not converge."""
        name, location = self.latest or ("a pattern", otherwise)
        advice = "if a pattern matches what it builds, set `repeats = False`"
        return PassError(location, f"{self.owner.name} does not settle, since {name} keeps changing the IR; {advice}")

    def _apply(self, name: str, op: ir.Operation, rewriter: rewrite.PatternRewriter) -> bool:
        builder = Builder(op)
        location = op.location
        with rewriter.ip, location:
            made = getattr(self.owner, name)(builder, op)
        if made is None:
            for unused in reversed(builder.made):
                if not any(True for result in unused.results for _ in result.uses):
                    erase_unchecked(unused)
            return False
        if (values := self._replacements(name, op, made)) is not None:
            rewriter.replace_op(op, values)
        count(name)
        self.rewrites += 1
        self.latest = name, location
        if self.rewrites > _MOST_REWRITES and self.owner.repeats:
            raise self.endless(location)
        return True

    def _replacements(self, name: str, op: ir.Operation, made: object) -> list[ir.Value] | None:
        """Checks what a pattern returned, and returns the values that replace the op, or None if the op stays."""
        if isinstance(made, ir.Operation | ir.OpView):
            if made.operation == op:
                return None
            made = made.results
        values: list[ir.Value] = list(made) if isinstance(made, list | tuple | ir.OpResultList) else [made]
        culprit = f"the pattern {name} of {self.owner.name}"
        if not all(isinstance(value, ir.Value) for value in values):
            raise PassError(op, f"{culprit} must return values, the op or None, not {type(made).__name__}")
        wanted, given = (", ".join(str(value.type) for value in side) or "nothing" for side in (op.results, values))
        if wanted != given:
            raise PassError(op, f"{culprit} replaces {wanted} by {given}")
        if any(value == result for value in values for result in op.results):
            raise PassError(op, f"{culprit} replaces the op by its own result; to leave it, return None")
        return values


def _apply_once(op: ir.Operation, patterns: rewrite.FrozenRewritePatternSet) -> bool:
    rewrite.walk_and_apply_patterns(op, patterns)
    return True


def _apply_greedily(op: ir.Operation, patterns: rewrite.FrozenRewritePatternSet) -> bool:
    """Applies patterns until none matches, and returns whether they converged. Folding is left to `canonicalize`."""
    config = rewrite.GreedyRewriteConfig()
    config.max_iterations = _MOST_SWEEPS
    config.use_top_down_traversal = True
    config.enable_folding = config.enable_constant_cse = False
    config.region_simplification_level = rewrite.GreedySimplifyRegionLevel.DISABLED
    try:
        rewrite.apply_patterns_and_fold_greedily(op, patterns, config)
    except RuntimeError:
        return False
    return True

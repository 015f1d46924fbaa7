"""Passes that misbehave on request, for testing the driver."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from smalti.framework import Pass, PassError, register_pipeline, remark, walk, warning


class Complain(Pass):
    """Emits the diagnostic that each op's `test.say` attribute asks for."""

    name = "test-complain"
    anchor = "func.func"
    word: str = "marked"

    def run(self, op):
        for inner in walk(op):
            severity = inner.attributes["test.say"].value if "test.say" in inner.attributes else None
            if severity == "error":
                raise PassError(inner, f"{self.word} 42", notes=[(op, "in this function")])
            if severity:
                {"warning": warning, "remark": remark}[severity](inner, self.word)


class Crash(Pass):
    """Divides by zero."""

    name = "test-crash"

    def run(self, op):
        return 1 / 0


class Break(Pass):
    """Leaves IR that does not verify."""

    name = "test-break"
    anchor = "func.func"

    def run(self, op):
        op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([], []))


class Miscompile(Pass):
    """Adds where it should multiply, which verifies."""

    name = "test-miscompile"

    def run(self, op):
        for inner in walk(op):
            if inner.name == "arith.mulf":
                with ir.InsertionPoint(inner), inner.location:
                    inner.result.replace_all_uses_with(arith.addf(*inner.operands))
                inner.erase()


register_pipeline("test-pipeline", "Cleans, then complains.", lambda word="piped": f"cse,test-complain{{word={word}}}")

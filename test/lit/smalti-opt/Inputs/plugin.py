"""Passes that misbehave on request, for testing the driver."""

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


register_pipeline("test-pipeline", "Cleans, then complains.", lambda word="piped": f"cse,test-complain{{word={word}}}")

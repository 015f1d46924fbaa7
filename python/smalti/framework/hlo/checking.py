"""Finds the faults in HLO on which XLA's parser and converter abort the process, and do not raise."""

from smalti.framework.hlo import HloError
from smalti.framework.hlo.text import HloText, Instruction, arrays_of, elements_of


def check_structure(module: HloText) -> None:
    """Raises `HloError` at an undefined name, a gap among the parameters, or a tuple of the wrong length."""
    computations: dict[str, int] = {}  # How many arrays each returns.
    for name, body in module.computations.items():
        shapes: dict[str, str] = {}
        numbers = set(map(str, range(sum(each.opcode == "parameter" for each in body))))
        for each in body:
            missing = [own for own in each.operands if own not in shapes]
            missing += [own for own in each.callees() if own not in computations]
            if missing:
                raise _fault(each, f"uses %{missing[0]}, which the HLO does not define before it")
            if each.opcode == "parameter":
                if each.literal.strip() not in numbers:
                    raise _fault(each, "has a number that is taken, or leaves a gap among the parameters in the HLO")
                numbers.remove(each.literal.strip())
            elif each.opcode == "get-tuple-element":
                index = each.attributes.get("index", "")
                if not (each.operands and index.isdecimal() and elements_of(shapes[each.operands[0]])[int(index) :]):
                    raise _fault(each, "takes an element that its operand does not have in the HLO")
            elif each.opcode in ("fusion", "call", "conditional"):
                if any(computations[own] != len(arrays_of(each.shape)) for own in each.callees()):
                    raise _fault(each, "has another shape in the HLO than the computation that it calls")
            elif each.opcode.endswith(("-update", "-done")) and not each.operands:
                raise _fault(each, "has no operand in the HLO")
            shapes[each.name] = each.shape
        computations[name] = next(len(arrays_of(each.shape)) for each in body if each.is_root)


def _fault(each: Instruction, what: str) -> HloError:
    return HloError(f"%{each.name} {what}", each.line)

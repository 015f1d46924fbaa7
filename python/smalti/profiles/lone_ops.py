"""Makes an HLO module of ops of which a profile has only their own lines.

Each operand becomes a parameter. A fusion's body is missing, so it is costed from its operands, its results and the
counts that XLA recorded. A wait, a loop or a kernel cannot be costed from its line at all.
"""

import dataclasses
import math
import re
from collections.abc import Sequence

from smalti.framework.hlo import HloError
from smalti.framework.hlo.text import ArrayShape, Instruction, arrays_of, parse_instruction
from smalti.profiles.records import ProfiledOp

_SUMS = "all-reduce", "reduce-scatter"
_CONTROL_FLOW = "while", "conditional", "call"
_REFERS_TO_COMPUTATION = "calls", "to_apply", "select"
_OF_OTHER_INSTRUCTIONS = "control-predecessors", "channel_id", "use_global_device_ids", "metadata"


class Unpredictable(Exception):
    """An op cannot be costed from its line. The message is a plural noun for such ops, with the reason."""


def is_only_overhead(op: ProfiledOp) -> bool:
    """Returns whether an op does no work itself: it starts or awaits another, or runs those inside it."""
    opcode = re.search(r"\s([\w-]+)\(", op.hlo)
    return opcode is not None and (opcode[1] in _CONTROL_FLOW or opcode[1].endswith(("-start", "-update", "-done")))


def standalone(op: ProfiledOp) -> Instruction:
    """Returns the op's instruction, changed so that it needs nothing from its module. Raises `Unpredictable`."""
    if not op.hlo:
        raise Unpredictable("ops whose HLO is not in the profile")
    if is_only_overhead(op):
        raise Unpredictable("loops and asynchronous ops, which need the whole module from a .xplane.pb")
    try:
        line = parse_instruction(op.hlo)
    except HloError:
        raise Unpredictable("ops whose line of HLO is cut short") from None
    if op.is_kernel and "backend_config" not in line.attributes:
        raise Unpredictable("Pallas kernels, whose code is not in the profile: give the program")
    if not all(line.operand_shapes):
        raise Unpredictable("ops whose line of HLO lacks the types of their operands")
    kind = line.attributes.get("kind")
    if kind == "kCustom" or (kind == "kOutput" and not op.flops):
        raise Unpredictable("custom fusions and matmuls whose line of HLO does not say what they compute")
    kept = {key: value for key, value in line.attributes.items() if key not in _OF_OTHER_INSTRUCTIONS}
    line = dataclasses.replace(line, name="op", operands=[], attributes=kept, is_root=False)
    if "replica_groups" in kept:
        kept |= {"channel_id": "1"} | ({} if line.opcode == "all-to-all" else {"use_global_device_ids": "true"})
    if line.opcode in _SUMS:
        kept["to_apply"] = f"%sum.{arrays_of(line.shape)[0].dtype}"
    elif any(key in kept for key in _REFERS_TO_COMPUTATION):
        return _as_fusion(line, "matmul_flops" if kind == "kOutput" else "flops", op)
    return line


def module_text(lines: Sequence[Instruction]) -> str:
    """Returns a scheduled module that runs each of these once. The instructions are called op.0, op.1 and so on."""
    parameters, body = list[str](), list[str]()
    for number, line in enumerate(lines):
        operands = [f"operand.{len(parameters) + at}" for at in range(len(line.operand_shapes))]
        for name, shape in zip(operands, line.operand_shapes, strict=True):
            parameters.append(f"%{name} = {shape} parameter({len(parameters)})")
        body.append(str(dataclasses.replace(line, name=f"op.{number}", operands=operands)))
    shapes, names = ", ".join(line.shape for line in lines), ", ".join(f"%op.{at}" for at in range(len(lines)))
    sums = sorted({arrays_of(line.shape)[0].dtype for line in lines if line.opcode in _SUMS})
    entry = "ENTRY %main {", *parameters, *body, f"ROOT %all = ({shapes}) tuple({names})", "}"
    return "\n".join(["HloModule ops, is_scheduled=true", *map(_sum_computation, sums), *entry, ""])


def _sum_computation(dtype: str) -> str:
    body = f"%a = {dtype}[] parameter(0)\n%b = {dtype}[] parameter(1)\nROOT %c = {dtype}[] maximum(%a, %b)"
    return f"%sum.{dtype} {{\n{body}\n}}"


def _as_fusion(line: Instruction, flops_key: str, op: ProfiledOp) -> Instruction:
    """Returns the custom call that stands for a fusion with no body.

    A fusion may read a slice of a large operand, or update one in place. If XLA counted fewer bytes than the arrays
    have, the largest arrays are cut to one size, such that the total is XLA's.
    """
    operands, results = [array for shape in line.operand_shapes for array in arrays_of(shape)], arrays_of(line.shape)
    sizes = sorted(map(_bytes, operands + results))
    most, left = math.inf, op.bytes_accessed or math.inf
    for position, size in enumerate(sizes):
        if size * (len(sizes) - position) > left:
            most = left // (len(sizes) - position)
            break
        left -= size

    def spelled(array: ArrayShape) -> str:
        if _bytes(array) <= most:
            return "".join(array)
        space = re.search(r"S\(\d+\)", array.layout)
        return f"u8[{most}]{{0:T(1024){space[0] if space else ''}}}"

    attributes = {"custom_call_target": '"smalti.fusion"', "frontend_attributes": f'{{{flops_key}="{op.flops}"}}'}
    shape = f"({', '.join(map(spelled, results))})"
    return Instruction("op", shape, "custom-call", [], attributes, list(map(spelled, operands)))


def _bytes(array: ArrayShape) -> int:
    """Returns an array's size without padding, as XLA counts it."""
    bits = re.search(r"\d+", array.dtype)
    return math.prod(map(int, re.findall(r"\d+", array.sizes))) * (int(bits[0]) if bits else 8) // 8

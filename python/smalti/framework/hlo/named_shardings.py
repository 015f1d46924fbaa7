"""Respells the shardings that name their mesh, which newer dumps have, as the attributes that Shardy's import reads.

`sharding={mesh['x'=4], [{'x'}, {}]}` becomes `xla.sdy.sharding="#sdy.sharding<@mesh0, [{\\"x\\"}, {}]>"`.
"""

import re
from collections.abc import Iterator

from smalti.framework.hlo.text import HloText, Instruction, arrays_of, elements_of

ENTER, LEAVE = "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"
"""The targets of the custom calls on the two sides of a shard_map."""
_NAMED = re.compile(r"\{mesh(\[[^]]*\])((?:[^{}]|\{[^{}]*\})*)\}")
_DIMENSIONS = re.compile(r"\[\{.*\}\]")
_MANUAL = re.compile(r"manual=(\{[^}]*\})")


def respell_named_shardings(module: HloText) -> None:
    """Rewrites the module in place, if it has such shardings."""
    named = (found for each in module.instructions() for found in _NAMED.finditer(each.attributes.get("sharding", "")))
    meshes = {axes: f"mesh{at}" for at, axes in enumerate(dict.fromkeys(found[1] for found in named))}
    if not meshes:
        return
    listed = ", ".join(f"{name} = #sdy.mesh<{axes}>" for axes, name in meshes.items()).replace("'", '"')
    module.attributes["frontend_attributes"] = f"{{xla.sdy.meshes={{{listed}}}}}"
    for name, body in module.computations.items():
        module.computations[name] = list(_respelled(body, meshes, is_entry=name == module.entry))
    for each in module.instructions():
        each.attributes.pop("sharding", None)


def _respelled(body: list[Instruction], meshes: dict[str, str], is_entry: bool) -> Iterator[Instruction]:
    by_name = {each.name: each for each in body}
    for each in body:
        shardings = _shardings(each, meshes)
        if each.target == ENTER:  # A constraint on each operand holds its sharding.
            constraints = [by_name[name] for name in each.operands]
            inputs = [own for constraint in constraints for own in _shardings(constraint, meshes)]
            _add(each, in_shardings=_per_value(inputs), manual_axes=_manual_axes(each))
        elif each.target == LEAVE and each.operands:
            call = by_name[each.operands[0]]
            call = by_name[call.operands[0]] if call.opcode == "get-tuple-element" else call
            _add(each, out_shardings=_per_value(shardings), manual_axes=_manual_axes(call))
        elif not shardings or "manual" in each.attributes["sharding"]:
            pass
        elif each.opcode == "parameter":
            _add(each, **({"sharding": f"#sdy.sharding{shardings[0]}"} if is_entry else {}))
        elif each.opcode != "tuple":
            _add(each, sharding=_per_value(shardings))
        elif is_entry and each.is_root and len(shardings) == len(each.operands):
            for at, (shape, sharding) in enumerate(zip(elements_of(each.shape), shardings, strict=True)):
                result = Instruction(
                    f"{each.name}.result{at}", shape, "custom-call", [each.operands[at]], line=each.line
                )
                result.attributes["custom_call_target"] = '"Sharding"'
                _add(result, sharding=_per_value([sharding]))
                each.operands[at] = result.name
                yield result
        yield each


def _shardings(each: Instruction, meshes: dict[str, str]) -> list[str]:
    """Returns the sharding of each array of an instruction in Shardy's notation, or none if one is not named."""
    arrays, named = arrays_of(each.shape), _NAMED.findall(each.attributes.get("sharding", ""))
    shardings = []
    for array, (axes, rest) in zip(arrays, named, strict=False):
        whole = f"[{', '.join('{}' for _ in re.findall('[0-9]+', array.sizes))}]"
        shardings.append(f"<@{meshes[axes]}, {found[0] if (found := _DIMENSIONS.search(rest)) else whole}>")
    return shardings if len(shardings) == len(arrays) else []


def _per_value(shardings: list[str]) -> str:
    return f"#sdy.sharding_per_value<[{', '.join(shardings)}]>"


def _manual_axes(each: Instruction) -> str:
    """Returns the axes that an instruction's sharding lists as manual, or else all those of its mesh."""
    sharding = each.attributes.get("sharding", "")
    every = ", ".join(re.findall(r"('[^']*')=", sharding.partition("]")[0]))
    return f"#sdy<manual_axes{found[1] if (found := _MANUAL.search(sharding)) else f'{{{every}}}'}>"


def _add(each: Instruction, **attributes: str) -> None:
    """Adds Shardy's attributes to an instruction's frontend attributes."""
    entries = [f'xla.sdy.{key}="{value}"'.replace("'", r"\"") for key, value in attributes.items()]
    entries += filter(None, [each.attributes.get("frontend_attributes", "{}")[1:-1]])
    each.attributes["frontend_attributes"] = f"{{{','.join(entries)}}}"

"""Lowers workloads with Mosaic 0.5.3's passes, for comparison with smalti's. As a script, it needs JAX 0.5.3.

python -m workloads.mosaic_053 SUITE GENERATION FOLDER   # writes CASE.N.mlir, serialised, for each kernel it lowers
"""

import importlib
import re
import subprocess
import sys
import venv
from pathlib import Path

_ROTATE = re.compile(
    r"(%(\w+)) = tpu\.rotate (\S+) by (\d+) dim (\d)(?: stride (\d+) stride_dim (\d))? : (vector<\w+>)"
)
# An iota with no dimension counted through the whole vreg.
_IOTA = re.compile(r"%(\w+) = tpu\.iota : (vector<8x128xi32>)")
_BY_AXES = r"""%sublane\1 = tpu.iota {dimension = 0 : i32} : \2
%lane\1 = tpu.iota {dimension = 1 : i32} : \2
%lanes\1 = arith.constant dense<128> : \2
%start\1 = arith.muli %sublane\1, %lanes\1 : \2
%\1 = arith.addi %start\1, %lane\1 : \2"""


def python():
    """Returns the path of a Python that has JAX 0.5.3. It is installed under build/ on first use."""
    folder = Path(__file__).resolve().parents[2] / "build" / "jax-0.5.3"
    if not list(folder.glob("lib/*/site-packages/jax-0.5.3.dist-info")):
        venv.create(folder, with_pip=True)
        subprocess.check_call([folder / "bin" / "python", "-m", "pip", "install", "-q", "jax==0.5.3", "absl-py"])
    return folder / "bin" / "python"


def with_dynamic_rotates(text):
    """Replaces each `tpu.rotate`, which jaxlib has since dropped, by a `tpu.dynamic_rotate`."""

    def rewrite(match):
        result, name, value, amount, dimension, stride, along, type = match.groups()
        attributes = f"dimension = {dimension} : si32"
        attributes += f", stride = {stride} : si32, stride_dimension = {along} : si32" if stride else ""
        rotate = f'"tpu.dynamic_rotate"({value}, %by{name}) <{{{attributes}}}> : ({type}, i32) -> {type}'
        return f"%by{name} = arith.constant {amount} : i32\n{result} = {rotate}"

    return _ROTATE.sub(rewrite, text)


def each_case(suite, visit):
    """Yields the name of each case that JAX 0.5.3 can lower, and the result of `visit` on each of its kernels."""
    import jax
    from jax._src import tpu_custom_call
    from jaxlib.mlir import ir

    found, serialize = [], tpu_custom_call._lower_mosaic_module_to_asm

    def keep(module, **options):
        with module.context, ir.Location.unknown():
            found.append(visit(module.operation.get_asm(binary=True, enable_debug_info=True)))
        return serialize(module, **options)

    tpu_custom_call._lower_mosaic_module_to_asm = keep
    for name, build in importlib.import_module(f"workloads.{suite}").CASES.items():
        found.clear()
        try:
            case = build()
            jax.jit(case.fn).trace(*case.args).lower(lowering_platforms=("tpu",))
        except Exception as error:
            print(f"JAX {jax.__version__} cannot lower {name}: {type(error).__name__}", file=sys.stderr)
        else:
            yield name, list(found)


def _modernise(module, logical):
    """Rewrites `module` into today's dialect, with the same semantics. `logical` is the module before lowering."""
    from jaxlib.mlir import ir

    def visit(op):
        for name in ("in_layout", "out_layout"):
            if name in op.attributes:
                del op.attributes[name]
        if op.name in ("tpu.load", "tpu.store", "tpu.shuffled_load", "tpu.shuffled_store"):  # They now take tiled refs.
            position = int(op.name.endswith("store"))
            if getattr(source := op.operands[position].owner, "name", "") == "tpu.erase_memref_layout":
                op.operands[position] = source.operands[0]
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for function, before in zip(module.body, logical.body, strict=True):  # Arguments are no longer padded to tiles.
        for argument, kind in zip(function.arguments, before.type.inputs, strict=True):
            if isinstance(padded := argument.type, ir.MemRefType) and padded.shape != kind.shape:
                argument.set_type(
                    ir.MemRefType.get(kind.shape, padded.element_type, padded.layout, padded.memory_space)
                )
                start = ir.InsertionPoint.at_block_begin(function.entry_block)
                cast = ir.Operation.create("tpu.reinterpret_cast", [padded], [argument], ip=start).operation
                argument.replace_all_uses_except(cast.result, cast)
        signature = ir.FunctionType.get(function.arguments.types, function.type.results)
        function.attributes["function_type"] = ir.TypeAttr.get(signature)


def main(suite, generation, folder):
    from jax._src import tpu_custom_call
    from jaxlib.mlir import ir, passmanager

    def lowered(bytecode):
        module = tpu_custom_call._lower_tpu_kernel(ir.Module.parse(bytecode), int(generation), (8, 128))
        module = ir.Module.parse(_IOTA.sub(_BY_AXES, with_dynamic_rotates(str(module))))
        _modernise(module, ir.Module.parse(bytecode))
        module.context.allow_unregistered_dialects = True
        passmanager.PassManager.parse("builtin.module(mosaic-serde{serialize=true})").run(module.operation)
        return str(module)

    for name, texts in each_case(suite, lowered):
        for number, text in enumerate(texts):
            Path(folder, f"{name}.{number}.mlir").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Compares `smalti.check` and `legalize-mosaic` with Mosaic 0.8.1's passes, one case at a time."""

import contextlib
import warnings
from collections import Counter
from typing import NamedTuple

import jax

import smalti
from smalti.framework import CompileError, Pipeline
from smalti.mosaic.custom_call import copy_module, read_kernels
from smalti.mosaic.graph import Graph
from smalti.mosaic.kernel import functions_of
from smalti.targets import get_target
from smalti_passes.portable.analysis import SubsetAnalysis
from smalti_passes.portable.evidence import fact_for
from smalti_passes.portable.findings import TIDY
from workloads.mosaic_081 import PassResult, vreg_ops


class Outcome(NamedTuple):
    """What `smalti.check`, `legalize-mosaic` and Mosaic 0.8.1's passes make of a case on a chip.

    Attributes:
        stock: Mosaic 0.8.1's result on the kernels that Pallas emits by itself. An error from Pallas is a rejection.
        kinds: The kinds of the findings of `smalti.check`.
        legalized: Mosaic 0.8.1's result on the kernels that the hook emits. An error from the hook is a rejection.
        own_ops: The vreg ops of smalti's own lowering, if the hook has rewritten a kernel.
        wrong: What is wrong with the values of the rewritten kernels, if anything.
        is_newer: There is no finding, since today's compiler is known to accept what Mosaic 0.8.1 rejects here.
    """

    stock: PassResult
    kinds: tuple[str, ...]
    legalized: PassResult
    own_ops: int = 0
    wrong: str = ""
    is_newer: bool = False


def kernels_for_xla(case, chip, hook=None):
    """Returns the kernels that JAX gives XLA for an abstract device of that chip, with or without a hook."""
    fields = {"device_kind": chip.device_kind, "num_cores": 1, "platform": "tpu"}
    device = jax.sharding.AbstractDevice(**{name: fields[name] for name in jax.sharding.AbstractDevice.__annotations__})
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh), hook or contextlib.nullcontext():
        lowered = jax.jit(lambda *args: case.fn(*args)).trace(*case.args).lower(lowering_platforms=("tpu",))
    return [kernel.module for kernel in read_kernels(copy_module(lowered.compiler_ir()))]


def mosaic_result(mosaic, case, chip, hook=None):
    """Returns Mosaic 0.8.1's result on all the kernels of a case, and their texts. `mosaic` is a `Mosaic081`."""
    try:
        modules = kernels_for_xla(case, chip, hook)
    except Exception as error:
        if hook and not isinstance(error, CompileError):
            raise
        return PassResult("rejected", f"before Mosaic 0.8.1's passes: {str(error).strip()[:300]}"), []
    results = [mosaic(module, chip) for module in modules]
    texts = [str(module) for module in modules]
    for result in results:
        if result.status != "accepted":
            return result, texts
    return PassResult("accepted", "", sum((Counter(result.ops) for result in results), Counter())), texts


def facts_in(module, chip):
    """Returns the facts about newer compilers that a kernel relies on. It simplifies the kernel in place."""
    Pipeline.parse(TIDY).run(module)
    facts = []
    for function in functions_of(module.operation).values():
        analysis = SubsetAnalysis(Graph(function), get_target(chip))
        facts += [fact_for(violation, analysis) for violation in analysis.violations]
    return [fact for fact in facts if fact]


def own_ops(case, chip):
    """Counts by name the vreg ops that smalti's own lowering emits for a case."""
    modules = [kernel.module for kernel in smalti.lower(case.fn, *case.args, target=chip).kernels]
    for module in modules:
        Pipeline.parse("mosaic-pipeline,canonicalize,cse").for_target(chip).run(module, verify_each=False)
    return sum(map(vreg_ops, modules), Counter())


def outcome_of(mosaic, case, chip):
    """Returns the `Outcome` of a case. If the hook rewrites a kernel, the rewritten IR is executed and checked too."""
    chip = get_target(case.chip or chip)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        verdict = smalti.check(case.fn, *case.args, target=chip)
        stock, before = mosaic_result(mosaic, case, chip)
        legalized, after = mosaic_result(mosaic, case, chip, smalti.hook(chip))
        outcome = Outcome(stock, tuple(finding.kind for finding in (*verdict.errors, *verdict.risks)), legalized)
        if verdict.ok and before and stock.status != "accepted":
            return outcome._replace(is_newer=any(facts_in(each, chip) for each in kernels_for_xla(case, chip)))
        if not after or before == after:
            return outcome
        try:
            case.check(
                smalti.interpret(case.fn, chip, lowered=False, pipeline="legalize-mosaic", compiled=False)(*case.args)
            )
        except Exception as error:
            outcome = outcome._replace(wrong=f"{type(error).__name__}: {str(error).strip()[:300]}")
        return outcome._replace(own_ops=max(own_ops(case, chip).total(), 1))

"""Holds `smalti.check` and `legalize-mosaic` against the judge, one case at a time."""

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
from workloads.judge import Ruling, vreg_ops


class Outcome(NamedTuple):
    """What became of a case on a chip.

    Attributes:
        stock: The judge's ruling on the kernels as Pallas by itself makes them. What Pallas refuses is "refused".
        kinds: Those of the findings of `smalti.check`.
        legalized: The ruling under the hook. What the hook refuses is "refused".
        own_ops: The vreg ops of smalti's own lowering, if the hook has rewritten a kernel.
        wrong: What is wrong with the values of the rewritten kernels, if anything.
        is_newer: There is no finding, since today's compiler is known to accept what the judge rejects here.
    """

    stock: Ruling
    kinds: tuple[str, ...]
    legalized: Ruling
    own_ops: int = 0
    wrong: str = ""
    is_newer: bool = False


def kernels_for_xla(case, chip, hook=None):
    """The modules that XLA gets from JAX, on a chip that is only described."""
    fields = {"device_kind": chip.device_kind, "num_cores": 1, "platform": "tpu"}
    device = jax.sharding.AbstractDevice(**{name: fields[name] for name in jax.sharding.AbstractDevice.__annotations__})
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh), hook or contextlib.nullcontext():
        lowered = jax.jit(lambda *args: case.fn(*args)).trace(*case.args).lower(lowering_platforms=("tpu",))
    return [kernel.module for kernel in read_kernels(copy_module(lowered.compiler_ir()))]


def ruling_on(judge, case, chip, hook=None):
    """The ruling, and the kernels' text."""
    try:
        modules = kernels_for_xla(case, chip, hook)
    except Exception as error:
        if hook and not isinstance(error, CompileError):
            raise
        return Ruling("refused", f"before the judge: {str(error).strip()[:300]}"), []
    rulings = [judge(module, chip) for module in modules]
    taken = Ruling("taken", "", sum((Counter(ruling.ops) for ruling in rulings), Counter()))
    return next((ruling for ruling in rulings if ruling.status != "taken"), taken), list(map(str, modules))


def facts_in(module, chip):
    """The newer evidence that a kernel rests on. The kernel is tidied."""
    Pipeline.parse(TIDY).run(module)
    analyses = [
        SubsetAnalysis(Graph(function), get_target(chip)) for function in functions_of(module.operation).values()
    ]
    return [
        fact for analysis in analyses for violation in analysis.violations if (fact := fact_for(violation, analysis))
    ]


def own_ops(case, chip):
    """The vreg ops of smalti's own lowering."""
    modules = [kernel.module for kernel in smalti.lower(case.fn, *case.args, target=chip).kernels]
    for module in modules:
        Pipeline.parse("mosaic-pipeline,canonicalize,cse").for_target(chip).run(module, verify_each=False)
    return sum(map(vreg_ops, modules), Counter())


def outcome_of(judge, case, chip):
    chip = get_target(case.chip or chip)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        verdict = smalti.check(case.fn, *case.args, target=chip)
        (stock, before), (legalized, after) = (ruling_on(judge, case, chip, hook) for hook in (None, smalti.hook(chip)))
        outcome = Outcome(stock, tuple(finding.kind for finding in (*verdict.errors, *verdict.risks)), legalized)
        if verdict.ok and before and stock.status != "taken":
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

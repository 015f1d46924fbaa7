"""Tells the part of a pipeline that changes a kernel from the usual lowering that follows it."""

import dataclasses
from typing import Any

from smalti.framework import Pass, Pipeline
from smalti.framework.running import Step
from smalti.targets import Target

LOWERING, LEGALIZING = "mosaic-pipeline", "legalize-mosaic"


def has_legalizing(pipeline: Pipeline | None) -> bool:
    """Whether a kernel that goes through it on its way to a chip is rid of what `legalize-mosaic` rewrites."""
    return pipeline is not None and LEGALIZING in pipeline.names


def with_legalizing(pipeline: Pipeline) -> Pipeline:
    """Returns the pipeline and then `legalize-mosaic`, unless it already gets a kernel ready for a chip."""
    is_complete = LEGALIZING in pipeline.names or "apply-vector-layout" in pipeline.names
    return pipeline if is_complete else Pipeline.parse(pipeline, LEGALIZING)


def split_off_lowering(pipeline: str | Pass | Pipeline | None, chip: Target) -> tuple[Pipeline, Pipeline]:
    """The pipeline up to its last step that the usual lowering lacks, and the rest, both for the chip.

    A kernel is costed between the two. The cost model chooses layouts itself, so figures with and without a pass are
    then taken in the same way.
    """
    usual = Pipeline.parse(LOWERING).for_target(chip).steps
    steps = usual if pipeline is None else Pipeline.parse(pipeline).for_target(chip).steps
    split = next(at for at in range(len(steps) + 1) if steps[at:] == usual[max(len(usual) - len(steps) + at, 0) :])
    return Pipeline(steps[:split]), Pipeline(steps[split:])


def with_any_dmas(pipeline: Pipeline) -> Pipeline:
    """For a kernel that no chip will get, and whose refusals are told in another way."""

    def eased(step: Step) -> Step:
        action: Any = step.action
        is_strict = step.name == "infer-memref-layout"
        return Step(dataclasses.replace(action, any_dmas=True), step.nesting) if is_strict else step

    return Pipeline(tuple(map(eased, pipeline.steps)))


def whole_lowering(pipeline: str | Pass | Pipeline | None, chip: Target) -> Pipeline:
    """The pipeline for the chip, and then the usual lowering if it has none, to be looked at."""
    given = Pipeline.parse(pipeline or "")
    whole = Pipeline.parse(given, "" if "apply-vector-layout" in given.names else LOWERING)
    return with_any_dmas(whole.for_target(chip))

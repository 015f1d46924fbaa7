"""Tells the part of a pipeline that changes a kernel from the usual lowering that follows it."""

import dataclasses

from smalti.framework import Pass, Pipeline
from smalti.framework.running import Step
from smalti.targets import Target

LOWERING, LEGALIZING = "mosaic-pipeline", "legalize-mosaic"


def has_legalizing(pipeline: Pipeline | None) -> bool:
    """Returns whether the pipeline runs `legalize-mosaic`."""
    return pipeline is not None and LEGALIZING in pipeline.names


def with_legalizing(pipeline: Pipeline) -> Pipeline:
    """Returns the pipeline and then `legalize-mosaic`, unless it already gets a kernel ready for a chip."""
    is_complete = LEGALIZING in pipeline.names or "apply-vector-layout" in pipeline.names
    return pipeline if is_complete else Pipeline.parse(pipeline, LEGALIZING)


def split_off_lowering(pipeline: str | Pass | Pipeline | None, chip: Target) -> tuple[Pipeline, Pipeline]:
    """Splits a pipeline for the chip into the user's own steps, and the usual lowering that ends it.

    A kernel is costed between the two. The cost model chooses layouts itself, so figures with and without a pass are
    then taken in the same way.
    """
    usual = Pipeline.parse(LOWERING).for_target(chip).steps
    steps = usual if pipeline is None else Pipeline.parse(pipeline).for_target(chip).steps
    split = next(at for at in range(len(steps) + 1) if steps[at:] == usual[max(len(usual) - len(steps) + at, 0) :])
    return Pipeline(steps[:split]), Pipeline(steps[split:])


def with_any_dmas(pipeline: Pipeline) -> Pipeline:
    """Returns the pipeline with unaligned DMAs allowed, for a kernel that is only estimated or shown."""

    def relaxed(step: Step) -> Step:
        if step.name != "infer-memref-layout" or not isinstance(step.action, Pass):
            return step
        return Step(dataclasses.replace(step.action, any_dmas=True), step.nesting)  # type: ignore[call-arg]

    return Pipeline(tuple(map(relaxed, pipeline.steps)))


def whole_lowering(pipeline: str | Pass | Pipeline | None, chip: Target) -> Pipeline:
    """Returns the pipeline for the chip, followed by the usual lowering if it has none, for use in reports."""
    given = Pipeline.parse(pipeline or "")
    whole = Pipeline.parse(given, "" if "apply-vector-layout" in given.names else LOWERING)
    return with_any_dmas(whole.for_target(chip))

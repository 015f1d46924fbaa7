"""Tells the part of a pipeline that changes a kernel from the usual lowering that follows it."""

from smalti.framework import Pass, Pipeline
from smalti.targets import Target

LOWERING, LEGALIZING = "mosaic-pipeline", "legalize-mosaic"


def mends(pipeline: Pipeline | None) -> bool:
    """Whether a kernel that goes through it on its way to a chip is rid of what `legalize-mosaic` rewrites."""
    return pipeline is not None and LEGALIZING in pipeline.names


def split_off_lowering(pipeline: str | Pass | Pipeline | None, chip: Target) -> tuple[Pipeline, Pipeline]:
    """The pipeline up to its last step that the usual lowering lacks, and the rest, both for the chip.

    A kernel is costed between the two. The cost model chooses layouts itself, so figures with and without a pass are
    then taken in the same way.
    """
    usual = Pipeline.parse(LOWERING).for_target(chip).steps
    steps = usual if pipeline is None else Pipeline.parse(pipeline).for_target(chip).steps
    split = next(at for at in range(len(steps) + 1) if steps[at:] == usual[max(len(usual) - len(steps) + at, 0) :])
    return Pipeline(steps[:split]), Pipeline(steps[split:])


def whole_lowering(pipeline: str | Pass | Pipeline | None, chip: Target) -> Pipeline:
    """The pipeline for the chip, and then the usual lowering if it has none."""
    given = Pipeline.parse(pipeline or "")
    return Pipeline.parse(given, "" if "apply-vector-layout" in given.names else LOWERING).for_target(chip)

"""The named pipelines of the lowering."""

from collections.abc import Callable

from smalti.framework import register_pipeline
from smalti.framework.options import format_value
from smalti.framework.syntax import format_element


def _spelled(name: str, **options: object) -> str:
    """Returns the text of a pass, without the options that are None."""
    given = {key.replace("_", "-"): format_value(value) for key, value in options.items() if value is not None}
    return format_element(name, given)


def _pipeline(applies_layouts: bool) -> Callable[..., str]:
    """Returns a pipeline's builder, whose parameters are the pipeline's options."""

    def build(
        target: str | None = None,
        hardware_generation: int | None = None,
        sublane_count: int | None = None,
        lane_count: int | None = None,
        greedy: bool = False,
        op_budget: int | None = None,
        any_dmas: bool = False,
    ) -> str:
        chip = {"hardware_generation": hardware_generation, "sublane_count": sublane_count, "lane_count": lane_count}
        passes = [
            _spelled("canonicalize-mosaic", target=target, **chip),
            "cse",
            _spelled("infer-memref-layout", target=target, **chip, any_dmas=any_dmas or None),
            _spelled("infer-vector-layout", target=target, **chip, greedy=greedy or None, op_budget=op_budget),
            _spelled("insert-relayouts", target=target, **chip),
        ]
        if applies_layouts:
            passes.append(_spelled("apply-vector-layout", target=target, **chip, op_budget=op_budget))
        return f"canonicalize,cse,func.func({','.join(passes)})"

    return build


register_pipeline("mosaic-pipeline", "Lowers Mosaic kernels to vregs.", _pipeline(applies_layouts=True))
register_pipeline(
    "mosaic-layout-pipeline",
    "Chooses the layouts of Mosaic kernels, but does not apply them.",
    _pipeline(applies_layouts=False),
)

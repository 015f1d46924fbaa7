"""The released names that point from the cost records to a later package, which is imported on first use.

`smalti.cost.estimate` needs the front end, and a record in a notebook needs `smalti.report`. Both of those import
`smalti.cost`, so they are listed here by name and not imported.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

FRONT_END = {
    "estimate": "smalti.frontend.estimate",
    "estimate_cost": "smalti.frontend.estimate",
    "roofline": "smalti.frontend.roofline",
    "roofline_and_grad": "smalti.frontend.roofline",
}
_MODULES = FRONT_END | {"render_cost": "smalti.report.page", "render_ranking": "smalti.report.ranking"}


def resolve(name: str) -> Callable[..., Any]:
    """Imports and returns the function with this name."""
    return pkgutil.resolve_name(f"{_MODULES[name]}:{name}")

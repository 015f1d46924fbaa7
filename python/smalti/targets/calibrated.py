"""Chips whose constants were fitted to a profile, and the JSON files that hold them.

{"schema": "smalti-target", "version": 1, "name": "v6e-calibrated", "base": "v6e",
 "constants": {"hbm_efficiency": 0.83}}
"""

import dataclasses
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from smalti.targets.chips import TARGETS, Target, chip_named, register_target

_SCHEMA, _VERSION = "smalti-target", 1
_FIELDS = {"name": str, "base": str, "constants": dict}
_MAX_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalibratedTarget(Target):
    """The chip `base`, with other values for some constants of the cost model. As text, it lists them."""

    base: Target = dataclasses.field(repr=False)

    __hash__ = Target.__hash__

    @classmethod
    def of(cls, chip: Target, constants: Mapping[str, float], name: str | None = None) -> Self:
        """Returns `chip` with these constants changed."""
        base = chip.base if isinstance(chip, CalibratedTarget) else chip
        fitted = dataclasses.replace(chip.constants, **constants)
        fields = vars(chip).copy()
        fields.update(name=name or f"{base.name}-calibrated", constants=fitted, base=base)
        return cls(**fields)

    @property
    def is_timed(self) -> bool:
        return self.base.is_timed or bool(self.fitted)

    @property
    def is_checked(self) -> bool:
        return self.base.is_checked

    @property
    def fitted(self) -> dict[str, float]:
        """The constants that differ from those of `base`, by name."""
        usual = vars(self.base.constants)
        return {name: value for name, value in vars(self.constants).items() if value != usual[name]}

    def to_json(self) -> dict[str, object]:
        """Returns the contents of its file. Raises ValueError if the file would give another chip."""
        if chip_named(self.base.name) != self.base or self != self.of(self.base, self.fitted, self.name):
            raise ValueError(f"a file holds only the constants of a registered chip, and {self.name} differs in more")
        contents = {"name": self.name, "base": self.base.name, "constants": self.fitted}
        return {"schema": _SCHEMA, "version": _VERSION, **contents}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file whose path can be given as any `target`. An old file is replaced only on success."""
        file = Path(path).resolve()
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder, file.name)
            draft.write_text(json.dumps(self.to_json(), indent=2) + "\n", encoding="utf-8")
            draft.replace(file)

    def __str__(self) -> str:
        fitted = self.fitted
        lines = [
            f"  {entry.name}: {entry.value:.3g} -> {fitted[entry.name]:.3g}  {entry.meaning}"
            for entry in self.base.constants.table()
            if entry.name in fitted
        ]
        what = "with these constants fitted:" if lines else "with no constant changed"
        return "\n".join([f"{self.name} is a {self.base.name} {what}", *lines])


def names_file(target: object) -> bool:
    """Returns whether a target is given as a file. The name of a chip takes precedence over a file's."""
    if isinstance(target, str):
        return (target.endswith(".json") or os.path.isfile(target)) and not chip_named(target)
    return isinstance(target, os.PathLike)


def load_target(path: str | os.PathLike[str]) -> Target:
    """Reads a file that `CalibratedTarget.save` wrote, and registers its chip.

    If another chip has its name, it gets a number after it. Raises ValueError if the file is no valid target.
    """
    try:
        with open(path, "rb") as file:
            chip = _parse(file.read(_MAX_BYTES + 1))
        names = itertools.chain([chip.name], (f"{chip.name}-{number}" for number in itertools.count(2)))
        renamed = (dataclasses.replace(chip, name=name) for name in names)
        return register_target(next(each for each in renamed if TARGETS.get(each.name, each) == each))
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"cannot read the target {os.fspath(path)}: {reason}") from None


def _parse(data: bytes) -> CalibratedTarget:
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it is past the limit of {_MAX_BYTES >> 20} MiB")
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(stored, dict) or stored.get("schema") != _SCHEMA:
        raise ValueError(f"its schema is not {_SCHEMA!r}; `smalti compare --calibrate` writes such files")
    if stored.get("version") != _VERSION:
        raise ValueError(f"it has version {stored.get('version')!r}, and this smalti reads version {_VERSION}")
    if unknown := sorted(stored.keys() - {"schema", "version", *_FIELDS}):
        raise ValueError(f"it has an unknown field {unknown[0]!r}")
    for field, kind in _FIELDS.items():
        if not isinstance(stored.get(field), kind):
            raise ValueError(f"its {field!r} must be {'a string' if kind is str else 'an object'}")
    if (base := chip_named(stored["base"])) is None:
        raise ValueError(f"its base {stored['base']!r} is unknown; the targets are {', '.join(TARGETS)}")
    for name, value in stored["constants"].items():
        if name not in vars(base.constants):
            raise ValueError(f"the cost model has no constant {name!r}")
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise ValueError(f"{name} must be a positive number, not {value!r}")
    return CalibratedTarget.of(base, stored["constants"], stored["name"])

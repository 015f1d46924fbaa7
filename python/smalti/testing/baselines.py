"""The fixture `smalti_baseline`: compares a program's estimate with the one that is stored beside its test."""

import hashlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import pytest

from smalti.diffs import Budget, Diff
from smalti.diffs.stored import ReportError, load_report
from smalti.diffs.values import ValueCheck
from smalti.diffs.versions import Version, cost_version
from smalti.report import Report
from smalti.targets import DEFAULT_TARGET, System, Target, get_system
from smalti.targets.gpus import Device

_UPDATE = "pytest --smalti-update-baselines"
_LONGEST_NAME = 100


class BaselineCheck:
    """Checks the programs of one test. Each has a JSON report in baselines/MODULE/, beside the test's file."""

    def __init__(self, test: pytest.Item, updates: bool) -> None:
        self._test = test
        self._updates = updates
        self._calls = 0

    def __call__(
        self,
        program: object,
        /,
        *args: object,
        target: str | Target | Device | System = DEFAULT_TARGET,
        max_time: float | str | None = None,
        max_vmem: float | str | None = None,
        max_hbm: float | str | None = None,
        max_regression: float | str | None = "2%",
        **options: Any,
    ) -> Diff:
        """Fails the test if the program has a new compiler error, or breaks a limit. Returns the diff.

        The limits are those of a `Budget`. The other arguments are those of `smalti.estimate`.
        """
        __tracebackhide__ = True
        budget = Budget(time=max_time, vmem=max_vmem, hbm=max_hbm, regression=max_regression)
        self._calls += 1
        file = self._file()
        new = cost_version(program, args, get_system(target), **options)
        try:
            old = new if self._updates else load_report(file).on(new.target)
        except ReportError as error:
            raise pytest.fail.Exception(f"{error}\nTo store the baseline, run: {_UPDATE}", pytrace=False) from None
        result = Diff(old, new, ValueCheck(None, "a baseline holds none"), budget)
        if failures := result.failures:
            lines = [*(f"error: {failure.message}" for failure in failures), "", str(result)]
            if any(failure.kind == "regression" for failure in failures):
                lines += "", f"If that is intended, run: {_UPDATE}"
            pytest.fail("\n".join(lines), pytrace=False)
        if self._updates:
            self._store(file, new)
        return result

    def _file(self) -> Path:
        """Returns the path of this call's baseline. A name that had to be changed gets a hash, to stay distinct."""
        name = ".".join(self._test.nodeid.split("::")[1:])
        plain = re.sub(r"[^a-z0-9_.-]+", "_", name, flags=re.I).rstrip("_")[:_LONGEST_NAME]
        if plain != name:
            plain += "-" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
        count = f".{self._calls}" if self._calls > 1 else ""
        return self._test.path.parent / "baselines" / self._test.path.stem / f"{plain}{count}.json"

    def _store(self, file: Path, version: Version) -> None:
        """Writes a baseline, with paths that start at the project's root, so that it is the same in every checkout."""
        assert version.estimate is not None and version.verdict is not None
        verdicts = {version.target: version.verdict} if version.estimate.kernels else {}
        text = json.dumps(Report(version.name, (version.estimate,), {}, verdicts).to_json(), indent=2) + "\n"
        root = json.dumps(f"{self._test.config.rootpath}{os.sep}").removesuffix('"')
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder, file.name)
            draft.write_text(text.replace(f'"file": {root}', '"file": "'), encoding="utf-8")
            draft.replace(file)

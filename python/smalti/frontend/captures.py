"""`Probe` names a place in a run of `smalti.interpret`, and a `Capture` holds the kernel's variables there."""

import dataclasses
import inspect
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from smalti.cost.wording import place
from smalti.executor import errors
from smalti.framework.garbage import collecting_later
from smalti.framework.locations import source_text

__all__ = ["Capture", "Probe"]

_DEBUGGER = threading.Lock()
"""Devices run in threads of their own, and only one at a time can have the terminal."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Capture(Mapping[str, Any]):
    """A kernel's variables after one run of a statement: `capture["acc_ref"]` is a NumPy array.

    A ref gives a copy of what it holds. Lists, tuples and dicts keep their structure.

    Attributes:
        undefined: For each variable, a mask of the elements that would be garbage on a chip.
        step: The point in the grid.
        device: The logical device.
    """

    variables: Mapping[str, Any]
    undefined: Mapping[str, Any]
    file: str
    line: int
    step: tuple[int, ...]
    device: int
    core: int

    def __getitem__(self, name: str) -> Any:
        if name not in self.variables:
            raise KeyError(f"{name!r} is not among the variables at {self.place}: {', '.join(self.variables)}")
        return self.variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    @property
    def place(self) -> str:
        return place(self.file, self.line) + errors.place(self.step, self.device or None)

    def masked(self, name: str) -> Any:
        """Returns a variable as a `numpy.ma` array, which prints `--` for each undefined element.

        A type that NumPy lacks, such as bfloat16, is widened to float32.
        """

        def mask(x: np.ndarray, undefined: np.ndarray) -> np.ndarray:
            x = np.asarray(x)
            return np.ma.masked_array(x if x.dtype.isbuiltin == 1 else x.astype(np.float32), undefined)

        return jax.tree.map(mask, self[name], self.undefined[name])

    def __repr__(self) -> str:
        """Lists each array with its type, and says where it is undefined."""
        lines = [f"after {self.place}"]
        for name, variable in self.items():
            masks = jax.tree.leaves(self.undefined[name])
            for (path, x), undefined in zip(jax.tree.leaves_with_path(variable), masks, strict=True):
                lines.append(f"  {name}{jax.tree_util.keystr(path)}: {_describe(x, undefined)}")
        return "\n".join(lines)


def _describe(x: object, undefined: np.ndarray) -> str:
    if not isinstance(x, np.ndarray):
        return repr(x)
    kind = f"{x.dtype}{list(x.shape)}"
    if not undefined.any():
        return kind if x.ndim else f"{kind} = {x}"
    if undefined.all():
        return f"{kind}, all undefined"
    box = ", ".join(f"{indices.min()}:{indices.max() + 1}" for indices in undefined.nonzero())
    return f"{kind}, {np.count_nonzero(undefined):,} undefined in [{box}]"


class Probe:
    """Captures a kernel's variables after a statement, when it is given to `smalti.interpret` among its `probes`.

        probe = smalti.Probe("matmul.py:31", step=(0, 0, 1))
        smalti.interpret(matmul, probes=[probe])(x, y)
        probe.captures[0]["acc_ref"]

    Args:
        where: "file.py:line", where the file may be the end of a path; or a function, with `text`.
        text: A piece of the source of exactly one line of that function.
        step: The point in the grid, where None stands for any index. By default, every step.
        device: The logical device. By default, all.
        names: The variables to capture. By default, all that hold arrays, refs or numbers.
        when: Keeps only the captures for which this returns true.
        stop: Whether to call `breakpoint()` at each capture, with the variables in scope.

    Attributes:
        captures: In the order in which they were made. Each call of the interpreted function adds to them.
    """

    def __init__(
        self,
        where: str | Callable[..., object],
        text: str | None = None,
        *,
        step: int | Sequence[int | None] | None = None,
        device: int | None = None,
        names: str | Collection[str] | None = None,
        when: Callable[[Capture], object] | None = None,
        stop: bool = False,
    ) -> None:
        if callable(where) and text is not None:
            self.file, self.line = _line_with(where, text)
        elif isinstance(where, str) and text is None and (found := re.fullmatch(r"(.+):0*([1-9]\d*)", where)):
            self.file, self.line = found[1], int(found[2])
        else:
            raise ValueError(f"a probe takes 'file.py:line', or a function and the text of a line, not {where!r}")
        self.step = None if step is None else tuple(np.ravel(np.array(step, object)))
        self.names = [names] if isinstance(names, str) else names
        self.device, self.when, self.stop = device, when, stop
        self.captures: list[Capture] = []

    def __repr__(self) -> str:
        return f"the probe at {place(self.file, self.line)}{errors.place(self.step, self.device)}"

    def is_in(self, file: str) -> bool:
        """Returns whether this is the probe's file."""
        path = os.path.realpath(file)
        return path == os.path.realpath(self.file) or path.endswith(os.sep + os.path.normpath(self.file))

    def wants(self, step: tuple[int, ...], device: int) -> bool:
        """Returns whether the probe is for this step and device."""
        wanted = step if self.step is None else self.step
        is_step = len(wanted) == len(step) and all(at in (None, now) for at, now in zip(wanted, step, strict=True))
        return is_step and self.device in (None, device)

    def record(self, capture: Capture) -> None:
        """Keeps a capture if `when` accepts it, and then stops if it is to."""
        if self.when is None or self.when(capture):
            self.captures.append(capture)
            if self.stop:
                with _DEBUGGER:
                    _stop_at(capture)


def _line_with(function: Callable[..., object], text: str) -> tuple[str, int]:
    """Returns the file and the number of the function's one line that contains `text`."""
    while hasattr(function, "func"):  # A `functools.partial`.
        function = function.func
    function = inspect.unwrap(function)
    try:
        lines, first = inspect.getsourcelines(function)
    except (OSError, TypeError):
        raise ValueError(f"the source of {function!r} is not available") from None
    numbers = [number for number, line in enumerate(lines, first) if text in line]
    if len(numbers) != 1:
        found = f"lines {', '.join(map(str, numbers))}" if numbers else "no line"
        raise ValueError(f"{text!r} must be on exactly one line of {function.__name__}, and is on {found}")
    return function.__code__.co_filename, numbers[0]


def _stop_at(capture: Capture) -> None:
    """Starts the debugger in a frame that has the kernel's file, line and variables."""
    print(capture, *source_text(capture.file)[capture.line - 1 : capture.line], sep="\n", flush=True)
    code = compile("\n" * (capture.line - 1) + "breakpoint()", capture.file, "exec")
    with collecting_later():  # Otherwise the debugger may stop in JAX's callback for the garbage collector.
        exec(code.replace(co_name="<kernel>"), {"np": np, "capture": capture, **capture})

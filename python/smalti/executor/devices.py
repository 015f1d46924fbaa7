"""Runs a kernel on NumPy, on one core or on several that communicate.

Each core has a thread, but only one runs at a time, until it must wait. So a run is repeatable, and a deadlock is found
exactly: it is when no core can go on.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from smalti.executor.arrays import Array
from smalti.executor.eager import EagerMachine
from smalti.executor.errors import Note, place
from smalti.executor.kernel import Runnable
from smalti.executor.program import Op
from smalti.executor.watch import Watch
from smalti.executor.windows import Pipeline

MakeMachine = Callable[[Runnable, Sequence[Array], "Cluster", int, int], EagerMachine]


class Outcome(NamedTuple):
    results: list[list[Array]]
    """Of each device."""
    faults: dict[int, Exception]
    """The first that spoils each result, by the result's index."""


def _show(text: str) -> None:
    print(text, flush=True)


class _Abandoned(Exception):
    """Another core has failed."""


class Cluster:
    """One run. `operands` has those of each device that takes part, by its logical id, out of `devices` in all."""

    def __init__(
        self,
        kernel: Runnable,
        operands: dict[int, Sequence[Array]],
        make: MakeMachine = EagerMachine,
        devices: int = 1,
        show: Callable[[str], object] = _show,
        watch: Watch | None = None,
    ) -> None:
        self.devices, self.print, self._watch = devices, show, watch or Watch()
        self.size = len(operands) * kernel.cores
        self.machines: dict[tuple[int, int], EagerMachine] = {}
        for device, given in operands.items():
            for core in range(kernel.cores):
                machine = self.machines[device, core] = make(kernel, given, self, device, core)
                if core:
                    machine.share_arrays(self.machines[device, 0])
        self.faults: dict[int, Exception] = {}
        self._started: set[EagerMachine] = set()
        self._waits: dict[EagerMachine, tuple[Op | None, Callable[[], bool]]] = {}
        self._turns: dict[EagerMachine, threading.Semaphore] = {}
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Frees the buffers now. The machines refer to each other, so otherwise that would wait for the collector."""
        for machine in self.machines.values():
            vars(machine).clear()
        self._failure = None

    def run(self) -> Outcome:
        machines = list(self.machines.values())
        self._turns = {machine: threading.Semaphore(0) for machine in machines}
        self._waits = dict.fromkeys(machines[1:], (None, lambda: True))
        threads = [
            threading.Thread(target=self._run_core, args=[machine, True], daemon=True) for machine in machines[1:]
        ]
        for thread in threads:
            thread.start()
        self._run_core(machines[0])
        for thread in threads:
            thread.join()
        if self._failure:
            raise self._failure
        for machine in machines:
            machine.finish()
        return Outcome([machine.results() for (_, core), machine in self.machines.items() if not core], self.faults)

    def go_on(self) -> None:
        """Called on each trip of each loop."""
        if self._watch.interrupted:
            raise KeyboardInterrupt
        if self._failure:
            raise _Abandoned

    def start(self, machine: EagerMachine) -> None:
        """No core's first step begins until every core has its first blocks."""
        if machine not in self._started:
            self._started.add(machine)
            self.wait_until(machine, None, lambda: len(self._started) == self.size)

    def wait_until(self, machine: EagerMachine, op: Op | None, ready: Callable[[], bool]) -> bool:
        """Lets the others run. Returns False if that did not help."""
        if not ready():
            self._waits[machine] = op, ready
            self._pass_turn()
            self._take_turn(machine)
        return ready()

    def other_waits(self, machine: EagerMachine) -> list[Note]:
        return [
            (op.location, f"another core waits here{place(tuple(map(int, other.point)), int(other.device))}")
            for other, (op, _) in self._waits.items()
            if op and other is not machine
        ]

    def _run_core(self, machine: EagerMachine, waiting: bool = False) -> None:
        try:
            if waiting:
                self._take_turn(machine)
            with np.errstate(all="ignore"):
                Pipeline(machine).run()
                self.start(machine)
        except BaseException as error:
            self._failure = self._failure or error
        self._pass_turn()

    def _take_turn(self, machine: EagerMachine) -> None:
        self._turns[machine].acquire()
        del self._waits[machine]
        self.go_on()

    def _pass_turn(self) -> None:
        """To the core that has waited longest among those that can go on, or else to one that will report why not."""
        ready = (machine for machine, (_, can_go_on) in self._waits.items() if can_go_on())
        if chosen := next(ready, None) or next(iter(self._waits), None):
            self._turns[chosen].release()

"""Runs a kernel on NumPy, on one core or on several that communicate.

Each core has a thread, but only one runs at a time, until it must wait. So a run is repeatable, and a deadlock is found
exactly: it is when no core can go on.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from smalti.executor.arrays import Array
from smalti.executor.buffers import KernelBuffer
from smalti.executor.eager import CoreSetup, EagerMachine
from smalti.executor.errors import Note, place
from smalti.executor.grid import GridRunner
from smalti.executor.kernel import Runnable
from smalti.executor.program import DecodedOp
from smalti.executor.watch import Watch

MakeMachine = Callable[[CoreSetup], EagerMachine]


class Outcome(NamedTuple):
    """The results of a run, and the faults that are raised only if a result is used."""

    results: list[list[Array]]
    """The arrays of each device."""
    faults: dict[int, Exception]
    """The first fault that affects each result, by the result's index."""


class _Abandoned(Exception):
    """Ends a core's thread once another core has failed."""


class Cluster:
    """The devices and cores that run one call of a kernel together.

    Args:
        operands: The kernel's operands on each device that takes part, by the device's id.
        devices: How many devices the mesh has, including any that do not take part.
    """

    def __init__(
        self,
        kernel: Runnable,
        operands: dict[int, Sequence[Array]],
        make: MakeMachine = EagerMachine,
        devices: int = 1,
        prints: bool = True,
        watch: Watch | None = None,
    ) -> None:
        self.devices, self.prints = devices, prints
        self._watch = watch or Watch()
        self.size = len(operands) * kernel.cores
        self.machines: dict[tuple[int, int], EagerMachine] = {}
        """By the device, and then the core's position in `numbers`."""
        cores = [(part, core) for part in kernel.parts for core in part.core_ids]
        self.numbers = {core: number for number, (_, core) in enumerate(cores)}
        for device, given in operands.items():
            owners: dict[tuple[int, KernelBuffer], EagerMachine] = {}
            for number, (part, core) in enumerate(cores):
                machine = self.machines[device, number] = make(CoreSetup(part, given, self, device, core))
                machine.take_arrays(given, self.machines[device, 0])
                for buffer in part.shared_by_subcores:
                    machine.share(buffer, owners.setdefault((core.core, buffer), machine))
        self.faults: dict[int, Exception] = {}
        self._started: set[EagerMachine] = set()
        self._waits: dict[EagerMachine, tuple[DecodedOp | None, Callable[[], bool]]] = {}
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
        """Runs every core to its end. Raises the first failure of any."""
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
        for (device, _), machine in self.machines.items():
            machine.hand_over_semaphores(self.machines[device, 0])
        return Outcome([machine.results() for (_, core), machine in self.machines.items() if not core], self.faults)

    def check_interrupt(self) -> None:
        """Stops this core after a Ctrl-C or another core's failure. Each loop iteration calls it."""
        if self._watch.interrupted:
            raise KeyboardInterrupt
        if self._failure:
            raise _Abandoned

    def start(self, machine: EagerMachine) -> None:
        """Holds a core's first step back until every core has its first blocks."""
        if machine not in self._started:
            self._started.add(machine)
            self.wait_until(machine, None, lambda: len(self._started) == self.size)

    def wait_until(self, machine: EagerMachine, op: DecodedOp | None, ready: Callable[[], bool]) -> bool:
        """Lets the other cores run until `ready()` holds. Returns False if none can make it hold."""
        if not ready():
            self._waits[machine] = op, ready
            self._pass_turn()
            self._take_turn(machine)
        return ready()

    def give_way(self, machine: EagerMachine) -> None:
        """Lets each other core that can go on have a turn."""
        self._waits[machine] = None, lambda: True
        self._pass_turn()
        self._take_turn(machine)

    def other_waits(self, machine: EagerMachine) -> list[Note]:
        """Returns a note for each other core that is waiting, for the report of a deadlock."""
        return [
            (
                op.location,
                f"another core waits here{place(tuple(map(int, other.point)), int(other.device), other.name)}",
            )
            for other, (op, _) in self._waits.items()
            if op and other is not machine
        ]

    def _run_core(self, machine: EagerMachine, waiting: bool = False) -> None:
        try:
            if waiting:
                self._take_turn(machine)
            with np.errstate(all="ignore"):
                GridRunner(machine).run()
                self.start(machine)
        except BaseException as error:
            self._failure = self._failure or error
        self._pass_turn()

    def _take_turn(self, machine: EagerMachine) -> None:
        self._turns[machine].acquire()
        del self._waits[machine]
        self.check_interrupt()

    def _pass_turn(self) -> None:
        """Wakes the core that has waited longest among those that can go on, or else one to report the deadlock."""
        ready = (machine for machine, (_, can_go_on) in self._waits.items() if can_go_on())
        if chosen := next(ready, None) or next(iter(self._waits), None):
            self._turns[chosen].release()

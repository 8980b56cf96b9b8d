"""Compiling on several cores while nothing is timed: into the disk caches, and from those into a process.

Nothing here is a result. A case that fails is passed over, and its own job then says why.
"""

import multiprocessing
import random
import signal
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Any

from kernelgrid.measure.arena import arena_of
from kernelgrid.measure.cell import (
    Report,
    Session,
    bare_kernel,
    draw,
    load_for_timing,
    open_operator,
    trials_of,
)
from kernelgrid.measure.compiler import tuning_postponed
from kernelgrid.measure.operator import Operator
from kernelgrid.measure.providers import baselines, load_baselines
from kernelgrid.spec import Cell
from kernelgrid.worker.child import die_with_parent

_FORK = multiprocessing.get_context("fork")


class Backlog:
    """The cases to compile. Processes forked from here on share it, and each case is taken once."""

    def __init__(self, cells: list[Cell]) -> None:
        # An autotuned kernel has no tuning here, and must not choose its own while others load the GPU.
        tuned = (each for each in cells if each.tuning)
        self.cases = [list(same) for _, same in groupby(tuned, lambda each: each.case)]
        # Neighbours share kernels, which several processes would otherwise compile at the same moment.
        random.Random(0).shuffle(self.cases)
        self.taken = _FORK.Value("i", 0)

    def work_off(
        self, perform: Callable[..., None], timeout_s: float, processes: int, report: Report
    ) -> None:
        """Must run in a process that has not touched the GPU, since it forks."""
        count = min(processes, len(self.cases) - self.taken.value)
        helpers = [_FORK.Process(target=self._take_cases, args=(perform, timeout_s)) for _ in range(count)]
        for helper in helpers:
            helper.start()
        for helper in helpers:
            helper.join()

    def _take_cases(self, perform: Callable[..., None], timeout_s: float) -> None:
        die_with_parent()
        fields: dict[str, Any] = {}
        while not fields.get("retire"):
            with self.taken.get_lock():
                self.taken.value = count = self.taken.value + 1
            if count > len(self.cases):
                return
            signal.setitimer(signal.ITIMER_REAL, timeout_s)  # ends this process if the case hangs
            perform("compile", self.cases[count - 1], 1, fields.update)


def compile_case(session: Session, cells: list[Cell], report: Report) -> None:
    """Compiles the tunings of these cells, which share a case, and its baselines."""

    def run_each(operator: Operator) -> None:
        inputs = draw(operator, cells[0].seed)
        with tuning_postponed():  # for good: Inductor would keep a choice made on a busy GPU
            for cell in cells:
                with suppress(Exception):
                    bare_kernel(operator, cell, inputs)[0]()
            baselines(operator, session.case_key, inputs)

    _try(session, cells[0], run_each)


def load_for_checks(session: Session, cell: Cell, report: Report) -> None:
    def load(operator: Operator) -> None:
        trials_of(session, cell, operator, lambda stage: report(stage=stage))
        report(stage="loading the baselines")
        load_for_timing(session, operator)

    arena_of(session.device).reset()
    report(stage="importing the kernel file")
    _try(session, cell, load)


def load_for_host_times(session: Session, cell: Cell, report: Report) -> None:
    _try(
        session, cell, lambda operator: load_baselines(operator, session.case_key, draw(operator, cell.seed))
    )


def _try(session: Session, cell: Cell, step: Callable[[Operator], None]) -> None:
    session.turn_to(cell)
    with suppress(Exception, SystemExit):
        operator = open_operator(cell)
        with operator.file.running(operator.case):
            step(operator)
    session.tainted = not session.device.is_alive()

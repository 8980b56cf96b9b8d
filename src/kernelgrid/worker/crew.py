"""The worker's two lasting children, and what they can do at the same time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from kernelgrid.spec import Cell, Plan
from kernelgrid.worker.ahead import Backlog
from kernelgrid.worker.child import Answer, Child
from kernelgrid.worker.client import WorkerError
from kernelgrid.worker.tasks import perform

TASK_TIMEOUT_S = 3600


class Crew:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.serve = partial(perform, plan.environment)
        # A profiled process launches slower ever after, so a second one, never profiled, takes host times.
        self.measurer, self.host = Child(self.serve), Child(self.serve)

    def stop(self) -> None:
        self.measurer.stop()
        self.host.stop()

    def ask(
        self, child: Child, task: str, subject: Any, timeout_s: float, abandoned: Callable[[], bool]
    ) -> Answer:
        other = self.host if child is self.measurer else self.measurer
        if child is self.measurer and not child.pid:
            other.stop()  # a new measurer gets the same pages as the last only if it is alone on the GPU
        answer = child.ask((task, subject, 1 + bool(other.pid)), timeout_s, abandoned)
        if problem := answer.fields.get("problem"):
            raise WorkerError(problem)
        return answer

    def load(self, cell: Cell, abandoned: Callable[[], bool]) -> Answer:
        """Has both children load a case at once, if both will need it. The answer is the measurer's."""
        needs_both = cell.timing.timer == "cupti" and cell.timing.isolation == "worker"
        if not needs_both or cell.case.edge or cell.environment.device == "cpu":
            return Answer()
        self._start_measurer(abandoned)
        self.host.send(("load for host times", cell, 2))
        try:
            answer = self.ask(self.measurer, "load for checks", cell, self.plan.timeout_s, abandoned)
        except BaseException:
            self.host.stop()
            raise
        if answer.ending or cell.source.has_changed():  # they would keep the changed code for good
            self.stop()
        elif self.host.pid:
            self.host.answer(self.plan.timeout_s, abandoned)
        return answer

    def compile_ahead(self, cells: list[Cell], cores: int, abandoned: Callable[[], bool]) -> str:
        """Two of the cores first serve the lasting children, to import what each kernel file needs."""
        backlog = Backlog(cells)
        early, late = (Child(partial(backlog.work_off, self.serve, self.plan.timeout_s)) for _ in range(2))
        by_size = sorted(cells, key=lambda cell: math.prod(cell.case.shape), reverse=True)
        try:
            self._start_measurer(abandoned)
            early.send((cores - 2,))
            for smallest in {cell.source.path: cell for cell in by_size}.values():
                self.load(smallest, abandoned)
            late.send((2,))
            return "".join(each.answer(TASK_TIMEOUT_S, abandoned).log for each in (early, late))
        finally:
            early.stop()
            late.stop()

    def _start_measurer(self, abandoned: Callable[[], bool]) -> None:
        if not self.measurer.pid:
            self.ask(self.measurer, "reserve", None, self.plan.timeout_s, abandoned)

"""The search's hold on its measuring process, which it starts again after a crash or a hang."""

import time
from collections.abc import Callable
from typing import Any

from kernelgrid.runner.child import POLL_S, START_S, Child
from kernelgrid.runner.client import WorkerError
from kernelgrid.runner.messages import Answer, Request, Returned
from kernelgrid.spec import Cell
from kernelgrid.tools.tuner import rig_steps
from kernelgrid.tools.tuner.compilers import Compilers


class Measurer:
    def __init__(self, cells: tuple[Cell, ...], compilers: Compilers, abandoned: Callable[[], bool]) -> None:
        self.cells, self.compilers = cells, compilers
        self.child = Child(cells[0].environment, abandoned)
        self.provenance: dict[str, Any] = {}
        self.meanwhile: Callable[[], object] = lambda: None  # work for this process while it waits
        self.spent_s: dict[str, float] = {}  # by step
        self.last_s = 0.0

    def ask(self, step: Callable[..., None], subject: Any, timeout_s: float) -> Answer:
        if not self.child.is_alive():
            self.start()
        return self._ask(Request(step, subject, timeout_s))

    def start(self) -> None:
        for request in (
            Request(rig_steps.import_kernel, self.cells[0], START_S, lock="shared", watched=True),
            Request(rig_steps.open_rig, self.cells, START_S, lock="shared"),
        ):
            if not isinstance((answer := self._ask(request)).ending, Returned):
                raise WorkerError(f"cannot search {self.cells[0].case.kernel}: {answer.row['reason']}")
        self.provenance = answer.fields

    def _ask(self, request: Request) -> Answer:
        began, name = time.monotonic(), request.step.__name__
        self.child.send(request)
        self.meanwhile()
        while not self.child.poll():
            self.compilers.advance(POLL_S / 5, self.child)
        self.last_s = time.monotonic() - began
        self.spent_s[name] = self.spent_s.get(name, 0) + self.last_s
        return self.child.answer

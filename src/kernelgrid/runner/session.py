"""What a measuring process keeps from cell to cell, and how it opens one."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from kernelgrid import failures
from kernelgrid.checking.trial import Trial
from kernelgrid.compat import interpreter
from kernelgrid.contract import kernel_file
from kernelgrid.contract.operator import Operator
from kernelgrid.contract.operator import draw as draw
from kernelgrid.device import Device
from kernelgrid.runner import loads
from kernelgrid.runner.messages import Report as Report
from kernelgrid.spec import Cell, digest, to_json
from kernelgrid.wording import STUDY, Wording


@dataclass
class Session:
    """What one process keeps from cell to cell."""

    device: Device
    own_processes: int = 1
    wording: Wording = STUDY
    tainted: bool = False  # the process must serve no further cell
    lacked_memory: bool = False  # a cell has ended for that reason
    settled_bytes: int = 0  # its resident memory after its first cell
    case_key: str = ""
    trials: list[Trial] = field(default_factory=list)
    loaded: bool = False  # whether this case's baselines are
    host_us: dict[str, float] = field(default_factory=dict)  # of the baselines and the copies

    def turn_to(self, cell: Cell) -> None:
        """The cells of one case share their inputs and truth; only the latest case is kept."""
        if self.case_key != (key := digest([cell.case, cell.source.digest, cell.seed])):
            self.case_key, self.trials, self.loaded, self.host_us = key, [], False, {}
            if self.device.reserved_bytes() > 3 << 30:
                self.device.release_memory()


def open_operator(cell: Cell, wording: Wording = STUDY) -> Operator:
    file = replace(kernel_file.load(cell.source.path), variant=cell.variant)
    return Operator(file, file.case(cell.case, cell.environment.device, wording), wording)


@contextmanager
def running(cell: Cell) -> Iterator[Operator]:
    """The cell's operator, under the switches of its file and case."""
    operator = open_operator(cell)
    with operator.file.running(operator.case):
        yield operator


def attempt(
    steps: Callable[[Session, Cell, Operator, Report], None], session: Session, cell: Cell, report: Report
) -> None:
    """Runs the steps on the cell's file, and reports a failure as an outcome, with its stage."""
    stage = ""

    def follow(**fields: Any) -> None:
        nonlocal stage
        stage = fields.get("stage", stage)
        report(**fields)

    try:
        if session.device.type == "cpu" and (reason := interpreter.unusable(cell.case.dtype)):
            report(outcome="skipped", reason=reason)
            return
        follow(stage="importing the kernel file")
        operator = open_operator(cell, session.wording)
        report(tolerance_json=to_json(operator.file.optional("TOLERANCE", {})))
        with operator.file.running(operator.case):
            steps(session, cell, operator, follow)
        report(outcome="measured", reason="")
    except (Exception, SystemExit) as error:
        # Otherwise its frames are only ours.
        if error.__cause__ or not isinstance(error, failures.FileError | failures.KernelFault):
            traceback.print_exception(error, file=sys.stderr)
        outcome, reason = failures.classify(error, stage, (*cell.source.files, *loads.own_files()))
        report(outcome=outcome, reason=reason)
        if isinstance(error, failures.UsageError):
            report(misused_key=error.key)
        session.lacked_memory = isinstance(error, failures.NoRoom) or failures.is_out_of_memory(error)
        session.tainted |= (
            session.lacked_memory or isinstance(error, failures.StrayWrite) or not session.device.is_alive()
        )

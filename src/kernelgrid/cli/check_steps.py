"""What `kernelgrid check` asks of the measuring process. Importing this imports torch."""

from typing import Any

from kernelgrid.backend.tensors import narrowest_dtype
from kernelgrid.checking.driver import Progress
from kernelgrid.contract.failures import UsageError
from kernelgrid.contract.kernel_file import Case
from kernelgrid.contract.operation import FileOperation
from kernelgrid.runner.messages import Report
from kernelgrid.runner.processes import step_for
from kernelgrid.runner.session import Session, attempt
from kernelgrid.store.enums import Stage
from kernelgrid.store.spec import Cell
from kernelgrid.text.wording import COMMAND, GIVE_A_SHAPE


def measure(session: Session, cell: Cell, report: Report) -> None:
    session.wording = COMMAND
    step_for(cell)(session, cell, report)


def measure_without_sizes(session: Session, cell: Cell, report: Report) -> None:
    """Refuses a file whose inputs() reads the case's sizes, which would else be checked on one element."""
    session.wording = COMMAND
    if attempt(_draw_without_sizes, session, cell, report).row["outcome"] == "measured":
        measure(session, cell, report)


def _draw_without_sizes(session: Session, cell: Cell, operation: FileOperation, progress: Progress) -> None:
    progress.enter(Stage.INPUTS)
    inputs = FileOperation(operation.file, _Sizeless(**vars(operation.case)), COMMAND).draw(cell.seed)
    if dtype := narrowest_dtype(inputs):  # such a file may ignore the case's dtype too
        progress.record(drawn_dtype=dtype)


class _Sizeless(Case):
    def __getattribute__(self, name: str) -> Any:
        if name in ("shape", "dims"):
            raise UsageError(GIVE_A_SHAPE)
        return super().__getattribute__(name)


def open_device(session: Session, _: None, report: Report) -> None:
    """Does nothing, since any request opens the device first."""

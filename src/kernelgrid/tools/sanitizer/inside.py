"""The step under the sanitizer: one call of the kernel, without guard bands."""

from kernelgrid.contract.operator import Operator
from kernelgrid.runner.session import Report, Session, attempt, draw
from kernelgrid.runner.times import bare_kernel
from kernelgrid.spec import Cell


def run_bare(session: Session, cell: Cell, report: Report) -> None:
    attempt(_call_once, session, cell, report)


def _call_once(session: Session, cell: Cell, operator: Operator, report: Report) -> None:
    report(stage="the reference")
    kernel, _ = bare_kernel(operator, cell, draw(operator, cell.seed))
    session.device.synchronize()
    report(stage="the kernel")
    kernel()
    session.device.synchronize()

"""The call that Nsight Compute counts."""

import torch

from kernelgrid.runner import loads
from kernelgrid.runner.session import Report, Session, draw, running
from kernelgrid.runner.times import bare_kernel
from kernelgrid.spec import Cell


def launch_marked(session: Session, cell: Cell, report: Report) -> None:
    """One warm call of the kernel, between the marks that switch an attached profiler on and off."""
    loads.prepare()  # no worker stands behind this process
    loads.watch(cell)
    with running(cell) as operator:
        kernel, _ = bare_kernel(operator, cell, draw(operator, cell.seed))
        kernel()
        session.device.synchronize()
        torch.cuda.profiler.start()
        kernel()
        session.device.synchronize()
        torch.cuda.profiler.stop()
    loads.commit(cell)

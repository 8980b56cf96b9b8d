"""Work on a case before its cells: into the compilers' disk caches, and from those into a process.

Nothing here is a result. A case that fails is passed over, and its own job then says why.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kernelgrid.compat.inductor import postponing_choices
from kernelgrid.runner.cell import trials_of
from kernelgrid.runner.session import Report, Session, draw, running
from kernelgrid.runner.times import bare_kernel, load_for_timing
from kernelgrid.spec import Cell
from kernelgrid.timing.arena import arena_of
from kernelgrid.timing.baselines import baselines


def compile_case(session: Session, cells: list[Cell]) -> None:
    """Compiles the tunings of these cells, which share a case, and its baselines."""
    with _trying(session, cells[0]), running(cells[0]) as operator:
        inputs = draw(operator, cells[0].seed)
        with postponing_choices():  # for good: Inductor would keep a choice made on a busy GPU
            for cell in cells:
                with suppress(Exception):
                    bare_kernel(operator, cell, inputs)[0]()
            # Never max_autotune, which would keep timings.
            baselines(operator, session.case_key, inputs, set(cells[0].timing.baselines) - {"max_autotune"})


def load_for_checks(session: Session, cell: Cell, report: Report) -> None:
    """Runs neither the kernel nor a peer, which might tune itself on a busy GPU."""
    arena_of(session.device).reset()
    report(stage="importing the kernel file")
    with _trying(session, cell), running(cell) as operator:
        trials_of(session, cell, operator, report)
        report(stage="loading the baselines")
        load_for_timing(session, operator, cell.timing.baselines)


@contextmanager
def _trying(session: Session, cell: Cell) -> Iterator[None]:
    session.turn_to(cell)
    with suppress(Exception, SystemExit):
        yield
    session.tainted |= not session.device.is_alive()

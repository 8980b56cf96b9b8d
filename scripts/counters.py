"""Collect Nsight Compute's counters for one cell's kernel, into results/profiles/."""

from _script import PLAN, option, script

from kernelgrid.paths import PROFILES
from kernelgrid.runner.libraries import import_libraries
from kernelgrid.runner.messages import Refused, Request, Returned
from kernelgrid.spec import Plan
from kernelgrid.user_errors import UserError


@script(
    PLAN,
    option("--cell", "its file below results/cells/, without the suffix", required=True),
    option("--launch", "only launch it, for a profiler of your own", action="store_true"),
)
def main(plan: str, cell: str, launch: bool) -> None:
    planned = Plan.read(plan)
    if not (cells := [each.cell for each in planned.cells if each.cell.name == cell]):
        raise UserError(f"the plan has no cell {cell}")
    import_libraries(planned.environment)
    from kernelgrid.runner.perform import perform
    from kernelgrid.tools.profiling.marked import launch_marked
    from kernelgrid.tools.profiling.nsight import collect

    if not launch:
        return collect(cells[0], planned.timeout_s, f"{PROFILES}/{cell}")
    ending = perform(planned.environment, Request(launch_marked, cells[0], 0), lambda **_: None)
    if not isinstance(ending, Returned):
        raise UserError(ending.reason if isinstance(ending, Refused) else ending.error)

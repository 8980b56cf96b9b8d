"""The sanitizer's verdicts as rows, with a log and a command for each failure."""

from collections.abc import Callable

from kernelgrid.atomic import write_text
from kernelgrid.checking.verdicts import Row
from kernelgrid.paths import LOGS
from kernelgrid.schema import FAILING
from kernelgrid.spec import Cell, PlannedCell
from kernelgrid.tools.sanitizer.batches import sanitize
from kernelgrid.tools.sanitizer.invocation import Run


def sanitizer_rows(planned: list[PlannedCell], run: Callable[[list[Cell]], Run], again: str) -> list[Row]:
    """Rows of `schema.FINDINGS`. `again` is the command that, given a cell's key, checks it alone."""
    found = {}
    for verdict in sanitize([each.cell for each in planned if each.path], run):
        row = found[verdict.cell.key] = dict(verdict.fields)
        if row["status"] in FAILING:
            row |= {
                "log": f"{LOGS}/sanitize/{verdict.cell.name}.log",
                "command": f"{again} {verdict.cell.key}",
            }
            write_text(row["log"], verdict.output)
    return [each.columns() | found.get(each.cell.key, {}) for each in planned]

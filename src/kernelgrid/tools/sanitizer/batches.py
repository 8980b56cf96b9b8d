"""One process for a kernel's cells, since a start takes ten seconds, yet each finding tied to one cell."""

from collections.abc import Callable, Iterator

from kernelgrid.atomic import write_text
from kernelgrid.checking.verdicts import Row
from kernelgrid.paths import LOGS
from kernelgrid.schema import FAILING
from kernelgrid.spec import Cell, PlannedCell
from kernelgrid.tools.sanitizer.invocation import Run


def sanitizer_rows(planned: list[PlannedCell], run: Callable[[list[Cell]], Run], again: str) -> list[Row]:
    """Rows of `schema.FINDINGS`. `again` is the command that, given a cell's key, checks it alone."""
    found, cells = {}, [each.cell for each in planned if each.path]
    for kernel in dict.fromkeys(cell.case.kernel for cell in cells):
        for cell, row, output in sanitize([cell for cell in cells if cell.case.kernel == kernel], run):
            if row["status"] in FAILING:
                row |= {"log": f"{LOGS}/sanitize/{cell.name}.log", "command": f"{again} {cell.key}"}
                write_text(row["log"], output)
            found[cell.key] = row
    return [each.columns() | found.get(each.cell.key, {}) for each in planned]


def sanitize(cells: list[Cell], run: Callable[[list[Cell]], Run]) -> Iterator[tuple[Cell, Row, str]]:
    """Each cell with its row and its process's output. A batch with a finding is split until one shows it."""
    batches = [cells]
    while batches:
        if not (batch := batches.pop()):
            continue
        done = run(batch)
        begun = batch[: len(done.begun)]
        batches.append(batch[len(begun) :])
        if not done.finding:
            for cell in begun:
                row = done.begun[cell.key]
                status = {"measured": "ok", "refused": "error"}.get(row["outcome"], row["outcome"])
                yield cell, row | {"status": status}, done.output
        elif len(begun) == 1:
            row = done.begun[begun[0].key] | {"status": "wrong", "reason": done.finding}
            yield begun[0], row, done.output
            # The same fault again would cost several starts per cell.
            skipped = {"status": "skipped", "reason": "another cell of this kernel is wrong"}
            yield from ((cell, skipped, "") for batch in batches for cell in batch)
            return
        elif done.begun[begun[-1].key]["outcome"] == "measured":
            batches += [begun[len(begun) // 2 :], begun[: len(begun) // 2]]
        else:  # a bad access ends the process, so the last cell is the likely one
            batches += [begun[:-1], begun[-1:]]

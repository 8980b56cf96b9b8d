"""Run each listed cell's kernel once, unguarded and unchecked, for a tool of your own to watch."""

import json
from pathlib import Path

from _script import option, script

from kernelgrid.runner.libraries import import_libraries
from kernelgrid.spec import Cell


@script(
    option("cells", "a JSON list of cells", type=Path),
    option("journal", "gets a line as each cell begins and ends", type=Path),
    option("timeout_s", type=float),
)
def main(cells: Path, journal: Path, timeout_s: float) -> None:
    listed = [Cell.from_dict(each) for each in json.loads(cells.read_text(encoding="utf-8"))]
    import_libraries(listed[0].environment)
    from kernelgrid.runner.child import Child
    from kernelgrid.runner.messages import Request
    from kernelgrid.tools.sanitizer.inside import run_bare

    with journal.open("a", encoding="utf-8") as lines:
        for cell in listed:
            print(json.dumps({"cell": cell.key}), file=lines, flush=True)
            with Child(cell.environment) as child:
                answer = child.ask(Request(run_bare, cell, timeout_s))
            print(answer.log, end="")
            print(json.dumps(answer.row | {"cell": cell.key}), file=lines, flush=True)

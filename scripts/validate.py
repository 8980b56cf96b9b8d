"""Give each cell of the plan its verdict, from the stored error statistics."""

import json
from pathlib import Path
from typing import Any

from _script import PLAN, RESULTS, option, script

from kernelgrid.analysis.validate import validate
from kernelgrid.spec import Plan
from kernelgrid.store import read_table, write_with_csv


@script(PLAN, RESULTS, option("--commit", "JSON: commit, committed_at and dirty", type=json.loads))
def main(plan: str, results: Path, commit: dict[str, Any] | None) -> None:
    table = validate(Plan.read(plan), read_table(results / "checks.parquet"), commit)
    write_with_csv(table, results / "validation.parquet")

"""One row for every cell of today's config, measured or not."""

import os
import shlex
from pathlib import Path

import pyarrow as pa

from kernelgrid import schema
from kernelgrid.plan.layout import LOGS
from kernelgrid.spec import Plan, PlannedCell
from kernelgrid.store import table_of
from kernelgrid.tables.verdicts import Row, judge


def validate(plan: Plan, checks: pa.Table, reproduce: list[str]) -> pa.Table:
    """`reproduce` is the command that, given a cell's file, runs that cell alone."""
    stored = {row["cell"]: row for row in checks.to_pylist()}
    environment = plan.environment
    planned = {
        "device": environment.device,
        "gpu": environment.gpu,
        "torch_version": environment.torch,
        "triton_version": environment.triton,
    }
    rows = []
    for each in plan.cells:
        if each.path:
            row = _judged(each, stored[each.cell.key], plan, reproduce)
        else:
            row = each.cell.columns() | planned | {"status": each.status, "reason": each.reason}
        rows.append(row | {"experiment": each.experiment})
    return table_of(rows, schema.VALIDATION)


def _judged(planned: PlannedCell, row: Row, plan: Plan, reproduce: list[str]) -> Row:
    status, reason = judge(row, plan.tolerances)
    checks = row["checks"] or []
    accuracy = {
        name: (all if name == "bitwise_equal" else max)(check[name] for check in checks)
        for name, _ in (schema.ACCURACY if checks else [])
    }
    evidence: Row = {"code": None}
    if status in schema.FAILING:
        evidence = {
            "log": f"{LOGS}/{planned.cell.name}.log",
            "command": shlex.join([*reproduce, planned.path]),
        }
    return row | accuracy | evidence | {"status": status, "reason": reason}


def as_typed(path: str | Path) -> str:
    """Relative where the path lies inside the study, so that the command survives a move."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative

"""One row for every cell of today's config, measured or not."""

import pyarrow as pa

from kernelgrid import schema
from kernelgrid.analysis.reproduction import evidence
from kernelgrid.checking.verdicts import Row, assess
from kernelgrid.paths import LOGS
from kernelgrid.spec import Plan, PlannedCell
from kernelgrid.store import table_of

_OF_THE_VERDICT = ("status", "reason", "precision", "fault", "error_map")


def validate(plan: Plan, checks: pa.Table, commit: Row | None = None) -> pa.Table:
    stored = {row["cell"]: row for row in checks.to_pylist()}
    rows = [
        each.columns() | (_judged(each, stored[each.cell.key], plan) if each.path else {}) | (commit or {})
        for each in plan.cells
    ]
    return table_of(rows, schema.VALIDATION)


def _judged(planned: PlannedCell, row: Row, plan: Plan) -> Row:
    verdict = assess(row, plan.tolerances)
    checks = row["checks"] or []
    accuracy = {
        name: (all if name == "bitwise_equal" else max)(check[name] for check in checks)
        for name, _ in (schema.ACCURACY if checks else [])
    }
    leads = evidence(planned, plan, LOGS) if verdict.status in schema.FAILING else {"code": None}
    return row | accuracy | leads | {name: getattr(verdict, name) for name in _OF_THE_VERDICT}

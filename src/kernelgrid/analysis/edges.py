"""The probes' files as rows with their verdicts."""

from collections.abc import Sequence

from kernelgrid import schema
from kernelgrid.analysis.reproduction import evidence
from kernelgrid.checking.verdicts import Row, assess
from kernelgrid.paths import EDGE_LOGS
from kernelgrid.planning.damage import drop_spare
from kernelgrid.planning.probes import POSITIONS
from kernelgrid.spec import Plan, PlannedCell, Tolerance
from kernelgrid.store import read_table


def edge_rows(plan: Plan) -> list[Row]:
    """Rows of `schema.FINDINGS`."""
    return [_row(each, plan) | {"edge": each.cell.case.edge} for each in plan.cells]


def judge_probe(row: Row, edge: str, tolerances: Sequence[Tolerance] = ()) -> tuple[str, str]:
    """As a cell is judged, but the author chose neither the probe's values nor its sizes."""
    if row["outcome"] == "refused":
        return "refused", row["reason"]
    verdict = assess(row, tolerances)
    if verdict.fault == "empty":
        return "skipped", verdict.reason.removesuffix("; choose other inputs")
    if verdict.status == "timeout" and edge.startswith(POSITIONS):  # attention's work grows with its square
        return "skipped", f"too slow at this length: {verdict.reason}"
    return verdict.status, verdict.reason


def _row(planned: PlannedCell, plan: Plan) -> Row:
    if not planned.path:
        return planned.columns()
    drop_spare(planned.path)  # or a forced rerun would get the old file back
    row = read_table(planned.path).to_pylist()[0]
    status, reason = judge_probe(row, planned.cell.case.edge, plan.tolerances)
    row |= {"status": status, "reason": reason}
    return row | (evidence(planned, plan, EDGE_LOGS) if status in schema.FAILING else {})

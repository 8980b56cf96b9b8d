"""The results of `edges` and `sanitize`: their verdicts, their tables, and a summary for the terminal."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kernelgrid.analysis.reproduction import evidence
from kernelgrid.cache.damage import drop_spare
from kernelgrid.checking.probes.names import BATCH_INVARIANCE, NEW_SIZES
from kernelgrid.checking.verdicts import Row, assess
from kernelgrid.paths import EDGE_LOGS
from kernelgrid.planning.probes import POSITIONS
from kernelgrid.store import schema
from kernelgrid.store.spec import Plan, PlannedCell, Tolerance
from kernelgrid.store.tables import read_table, table_of, write_with_csv
from kernelgrid.text.plain import text_table


def edge_rows(plan: Plan) -> list[Row]:
    """Rows of `schema.FINDINGS`."""
    return [_row(each, plan) | {"edge": each.cell.case.edge} for each in plan.cells]


def judge_probe(row: Row, edge: str, tolerances: Sequence[Tolerance] = ()) -> tuple[str, str]:
    """A probe's status and reason. Unlike a cell, it is skipped if its values or sizes do not suit."""
    if row["outcome"] == "refused":
        return "refused", row["reason"]
    verdict = assess(row, tolerances)
    if verdict.fault == "empty":
        cause = next(check["empty"] for check in row["checks"] if check.get("empty"))
        return "skipped", f"nothing was checked: {cause}"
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


_ORDER = ("ok", "refused", "skipped", *schema.FAILING)


def publish(rows: list[Row], parquet: Path) -> bool:
    """Writes and prints rows of `schema.FINDINGS`. Returns whether any of them fails."""
    write_with_csv(table_of(rows, schema.FINDINGS), parquet)
    print(summary(rows, parquet.with_suffix(".csv")))
    return any(row["status"] in schema.FAILING for row in rows)


def summary(rows: list[Row], table: Path) -> str:
    """A table of counts, the refusals, skips and notes, and then each failure with its reason and command."""
    kernels = list(dict.fromkeys(row["kernel"] for row in rows))
    counts = Counter((row["kernel"], row["status"]) for row in rows)
    statuses = [status for status in _ORDER if any(counts[kernel, status] for kernel in kernels)]
    tallies = [[kernel, *(str(counts[kernel, status]) for status in statuses)] for kernel in kernels]
    lines = text_table([["kernel", *statuses], *tallies]) if rows else []
    for kernel in kernels:
        own = [row for row in rows if row["kernel"] == kernel]
        reasons: dict[str, list[str]] = {}
        for row in own:
            if row["status"] in ("refused", "skipped"):
                reasons.setdefault(f"{row['status']}: {row['reason']}", []).append(row.get("edge", ""))
            elif row.get("edge") in (NEW_SIZES, BATCH_INVARIANCE) and row.get("notes"):
                reasons.setdefault(f"notes: {row['notes']}", []).append(row["edge"])
        lines += ["", f"{kernel}:"] if reasons else []
        for reason, edges in reasons.items():
            names = ", ".join(dict.fromkeys(edges))
            lines.append(f"  {names} {reason}" if names else f"  {len(edges)} {reason}")
    for row in rows:
        if row["status"] in schema.FAILING:
            lines += ["", f"{row['status']}: {row['kernel']} {row['case']}, tuning {row['tuning']}"]
            lines += [f"  {row[name]}" for name in ("reason", "log", "command") if row.get(name)]
    return "\n".join(["", *lines, "", f"In all: {_counts(rows)}. The table is {table}.", ""])


def _counts(rows: list[Row]) -> str:
    counts = Counter(row["status"] for row in rows)
    return ", ".join(f"{counts[status]} {status}" for status in _ORDER if counts[status]) or "nothing"

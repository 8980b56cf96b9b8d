"""The result of `edges` or `sanitize`: its two files, and its summary for the terminal."""

from collections import Counter
from pathlib import Path

from kernelgrid import schema
from kernelgrid.checking.verdicts import Row
from kernelgrid.store import table_of, write_with_csv

_ORDER = ("ok", "refused", "skipped", *schema.FAILING)


def publish(rows: list[Row], parquet: Path) -> bool:
    """Writes and prints rows of `schema.FINDINGS`. Returns whether any of them fails."""
    write_with_csv(table_of(rows, schema.FINDINGS), parquet)
    print(summary(rows, parquet.with_suffix(".csv")))
    return any(row["status"] in schema.FAILING for row in rows)


def summary(rows: list[Row], table: Path) -> str:
    """Counts and refusals per kernel, then each failure with its reason and command."""
    lines = []
    for kernel in dict.fromkeys(row["kernel"] for row in rows):
        own = [row for row in rows if row["kernel"] == kernel]
        lines.append(f"{kernel}: {_counts(own)}")
        reasons: dict[str, list[str]] = {}
        for row in own:
            if row["status"] in ("refused", "skipped"):
                reasons.setdefault(f"{row['status']}: {row['reason']}", []).append(row.get("edge", ""))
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

"""The tables of a comparison."""

import pandas as pd

from kernelgrid.analysis.changes import Changes
from kernelgrid.report import formats
from kernelgrid.report.sentences import counted_changes
from kernelgrid.report.tables import Column, Table, change_table, tabulate


def kernel_changes(changes: Changes) -> Table:
    rows = [
        {
            "kernel": kernel,
            "mean": each.ratio - 1,
            "worst": each.cases["ratio"].max() - 1,
            "cases": counted_changes(each.counts),
            "tunings": counted_changes(each.tuning_counts),
            "tone": "slower" if len(each.regressions) else "faster" if "faster" in each.counts else "",
        }
        for kernel, each in changes.kernels
    ]
    columns = [
        Column("Kernel", "kernel", tone="tone"),
        Column("Mean change", "mean", formats.change, tone="tone"),
        Column("Worst", "worst", formats.change),
        Column("Cases", "cases"),
        Column("Single tunings", "tunings"),
    ]
    return tabulate("By kernel", pd.DataFrame(rows), columns)


def change_tables(changes: Changes) -> dict[str, Table]:
    tunings = changes.tunings.assign(tuning_before="", note=changes.tunings["note"].map(formats.reason))
    return {
        "kernels": kernel_changes(changes),
        "moved": change_table("Cases that changed", changes.moved),
        "tunings": change_table("Single tunings that changed", tunings),
        "unmoved": change_table("The other cases", changes.unmoved),
    }


def as_text(table: Table) -> list[list[str]]:
    """A header, and the rows."""
    header = [column.title.lower() for column in table.columns]
    return [header, *([entry.text for entry in row] for row in table.rows)]

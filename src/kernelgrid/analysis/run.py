"""A results folder, loaded."""

import dataclasses
import json
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernelgrid import schema
from kernelgrid.analysis.counters import read_counters
from kernelgrid.paths import SEARCH_FILE
from kernelgrid.spec import DEFAULT_VARIANT
from kernelgrid.store import StoreError, read_table

TABLES = {
    "measurements": schema.MEASUREMENTS,
    "validation": schema.VALIDATION,
    "launch": schema.LAUNCH,
    "ceilings": schema.CEILINGS,
}
_OPTIONAL = ("launch", "ceilings")


@dataclass(frozen=True)
class Search:
    """The account of one search."""

    kernel: str
    variant: str
    space: int  # this and the next two count tunings
    tried: int
    failed: int
    cases: int
    seconds: float


@dataclass(frozen=True)
class Run:
    """The tables of one run. Missing text is the empty string and a missing number is NaN."""

    measurements: pd.DataFrame
    validation: pd.DataFrame
    launch: pd.DataFrame
    ceilings: pd.DataFrame
    searches: tuple[Search, ...] = ()
    counters: pd.DataFrame = dataclasses.field(default_factory=read_counters)
    records_lost_baselines: bool = True

    @property
    def kernels(self) -> list[str]:
        return sorted(self.validation["kernel"].unique())

    @property
    def variants(self) -> list[str]:
        """In the config's order."""
        return list(self.validation["variant"].unique())

    @property
    def correctness_only(self) -> bool:
        return "cpu" in set(self.validation["device"])

    @cached_property
    def right(self) -> pd.DataFrame:
        return self.validation[self.validation["status"] == "ok"]

    @property
    def failures(self) -> pd.DataFrame:
        return self.validation[self.validation["status"].isin(schema.FAILING)]

    @property
    def commit(self) -> str:
        """As `git describe --always --dirty` would put it; empty if none was recorded."""
        return "".join(
            row.commit[:10] + "-dirty" * bool(row.dirty) for row in self.validation.head(1).itertuples()
        )

    def ceiling(self, name: str) -> float:
        values = self.ceilings.loc[(self.ceilings["name"] == name) & (self.ceilings["value"] > 0), "value"]
        return float(values.max())

    @cached_property
    def environment(self) -> dict[str, str]:
        """The conditions of the run by their display names; those that were not recorded are left out."""
        cells = self.validation
        timed = self.measurements[self.measurements["timer"] != "interpreter"]
        columns = {
            "GPU": cells["gpu"],
            "Driver": cells["driver"],
            "torch": cells["torch_version"],
            "Triton": cells["triton_version"],
            "Python": cells["python_version"],
            "Timer": timed["timer"],
            "L2 cache": timed["cache"],
            "Isolation": cells["isolation"],
            "Seed": cells["seed"].dropna().map("{:.0f}".format),
        }
        facts = {name: ", ".join(sorted(set(values) - {""})) for name, values in columns.items()}
        days = sorted({moment[:10] for moment in cells["measured_at"]} - {""})
        facts["Measured"] = " to ".join(dict.fromkeys(days[:1] + days[-1:]))
        facts["Commit"] = self.commit
        return {name: value for name, value in facts.items() if value}


def load_run(folder: str | Path) -> Run:
    tables = {}
    for name, columns in TABLES.items():
        path = Path(folder, f"{name}.parquet")
        tables[name] = columns.empty_table() if name in _OPTIONAL and not path.exists() else read_table(path)
    run = Run(
        **{name: _frame(table, TABLES[name]) for name, table in tables.items()},
        searches=_searches(Path(folder, SEARCH_FILE)),
        records_lost_baselines="lost_baselines" in tables["validation"].column_names,
    )
    if not set(run.measurements["cell"]) <= set(run.validation["cell"]):
        raise StoreError(f"measurements.parquet and validation.parquet in {folder} are from different runs")
    return run


def _searches(path: Path) -> tuple[Search, ...]:
    try:
        rows = json.loads(path.read_bytes()) if path.exists() else []
        return tuple(Search(*(row[field.name] for field in fields(Search))) for row in rows)
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(f"{path} is damaged: delete it, or run `snakemake tune` again") from error


def _frame(table: pa.Table, columns: pa.Schema) -> pd.DataFrame:
    """Today's columns; one that an earlier release did not write is empty."""
    arrays = {}
    for field in columns:
        array = table[field.name] if field.name in table.column_names else pa.nulls(len(table), field.type)
        if field.type == schema.TEXT:
            array = array.cast(schema.TEXT).fill_null("")
        elif field.type in (schema.COUNT, schema.REAL):
            array = array.cast(schema.REAL, safe=False)
        if field.name == "variant":  # which earlier releases did not have
            array = pc.if_else(pc.equal(array, ""), DEFAULT_VARIANT, array)
        arrays[field.name] = array
    # Plain objects, as in pandas 2: pandas 3's Arrow strings cannot be joined once filtered down to nothing.
    texts = {field.name: object for field in columns if field.type == schema.TEXT}
    return pa.table(arrays).to_pandas(use_threads=False).astype(texts)

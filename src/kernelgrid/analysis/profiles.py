"""Operator tables and Nsight Compute's counters, read back for the report and the terminal."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kernelgrid.store.schema import OPERATORS
from kernelgrid.store.tables import read_table

_AMOUNTS = ["calls", "self_cpu_us", "cpu_us", "device_us", "allocated_bytes"]


@dataclass(frozen=True)
class Profile:
    title: str
    trace: str
    interpreted: bool
    totals: pd.DataFrame  # one row per provider
    operators: pd.DataFrame  # the kernel's before eager's, and the costliest first


def read_profiles(paths: Iterable[Path]) -> tuple[Profile, ...]:
    return tuple(_read(path) for path in paths if path.suffix != ".csv")  # those hold counters


def _read(path: Path) -> Profile:
    rows = read_table(path, OPERATORS).to_pandas(use_threads=False).astype(dict.fromkeys(_AMOUNTS, float))
    rows = rows.sort_values(["provider", "device_us", "cpu_us"], ascending=False)
    first, total = rows.iloc[0], rows["kind"] == "total"
    return Profile(
        title=f"{first['kernel']}: {first['case']}, tuning {first['tuning']}",
        trace=str(path.with_suffix(".pt.trace.json")),
        interpreted=first["device"] == "cpu",
        totals=rows[total],
        operators=rows[~total],
    )


_PERCENTS = {
    "sm_percent": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "l1_percent": "l1tex__throughput.avg.pct_of_peak_sustained_active",
    "l2_percent": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "achieved_occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
}
_TRAFFIC = {"dram_bytes": r"^dram__bytes_(op_)?(read|write)\.sum$", "l2_bytes": r"^lts__t_bytes\.sum$"}
_BYTES = {f"{prefix}byte": 1000**power for power, prefix in enumerate(["", "K", "M", "G", "T"])}
_FILE = re.compile(r"-([0-9a-f]+)(?:_\w+)?(\.[\w-]+)?\.ncu\.csv$")


def read_counters(paths: Iterable[Path] = ()) -> pd.DataFrame:
    """A row for each profiled `cell`: the whole call's traffic, and its longest launch's percentages.

    A rival's row is called CELL.PROVIDER.
    """
    rows = {
        named[1] + (named[2] or ""): _counters(path) for path in paths if (named := _FILE.search(path.name))
    }
    return pd.DataFrame(rows.values(), pd.Index(list(rows), object), [*_TRAFFIC, *_PERCENTS], dtype=float)


def _counters(path: Path) -> dict[str, float]:
    """The counters in one CSV file of Nsight Compute; none if it is damaged or has other metrics."""
    try:
        units = pd.read_csv(path, nrows=1).iloc[0]
        launches = pd.read_csv(path, skiprows=[1], thousands=",").apply(pd.to_numeric, errors="coerce")
        longest = launches.loc[launches["gpu__time_duration.sum"].idxmax()]
        traffic = {
            name: sum(amount * _BYTES[units[metric]] for metric, amount in moved.items())
            for name, pattern in _TRAFFIC.items()
            if len(moved := launches.filter(regex=pattern).sum())
        }
    except (OSError, ValueError, LookupError):
        return {}
    return traffic | {name: longest.get(metric) for name, metric in _PERCENTS.items()}

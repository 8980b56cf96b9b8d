"""A kernel's variants side by side, each at its own best tuning."""

from dataclasses import dataclass

import pandas as pd

from kernelgrid.analysis.ranking import CASE, geometric_mean


@dataclass(frozen=True)
class Standing:
    """One variant, against the kernel's first."""

    variant: str
    wins: int  # the cases in which it is the fastest
    cases: int  # the cases in which it is ranked
    speedup: float  # geometric mean over the cases in which both are ranked


def best_of_variants(cells: pd.DataFrame) -> pd.DataFrame:
    """The fastest cell of each case and variant. `cells` come from `rank_cells`, so they are in order."""
    return cells.drop_duplicates([*CASE, "variant"])


def variant_times(cells: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """For one kernel's cells: a row for each case, and a column of times for each variant."""
    times = best_of_variants(cells).pivot(index="case", columns="variant", values="time_us")
    return times.reindex(columns=names)


def standings(cells: pd.DataFrame, names: list[str]) -> tuple[Standing, ...]:
    """Nothing for a kernel with one variant, or with no ranked time."""
    if len(names) < 2 or cells.empty:
        return ()
    times, winners = variant_times(cells, names), cells.loc[cells["best"], "variant"]
    return tuple(
        Standing(
            name,
            wins=int((winners == name).sum()),
            cases=int(times[name].count()),
            speedup=geometric_mean(times[names[0]] / times[name]),
        )
        for name in names
    )


def side_by_side(times: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    """The rows of `device_times` for one kernel's best cells, with each variant as a provider of its own.

    Each row has the `cell` of its case's best, from which the baselines are taken.
    """
    best = cells.loc[cells["best"], ["case", "cell"]]
    others = times[times["cell"].isin(best["cell"]) & (times["provider"] != "kernel")]
    own = times[times["cell"].isin(best_of_variants(cells)["cell"]) & (times["provider"] == "kernel")]
    own = own.drop(columns="cell").merge(best, on="case")
    return pd.concat([own.assign(provider=own["variant"].map(provider_name)), others], ignore_index=True)


def provider_name(variant: str) -> str:
    """Apart from any peer's."""
    return "kernel" if variant == "kernel" else f"kernel {variant}"

"""A dispatcher for each kernel with named sizes, and its cost at sizes that it was not fitted to."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kernelgrid.analysis.run import Run
from kernelgrid.analysis.tunings import Advice
from kernelgrid.analysis.workloads import options_of
from kernelgrid.spec import CaseSpec, frozen_values
from kernelgrid.tuning.dispatcher import (
    UNSEEN,
    Dispatcher,
    DispatcherError,
    Key,
    dispatch_key,
    fit_dispatcher,
)


@dataclass(frozen=True)
class Pick:
    case: str
    tuning: str  # empty if the dispatcher has none for this case
    cost: float  # the share of time over the case's best tuning; NaN if the pick was not timed there


@dataclass(frozen=True)
class Dispatch:
    dispatcher: Dispatcher
    cases: tuple[tuple[Key, Key], ...]  # those of the fit: the named sizes, and all that may be picked by
    fitted: tuple[Pick, ...]
    unseen: tuple[Pick, ...]
    had_choice: bool  # whether any case was timed with more than one tuning


def dispatches(run: Run, cells: pd.DataFrame, advice: dict[str, Advice], limit: int) -> dict[str, Dispatch]:
    named = cells[~cells["dims_json"].isin(["", "{}"])]
    checked = run.validation[~run.validation["dims_json"].isin(["", "{}"])]
    found = {}
    for name, each in advice.items():
        own, planned = (
            x[(x["kernel"] == each.kernel) & (x["variant"] == each.variant)] for x in (named, checked)
        )
        safe = own[~own["tuning"].isin(each.unsafe)]
        if (safe["experiment"] != UNSEEN).any():
            found[name] = _dispatch(safe, planned[planned["status"] != "skipped"], limit)
    return found


def _dispatch(cells: pd.DataFrame, planned: pd.DataFrame, limit: int) -> Dispatch:
    rows = {row.case: row for row in planned.itertuples()}
    keys = {case: _key(row) for case, row in rows.items()}
    seen = list(planned.loc[planned["experiment"] != UNSEEN, "case"].unique())
    unseen = [case for case in rows if case not in seen]
    times = cells.pivot_table(index="case", columns="tuning", values="time_us").reindex(list(rows))
    texts = dict(zip(cells["tuning"], cells["tuning_json"], strict=True))
    tunings = {label: frozen_values(json.loads(texts[label] or "{}")) for label in times.columns}
    served = times.loc[seen].dropna(how="all")
    # A search times its shortlist at the unseen sizes. Other tunings would go out untested there.
    tested = served.loc[:, times.loc[unseen].notna().any()]
    table = tested if tested.notna().any(axis=1).all() else served
    dispatcher = fit_dispatcher(
        [keys[case] for case in table.index],
        [tunings[label] for label in table.columns],
        table.to_numpy(),
        limit,
    )

    def pick(case: str) -> Pick:
        try:
            tuning = dispatcher.pick(keys[case])
        except DispatcherError:
            return Pick(case, "", np.nan)
        label = next(label for label, each in tunings.items() if each == tuning)
        return Pick(case, label, float(times.at[case, label] / times.loc[case].min() - 1))

    cases = tuple((json.loads(rows[case].dims_json), keys[case]) for case in table.index)
    had_choice = bool((times.count(axis=1) > 1).any())
    return Dispatch(dispatcher, cases, tuple(map(pick, seen)), tuple(map(pick, unseen)), had_choice)


def _key(row: Any) -> dict[str, Any]:
    dims = json.loads(row.dims_json)
    case = CaseSpec(
        kernel=row.kernel,
        shape=tuple(dims.values()),
        dtype=row.dtype,
        backward=bool(row.backward),
        dim_names=tuple(dims),
        input_dtypes=tuple(json.loads(row.dtypes_json or "{}").items()),
    )
    return dispatch_key(case, options_of(row))

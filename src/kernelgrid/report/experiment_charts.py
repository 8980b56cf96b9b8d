"""Figures that belong to an experiment rather than a kernel: sweeps over an option, and launch overhead."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd

from kernelgrid.analysis.findings import Findings
from kernelgrid.analysis.ranking import device_times
from kernelgrid.analysis.run import Run
from kernelgrid.report import formats
from kernelgrid.report.chart import Chart, Looks, looks_of, safe_name
from kernelgrid.spec import label

PANELS = 4
PAGES = 12


def sweep_charts(findings: Findings, looks: Looks) -> Iterator[Chart]:
    """For each named experiment and numeric option that it varies: time against that option."""
    times = device_times(findings.run)[["cell", "provider", "time_us", "time_low_us", "time_high_us"]]
    named = findings.cases[findings.cases["experiment"] != ""]
    for (experiment, kernel), cases in named.groupby(["experiment", "kernel"]):
        options = [json.loads(text or "{}") for text in cases["options_json"]]
        for option in sorted({name for chosen in options for name in chosen}):
            points = pd.DataFrame(
                {
                    "cell": cases["cell"],
                    "dtype": cases["dtype"],
                    "x": [_number(chosen.get(option)) for chosen in options],
                    "panel": [_panel(*pair, option) for pair in zip(cases["case"], options, strict=True)],
                }
            )
            points = points[points.groupby("panel")["x"].transform("nunique") > 1]
            yield from _pages(experiment, kernel, option, points.merge(times, on="cell"), looks)


def _number(value: Any) -> float:
    return float(value) if type(value) in (int, float) else float("nan")


def _panel(case: str, options: dict[str, Any], option: str) -> str:
    return f"{case} ".replace(f" {option}={label(options.get(option))} ", " ").strip()


def _pages(experiment: str, kernel: str, option: str, points: pd.DataFrame, looks: Looks) -> Iterator[Chart]:
    dtypes = dict(zip(points["panel"], points["dtype"], strict=True))
    panels = sorted(dtypes, key=lambda panel: (dtypes[panel], formats.natural(panel)))
    pages = [panels[start : start + PANELS] for start in range(0, len(panels), PANELS)][:PAGES]
    caption = (
        "The kernel at its best tuning, with 95% intervals. Where lines cross, the faster provider changes."
    )
    if len(panels) > PANELS * PAGES:
        caption += f" The first {PANELS * PAGES} of {len(panels):,} panels are drawn."
    if unplaced := points.loc[points["x"].isna(), "cell"].nunique():
        caption += f" Left out, with no number recorded for {option}: {formats.count(unplaced, 'case')}."
    points = points.dropna(subset="x")
    for number, page in enumerate(pages, start=1):
        data = points[points["panel"].isin(page)].drop(columns=["cell", "dtype"])
        data = data.sort_values(["panel", "provider", "x"], ignore_index=True)
        fastest = data[data["provider"] != "copy"].sort_values("time_us").drop_duplicates(["panel", "x"])
        wins = ", ".join(f"{name} at {won}" for name, won in fastest["provider"].value_counts().items())
        yield Chart(
            *("sweep", experiment, f"{safe_name(kernel)}.{safe_name(option)}-{number}"),
            title=f"{kernel}: time against {option}"
            + (f" ({number} of {len(pages)})" if len(pages) > 1 else ""),
            caption=caption,
            alt=f"Time against {option} for {'; '.join(page)}. Fastest of the {len(fastest)} points: {wins}.",
            drawing="sweep",
            data=data,
            options={"panels": page, "x_label": option, "looks": looks_of(data, looks)},
        )


def launch_charts(run: Run) -> Iterator[Chart]:
    rows = run.launch[(run.launch["status"] == "ok") & (run.launch["host_us"] > 0)]
    if rows.empty or run.correctness_only:
        return
    facts = "; ".join(
        f"{row.path} with {row.arguments} {formats.number(row.host_us)}" for row in rows.itertuples()
    )
    yield Chart(
        *("launch", "overhead", "host", "Host time per launch"),
        caption="An empty kernel, launched by each path. Medians over batches of launches.",
        alt=f"Host microseconds per launch: {facts}.",
        drawing="bars",
        data=rows[["path", "arguments", "host_us"]].reset_index(drop=True),
    )

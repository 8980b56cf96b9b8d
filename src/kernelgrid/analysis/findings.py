"""Everything that the figures, the page and the summaries say about a run, worked out once."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from kernelgrid.analysis.bits import Demand, meet_demands
from kernelgrid.analysis.diagnosis import Cause, diagnose
from kernelgrid.analysis.dispatch import Dispatch, dispatches
from kernelgrid.analysis.ranking import BUILT_IN, best_cases, geometric_mean, has_flag, rank_cells
from kernelgrid.analysis.run import Run
from kernelgrid.analysis.steps import Step, steps
from kernelgrid.analysis.tunings import Advice, advise
from kernelgrid.analysis.variants import Standing, standings
from kernelgrid.config.tuning import ShipSettings


@dataclass(frozen=True)
class Score:
    """One kernel over its cases, each at its best tuning. Means are geometric; NaN if nothing is ranked."""

    kernel: str
    right: int
    failing: int
    skipped: int
    cases: int  # ranked cases
    speedup: float  # over the strongest baseline of each case
    worst_speedup: float
    best_speedup: float
    worst_case: str
    worst_baseline: str
    ahead: int
    level: int
    behind: int
    share: float
    worst_share: float
    launch_bound: int
    sustained_speedup: float  # of calls back to back
    lacks: dict[str, int]  # lost baselines, each with its number of cases
    upcast: int  # cases whose strongest baseline computes in a wider type than its inputs
    disputed: int  # cases whose strongest baseline disagrees with the reference
    gaps: int  # cases whose time leaves out that the device idles inside the kernel's call
    precisions: dict[str, int]  # right cells that have less than full precision
    variants: tuple[Standing, ...]


@dataclass(frozen=True)
class Findings:
    run: Run
    cells: pd.DataFrame  # from rank_cells
    cases: pd.DataFrame  # from best_cases
    advice: dict[str, Advice]  # by `Advice.name`
    ship: ShipSettings
    shippable: pd.DataFrame  # those of `cells` that meet the demands on bits, ranked among themselves
    demands: dict[str, Demand]  # by kernel; empty unless `ship` demands something of the bits

    @cached_property
    def kernels(self) -> dict[str, "Findings"]:
        """By name, the findings about each kernel alone."""
        return {kernel: self._about(kernel) for kernel in self.run.kernels}

    @cached_property
    def scores(self) -> tuple[Score, ...]:
        return tuple(_score(kernel, own) for kernel, own in self.kernels.items())

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return steps(self.run, self.cases)

    @cached_property
    def causes(self) -> dict[str, list[Cause]]:
        """By `cell`, for the cases that are slow."""
        return diagnose(self.run, self.cases)

    @cached_property
    def dispatches(self) -> dict[str, Dispatch]:
        """By `Advice.name`, for the kernels with named sizes."""
        return dispatches(self.run, self.shippable, self.advice, self.ship.tunings)

    def _about(self, kernel: str) -> "Findings":
        def own(rows: pd.DataFrame) -> pd.DataFrame:
            return rows[rows["kernel"] == kernel]

        run = replace(self.run, measurements=own(self.run.measurements), validation=own(self.run.validation))
        advice = {name: each for name, each in self.advice.items() if each.kernel == kernel}
        return Findings(
            run, own(self.cells), own(self.cases), advice, self.ship, own(self.shippable), self.demands
        )


def examine(run: Run, ship: ShipSettings | None = None) -> Findings:
    ship = ship or ShipSettings()
    cells = rank_cells(run)
    shippable, demands = meet_demands(run, cells, ship)
    return Findings(run, cells, best_cases(run, cells), advise(run, shippable), ship, shippable, demands)


def _score(kernel: str, own: Findings) -> Score:
    checked, cases = own.run.validation, own.cases
    notes = dict(zip(checked["cell"], checked["notes"], strict=True))
    precisions = Counter(own.run.right["precision"])
    worst = cases.dropna(subset="speedup").nsmallest(1, "speedup")
    shares = cases["share"].clip(upper=1)  # or a case that beats its copy would hide one that falls short
    return Score(
        kernel=kernel,
        right=len(own.run.right),
        failing=len(own.run.failures),
        skipped=int((checked["status"] == "skipped").sum()),
        cases=len(cases),
        speedup=geometric_mean(cases["speedup"]),
        worst_speedup=float(cases["speedup"].min()),
        best_speedup=float(cases["speedup"].max()),
        worst_case="".join(worst["case"]),
        worst_baseline="".join(worst["baseline"]),
        ahead=int((cases["outcome"] == "ahead").sum()),
        level=int((cases["outcome"] == "level").sum()),
        behind=int((cases["outcome"] == "behind").sum()),
        share=geometric_mean(shares),
        worst_share=float(shares.min()),
        launch_bound=int(cases["launch_bound"].sum()),
        sustained_speedup=geometric_mean(cases["sustained_speedup"]),
        lacks=dict(Counter(name for names in cases["lacks"] for name in names.split(",") if name)),
        upcast=int(cases["upcast"].sum()),
        disputed=sum(_is_disputed(case.baseline, notes[case.cell]) for case in cases.itertuples()),
        gaps=int((has_flag(cases, "gaps") & (cases["timer"] != "do_bench")).sum()),
        precisions={name: precisions[name] for name in ("working", "reduced") if precisions[name]},
        variants=standings(own.cells, own.run.variants),
    )


def _is_disputed(baseline: str, notes: str) -> bool:
    name = "the baseline" if baseline in BUILT_IN else baseline
    return f"; {name} disagrees with the reference" in f"; {notes}"

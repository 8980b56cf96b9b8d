"""A case that is behind, side by side with the rival that beat it."""

from collections.abc import Callable

import pandas as pd

from kernelgrid.analysis.launches import Facts, gather_facts, rival_facts
from kernelgrid.report import formats
from kernelgrid.report.findings import Findings, relabelled
from kernelgrid.report.listings import CASE_COLUMNS, Column, Table, tabulate

Pairs = dict[str, list[tuple[str, str, str]]]  # by `cell`: a title, the kernel's value and the rival's

_FACTS: dict[str, Callable[[Facts], str]] = {
    "Time (µs)": lambda each: formats.number(each.time_us),
    "Launches": lambda each: formats.whole(each.kernels_per_call),
    "Programs": lambda each: formats.whole(each.main_programs),
    "Threads": lambda each: formats.whole(each.main_threads),
    "Programs in a cluster": lambda each: formats.whole(each.main_cluster),
    "Registers": lambda each: formats.whole(each.main_registers),
    "Shared memory (KiB)": lambda each: formats.whole(each.main_shared_bytes / 1024),
    "Occupancy": lambda each: formats.percent(32 * each.working_warps / each.sm_threads),
    "Counted occupancy": lambda each: formats.percent(each.achieved_occupancy / 100),
    "SM throughput": lambda each: formats.percent(each.sm_percent / 100),
    "L1 throughput": lambda each: formats.percent(each.l1_percent / 100),
    "L2 throughput": lambda each: formats.percent(each.l2_percent / 100),
    "L2 traffic": lambda each: formats.size(each.l2_bytes),
    "Memory traffic": lambda each: formats.size(each.dram_bytes),
    "Main kernel": lambda each: formats.shorten(each.main_kernel, 80),
}


def beside_rivals(own: Findings) -> Pairs:
    """What is known of both, for each case that is behind."""
    rivals = {rival.cell: rival for rival in rival_facts(own.run, own.cases).itertuples()}
    pairs = {}
    for case in gather_facts(own.run, own.cases[own.cases["cell"].isin(rivals)]).itertuples():
        rows = ((title, text(case), text(rivals[case.cell])) for title, text in _FACTS.items())
        pairs[case.cell] = [row for row in rows if set(row[1:]) != {formats.MISSING}]
    return pairs


def rival_table(own: Findings, pairs: Pairs) -> Table:
    rows = [{title: f"{ours} / {theirs}" for title, ours, theirs in each} for each in pairs.values()]
    facts = pd.DataFrame(rows, pd.Index(list(pairs), object), list(_FACTS))
    cases = relabelled(own.run, own.cases).join(facts, on="cell", how="inner").sort_values("speedup")
    columns = [*CASE_COLUMNS, Column("Rival", "baseline"), *(Column(title, title) for title in _FACTS)]
    return tabulate("Cases that are behind: the kernel / its rival", cases, columns)

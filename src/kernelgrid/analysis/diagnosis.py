"""Why a case is slow. Each rule estimates the time that one cause costs, and docs/diagnosis.md lists them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import pandas as pd

from kernelgrid.analysis.launches import Facts, gather_facts, rival_facts
from kernelgrid.analysis.ranking import best_cases, has_flag, rank_cells
from kernelgrid.analysis.run import Run
from kernelgrid.store.enums import Flag

FAR = 0.8  # of the limit
_LEAST_SHARE = 0.1  # of the time that a case loses: a smaller cause is not named
_LATENCY_US = 5  # a launch and a few trips to cold memory, one after another, which no parallelism shortens
_LAUNCH_US = 2  # what one more launch keeps the device busy for
# The warps that an SM needs to hide latency. Pipelined matmuls need only two for each of its schedulers.
_WARPS, _MATMUL_WARPS = 16, 8
_MOST_ROUNDS = 32  # over more, the SMs drift apart, and no last wave is left
_FEW_SPILLS = 16  # words; the slow paths of sin and cos keep nearly as many on the stack
_SATURATED = 80  # percent of a unit's peak, as Nsight Compute draws the line
_FILLED = 0.95  # of the SMs: tiles rarely divide a problem more evenly
_UNLIKE = 1.25  # two launches differ in a quantity if one has this many times the other's


@dataclass(frozen=True)
class Cause:
    name: str
    title: str
    lost_us: float  # a rough estimate, for ranking; causes overlap, so these do not add up
    evidence: str
    advice: str
    rule: str = ""  # the Snakemake rule that tries the advice, or finds out more


def diagnose(run: Run, cases: pd.DataFrame | None = None) -> dict[str, list[Cause]]:
    """By `cell`, the causes of each case that is behind, far from its limit or has gaps, costliest first.

    `cases` are rows of `best_cases`, by default all of them.
    """
    cases = best_cases(run, rank_cells(run)) if cases is None else cases
    slow = (cases["outcome"] == "behind") | (cases["share"] < FAR) | has_flag(cases, Flag.GAPS)
    rivals = {rival.cell: rival for rival in rival_facts(run, cases).itertuples()}
    facts = gather_facts(run, cases[slow])
    return {case.cell: _causes(case, rivals.get(case.cell)) for case in facts.itertuples()}


def _causes(case: Facts, rival: Facts | None) -> list[Cause]:
    """What explains the gap to the rival, or without one, the gap to the limit."""
    gaps = _host_gaps(case)
    if gaps and case.timer == "do_bench":  # whose time holds the gaps, so the kernels' own is not known
        return [gaps]
    excess_us = case.time_us - case.floor_us if case.time_us > case.floor_us else 0
    found = _by_the_rules(case)
    if rival:  # what costs the rival as much is no reason to be behind it
        excess_us = case.time_us - rival.time_us
        # The estimates grow with the time, so the rival's are made for a call as long as ours.
        alike = rival._replace(time_us=case.time_us, main_us=rival.main_us * case.time_us / rival.time_us)
        shared_us = {each.name: each.lost_us for each in _by_the_rules(alike) if each.name != "too_short"}
        found = [replace(each, lost_us=each.lost_us - shared_us.get(each.name, 0)) for each in found]
        found = [each for each in found if each.lost_us > 0]
    # Sorted before the cut to the excess, so that the larger estimate wins the tie.
    found = [replace(cause, lost_us=min(cause.lost_us, excess_us)) for cause in _costliest_first(found)]
    unexplained_us = excess_us - sum(cause.lost_us for cause in found)
    found += [gaps] if gaps else []
    least_us = _LEAST_SHARE * max([excess_us, *(cause.lost_us for cause in found)])
    found = [cause for cause in found if cause.lost_us > least_us]
    if not found or unexplained_us > max(excess_us / 2, least_us):
        found.append(_difference(case, rival, unexplained_us) if rival else _unknown(case, unexplained_us))
    return _costliest_first(found)


def _by_the_rules(case: Facts) -> list[Cause]:
    return [cause for rule in _RULES if (cause := rule(case)) and cause.lost_us > 0]


def _costliest_first(causes: list[Cause]) -> list[Cause]:
    return sorted(causes, key=lambda cause: -cause.lost_us)


def _programs(case: Facts) -> str:
    programs = "one program" if case.main_programs == 1 else f"{case.main_programs:,.0f} programs"
    return f"{programs} of {case.main_threads:,.0f} threads"


def _grid(case: Facts) -> str:
    return f"The grid is {_programs(case)}"


def _launch_in_words(case: Facts) -> str:
    if not case.resident > 0:
        return ""
    words = f" {_grid(case)}"
    if case.load_bytes > 0:
        words += f" with {8 * case.load_bytes:.0f}-bit loads"
    if case.main_programs <= case.sms * case.resident:
        return f"{words}. It all starts at once, so the kernel lasts as long as its slowest program."
    return f"{words}, and an SM holds {case.resident * case.warps:.0f} warps at a time."


def _scalable_us(case: Facts) -> float:
    return case.main_us - _LATENCY_US


def _wanted_warps(case: Facts) -> int:
    return _WARPS if case.tensor_cores == 0 else _MATMUL_WARPS


def _too_short(case: Facts) -> Cause | None:
    if not case.limit_us < _LATENCY_US:
        return None
    host = f" The host takes {case.host_us:,.0f} µs for each call." if case.host_us > case.time_us else ""
    return Cause(
        "too_short",
        "too short to reach a limit",
        min(case.time_us, _LATENCY_US) - case.floor_us,
        f"The call takes {case.time_us:,.1f} µs and a copy of its bytes {case.copy_us:,.1f} µs. At this size "
        f"the time goes to the launch and to waiting for one load after another."
        f"{_launch_in_words(case)}{host}",
        "Batch such calls or fuse them into a neighbour, and replay them from a CUDA graph. "
        "Within the kernel, shorten the chain of loads that wait for each other.",
    )


def _few_programs(case: Facts) -> Cause | None:
    each = case.main_programs / case.sms
    # A pipelined matmul keeps an SM busy with a single program.
    filled = each * min(1, case.warps / _WARPS) if case.tensor_cores == 0 else each
    if not (each < case.resident and filled < _FILLED):
        return None
    return Cause(
        "few_programs",
        "too few programs",
        _scalable_us(case) * (1 - filled),
        f"{_grid(case)}, and the GPU's {case.sms:.0f} SMs could hold {case.sms * case.resident:,.0f}.",
        "Use smaller blocks, or split the longest loop over programs (split-K for a matmul).",
    )


def _last_wave(case: Facts) -> Cause | None:
    # Counted by SM, because a program that has its SM to itself runs faster than one of a full wave.
    each = case.main_programs / case.sms
    if not (1 if case.bound == "compute" else case.resident) < each < _MOST_ROUNDS:
        return None
    return Cause(
        "last_wave",
        "a partly filled last wave",
        _scalable_us(case) * (1 - each / math.ceil(each)),
        f"{case.main_programs:,.0f} programs on {case.sms:.0f} SMs are {each:.2f} for each, so in the last "
        f"of {math.ceil(each)} rounds only {case.main_programs % case.sms:.0f} SMs have work.",
        f"Choose a block that gives just under a multiple of {case.sms:.0f} programs, or many more of them.",
    )


def _occupancy(case: Facts) -> Cause | None:
    warps = case.resident * case.warps
    if not (warps < _wanted_warps(case) and case.main_programs > case.sms * case.resident):
        return None
    lost_us = _scalable_us(case) * (1 - warps / _wanted_warps(case))
    held = f"so an SM holds {warps:.0f} of its {case.sm_threads / 32:.0f} warps."
    if case.achieved_occupancy > 0:
        held += f" Nsight Compute counted an occupancy of {case.achieved_occupancy:.0f}%."
    if case.resident == case.fit_by_shared:
        return Cause(
            "shared_memory",
            "occupancy held down by shared memory",
            lost_us,
            f"A program takes {case.main_shared_bytes / 1024:.0f} KiB of shared memory, {held}",
            "Lower num_stages or the block, or raise num_warps.",
        )
    return Cause(
        "registers",
        "occupancy held down by registers",
        lost_us,
        f"A thread takes {case.main_registers:.0f} registers, {held}",
        "Use a smaller block or more warps, and keep fewer values alive at once. "
        "The costliest branch counts, even if it never runs.",
    )


def _spills(case: Facts) -> Cause | None:
    if not case.spills >= _FEW_SPILLS:
        return None
    return Cause(
        "spills",
        "register spills",
        _scalable_us(case) * 4 * case.spills / (4 * case.spills + case.registers),
        f"A thread keeps {4 * case.spills:,.0f} bytes in memory, beside {case.registers:.0f} registers.",
        "Use a smaller block or more warps, or raise maxnreg if you set it.",
    )


def _narrow_loads(case: Facts) -> Cause | None:
    if not case.load_bytes <= 4:
        return None
    return Cause(
        "narrow_loads",
        "loads that are not vectorised",
        _scalable_us(case) * (1 - case.load_bytes / 8),
        f"The code loads most of its data {8 * case.load_bytes:.0f} bits at a time, where 128 are possible.",
        "Give each thread 16 contiguous bytes, and let Triton see that sizes, strides and offsets are "
        "multiples of 16: pad them, make them constexpr, or use tl.multiple_of.",
    )


def _no_tensor_cores(case: Facts) -> Cause | None:
    if not (case.tensor_cores == 0 and case.float32_us > case.limit_us):
        return None
    return Cause(
        "no_tensor_cores",
        "no tensor cores",
        _scalable_us(case) * (1 - case.limit_us / case.float32_us),
        f"The code has no tensor-core instruction. At the float32 rate its FLOPs take "
        f"{case.float32_us:,.1f} µs, and the limit is {case.limit_us:,.1f} µs.",
        'Use tl.dot on 16-bit or 8-bit operands, or with input_precision="tf32" if the accuracy allows. '
        "If the work is no matmul, declare FLOPS_CEILING.",
    )


def _extra_kernels(case: Facts) -> Cause | None:
    if not case.kernels_per_call > 1 + case.backward:
        return None
    if case.backward:  # each pass needs a kernel, and the other pass's share is not known
        lost_us = _LAUNCH_US * (case.kernels_per_call - 2)
    else:
        lost_us = case.time_us - case.main_us + _LAUNCH_US * (case.main_launches - 1)
    repeated = f", in {case.main_launches:,.0f} launches" if case.main_launches > 1 else ""
    return Cause(
        "extra_kernels",
        "extra kernels in the call",
        lost_us,
        f"A call launches {case.kernels_per_call:,.0f} kernels, copies or fills. The costliest takes "
        f"{case.main_share:.0%} of the time{repeated}.",
        "Fuse them, and look for a hidden contiguous(), to() or zeros(). A profile lists them.",
        "profile",
    )


def _extra_traffic(case: Facts) -> Cause | None:
    if not case.dram_bytes > case.bytes > 0:
        return None
    return Cause(
        "extra_traffic",
        "more memory traffic than the case needs",
        (case.copy_us - _LAUNCH_US) * (case.dram_bytes / case.bytes - 1),
        f"Nsight Compute counted {case.dram_bytes / case.bytes:.1f} times the case's bytes at the memory.",
        "Read whole 32-byte sectors, and order the programs so that those which share data run together.",
    )


def _saturated(case: Facts) -> Cause | None:
    units = {"SMs": case.sm_percent, "L1 cache": case.l1_percent, "L2 cache": case.l2_percent}
    percent, unit = max((percent if percent > 0 else 0, unit) for unit, percent in units.items())
    if percent < _SATURATED:
        return None
    return Cause(
        "saturated",
        f"bound by the {unit}",
        case.main_us * percent / 100 - case.floor_us,
        f"Nsight Compute has the {unit} at {percent:.0f}% of the peak.",
        "Do less for each element: move divisions and index arithmetic out of loops."
        if unit == "SMs"
        else "Use larger tiles, so that each value is loaded fewer times, and keep accesses contiguous.",
    )


def _host_gaps(case: Facts) -> Cause | None:
    if Flag.GAPS not in case.flags.split() or not case.span_us > 0:
        return None
    if case.timer == "do_bench":
        busy_us, busy = case.floor_us if case.floor_us > 0 else 0, "idles between its kernels"
    else:
        busy_us = case.busy_us if case.busy_us > 0 else case.time_us
        busy = f"is busy for {busy_us:,.1f} µs of them"
    return Cause(
        "host_gaps",
        "gaps on the host",
        case.span_us - busy_us,
        f"A call spans {case.span_us:,.1f} µs on the GPU, which {busy}.",
        "Remove each wait for the GPU, such as item() or synchronize(). Or use a CUDA graph.",
    )


def _unknown(case: Facts, lost_us: float) -> Cause:
    evidence = f"Nothing measured explains {lost_us:,.1f} µs of its {case.time_us:,.1f} µs."
    if not case.main_kernel:
        evidence += " The run has no record of what the call launches."
        advice, rule = "Measure it again with this release, or record a profile.", "profile"
    elif case.sm_percent > 0:
        advice, rule = "Read the stall reasons in its .ncu.txt, and search more tunings.", "tune"
    else:
        advice, rule = "Try more tunings, or collect counters if Nsight Compute is installed.", "ncu"
    if not (case.flops > 0 or case.backward):
        advice += " If it does much arithmetic, define flops(): without it the limit is a copy's."
    return Cause("unknown", "unknown", lost_us, evidence + _launch_in_words(case), advice, rule)


def _difference(case: Facts, rival: Facts, lost_us: float) -> Cause:
    """The first way in which two launches differ. Nothing estimates its cost, so it gets the rest."""
    who = rival.provider
    # cuBLAS, CUTLASS and cuDNN spell a kernel's tile in its name.
    tile = re.search(r"(\d{2,3})x(\d{2,3})", rival.main_kernel)
    hint = f" The name of its kernel suggests a tile of {tile[1]}×{tile[2]}." if tile else ""
    grids = f"{_grid(case)}, and {who} has {_programs(rival)}."

    def cause(name: str, title: str, evidence: str, advice: str, rule: str = "tune") -> Cause:
        return Cause(name, title, lost_us, evidence + hint, advice, rule)

    def unlike(name: str) -> bool:
        least, most = sorted((getattr(case, name), getattr(rival, name)))
        return bool(most > _UNLIKE * least)

    in_clusters = f"{who} runs in clusters of {rival.main_cluster:.0f} programs, which can share each load."
    lacks_clusters = case.main_cluster < rival.main_cluster
    for name, level in (("dram_bytes", "the memory"), ("l2_bytes", "the L2")):
        if (ratio := getattr(case, name) / max(getattr(rival, name), 1)) > _UNLIKE:
            evidence = f"Nsight Compute counted {ratio:.1f} times {who}'s traffic at {level}."
            evidence += f" {in_clusters}" * lacks_clusters
            advice = "Use larger or squarer tiles, so that each value is loaded fewer times."
            return cause("more_traffic", f"more traffic at {level} than the rival", evidence, advice)
    if rival.kernels_per_call > case.kernels_per_call and rival.main_share < FAR:
        evidence = f"{who} spreads the work over {rival.kernels_per_call:,.0f} launches, and is still faster."
        advice = "See in a profile what those do: a second pass can give the first more programs."
        return cause("other_steps", "the rival works in more steps", evidence, advice, "profile")
    if unlike("working_warps") and case.working_warps < rival.working_warps:
        evidence = (
            f"An SM has {case.working_warps:.0f} warps at work, and {rival.working_warps:.0f} in {who}."
        )
        advice = "Raise num_warps, or let an SM hold more programs, so that some compute while others wait."
        return cause("fewer_warps", "fewer warps at work than the rival", f"{evidence} {grids}", advice)
    if unlike("main_programs"):
        larger = case.main_programs < rival.main_programs
        size, change = ("larger", "smaller") if larger else ("smaller", "larger")
        return cause("other_grid", f"{size} blocks than the rival", grids, f"Try a {change} block.")
    if unlike("main_threads"):
        amount = "fewer" if case.main_threads < rival.main_threads else "more"
        advice = f"Try num_warps={rival.warps:.0f}."
        return cause("other_threads", f"{amount} threads to a program than the rival", grids, advice)
    if rival.main_shared_bytes > _UNLIKE * case.main_shared_bytes + 1024:
        ours, theirs = (each.main_shared_bytes / 1024 for each in (case, rival))
        evidence = f"A program takes {ours:.0f} KiB of shared memory, and {theirs:.0f} KiB in {who}."
        return cause("shorter_pipeline", "less data in flight than the rival", evidence, "Raise num_stages.")
    if lacks_clusters:
        advice, rule = f"Try larger tiles, or launch with num_ctas={rival.main_cluster:.0f}.", "ncu"
        if (ratio := case.l2_bytes / max(rival.l2_bytes, 1)) > 0:
            in_clusters += f" Nsight Compute counted {ratio:.2f} times its traffic at the L2."
            rule = "tune"
        return cause("no_clusters", "the rival runs in clusters", f"{grids} {in_clusters}", advice, rule)
    return cause(
        "inner_loop",
        "the same launch, with slower programs",
        f"{grids} So the {lost_us:,.1f} µs are lost inside a program.",
        "Try other tiles and orders of loads. If Nsight Compute is installed, see why the warps stall.",
        "ncu",
    )


_RULES: tuple[Callable[[Facts], Cause | None], ...] = (
    _too_short,
    _few_programs,
    _last_wave,
    _occupancy,
    _spills,
    _narrow_loads,
    _no_tensor_cores,
    _extra_kernels,
    _extra_traffic,
    _saturated,
)

"""What a search asks of its measuring process."""

import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import psutil

from kernelgrid.checking.guarded_call import Bench, compared
from kernelgrid.checking.verdicts import assess
from kernelgrid.compat.triton_autotune import listed_configs
from kernelgrid.compat.triton_compile import deferring
from kernelgrid.failures import KernelFault, StrayWrite, describe, is_out_of_memory
from kernelgrid.planning.space import Tuning
from kernelgrid.runner.session import Report, Session, open_operator, running
from kernelgrid.spec import Cell, Tolerance, to_json
from kernelgrid.tensors import fingerprint
from kernelgrid.timing.flush import Flush
from kernelgrid.tools.tuner.rig import Pair, Rig

# Cases are timed in stages, from the quickest. A tuning that is this much slower than the best in every
# case of a stage meets no later one. The first stage is exempt: there the winners of large cases lose most.
_STAGES, _HOPELESS = 4, 3.0
# A call is repeated only if it comes this close to the best.
_CLOSE, _REPEATS = 1.25, 4
_REPEATED_CHECKS = 4
CALLS_IN_TURN = 15
# The kernels that a search loads are no leak, and a new process would have to make every truth again.
_KERNELS_BYTES = 4 << 30

_rigs: list[Rig] = []


@dataclass(frozen=True)
class Attempt:
    tuning: Tuning
    best_us: dict[int, float]  # of the cases to time it on; infinite while none is known
    built: Mapping[str, str] | None  # see `deferring`


@dataclass(frozen=True)
class Check:
    case: int
    tuning: Tuning
    tolerances: tuple[Tolerance, ...]
    repeatable: bool


def import_kernel(session: Session, cell: Cell, report: Report) -> None:
    report(stage="importing the kernel file")
    open_operator(cell).declared("kernel")


def open_rig(session: Session, cells: tuple[Cell, ...], report: Report) -> None:
    report(stage="inputs()")
    _rigs[:] = [Rig(session.device, cells)]
    _rigs[0].fill()
    session.settled_bytes = psutil.Process().memory_info().rss + _KERNELS_BYTES


def find_configs(session: Session, _: None, report: Report) -> None:
    rig, configs = _rigs[0], list[Tuning]()
    for case in range(len(rig.cells)):
        with _request(rig, None):
            found = listed_configs(lambda case=case: rig.call_each({(case, 0): {}}))  # type: ignore[misc]
        configs += [each for each in found if each not in configs]
    report(configs=configs)


def time_tuning(session: Session, attempt: Attempt, report: Report) -> None:
    """Reports the `builds` that it needs first, or else `times_us` and `errors` by case."""
    rig, best_us = _rigs[0], attempt.best_us
    order: list[Pair] = [(case, 0) for case in sorted(best_us, key=best_us.__getitem__)]

    def on(pairs: list[Pair]) -> dict[Pair, Tuning]:
        return dict.fromkeys(pairs, attempt.tuning)

    with _request(rig, attempt.built):
        rig.call_each(on(order[:1]))
        if rig.builds.wanted:
            rig.call_each(on(order[1:]))
            return report(builds=rig.builds.wanted)
    prepare_flush(session, None, report)
    samples: dict[Pair, list[float]] = {}
    with _request(rig, attempt.built):
        for stage, places in enumerate(np.array_split(range(len(order)), _STAGES if order[7:] else 1)):
            pairs = [order[place] for place in places]
            if rig.builds.wanted:
                rig.call_each(on(pairs))
                continue
            samples |= rig.sample(on(pairs), 1)
            samples |= rig.sample(on([pair for pair in pairs if pair in rig.cold]), 1)
            ratios = [samples[pair][0] / best_us[pair[0]] for pair in pairs if pair in samples]
            if stage and min(ratios, default=0) > _HOPELESS:
                break
        if rig.builds.wanted:
            return report(builds=rig.builds.wanted)
        close = [pair for pair, values in samples.items() if values[0] <= _CLOSE * best_us[pair[0]]]
        for pair, values in rig.sample(on(close), 1, _REPEATS).items():
            samples[pair] += values
    times_us = {pair[0]: statistics.median(each) for pair, each in samples.items() if pair not in rig.errors}
    report(times_us=times_us, errors={pair[0]: error for pair, error in rig.errors.items()})


def time_side_by_side(session: Session, tunings: dict[Pair, Tuning], report: Report) -> None:
    """In turns, so that a change of the clock meets them all."""
    prepare_flush(session, None, report)
    with _request(rig := _rigs[0], None):
        rig.call_each(tunings)
        samples = rig.sample(tunings, 3, CALLS_IN_TURN // 3)
    report(times_us={pair: statistics.median(each) for pair, each in samples.items()})


def check_tuning(session: Session, check: Check, report: Report) -> None:
    """One guarded call, judged as a cell's first. Reports its `bits`, and a `fault` if it must not win."""
    rig, cell = _rigs[0], _rigs[0].cells[check.case]
    with running(cell) as operator:
        try:
            report(stage="the reference")
            trial = rig.trial(check.case, operator)
        except Exception:  # no fault of the tuning; its cell will say what happened
            return report(bits="", fault="")
        report(stage="the check")
        bench, bits = Bench(operator, check.tuning), ""
        try:
            outputs = bench.call(trial, "first", session.device.synchronize)
            row = {"outcome": "measured", "checks": compared(outputs, trial, "first")}
            row["tolerance_json"] = to_json(operator.file.optional("TOLERANCE", {}))
            verdict, bits = assess(cell.columns() | row, check.tolerances), fingerprint(outputs)
            fault = f"wrong: {verdict.reason}" if verdict.status == "wrong" else ""
            for _ in range(_REPEATED_CHECKS if check.repeatable and not fault else 0):
                if fingerprint(bench.call(trial, "first", session.device.synchronize)) != bits:
                    fault = "not repeatable: its bits differ from call to call"
        except KernelFault as error:
            fault, session.tainted = f"wrong: {error}", isinstance(error, StrayWrite)
        except Exception as error:
            fault = "" if is_out_of_memory(error.__cause__ or error) else describe(error)
            session.tainted = not session.device.is_alive()
    report(bits=bits, fault=fault)


@contextmanager
def _request(rig: Rig, built: Mapping[str, str] | None) -> Iterator[None]:
    rig.errors, rig.cold = {}, set()
    with deferring(built) as rig.builds:
        yield
    rig.device.synchronize()  # raises if a call has spoilt the process


def prepare_flush(session: Session, _: None, report: Report) -> None:
    """Also a step of its own, so that its kernel can compile while the first builds do."""
    rig = _rigs[0]
    if rig.device.timers and not rig.flush:
        rig.flush = Flush(rig.device, [], cold=rig.cells[0].timing.cache == "cold")
        rig.flush.mark()

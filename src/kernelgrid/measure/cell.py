"""One cell from start to end: check, time, check again."""

import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from kernelgrid.measure import interpreter, kernel_file, tracing
from kernelgrid.measure.arena import arena_of
from kernelgrid.measure.bench import Bench, StrayWrite, output_layouts
from kernelgrid.measure.builds import watch_builds
from kernelgrid.measure.compiler import tune
from kernelgrid.measure.copies import copies, with_the_faster_copy
from kernelgrid.measure.device import Device
from kernelgrid.measure.failures import classify
from kernelgrid.measure.flush import span_of
from kernelgrid.measure.operator import FileError, Operator
from kernelgrid.measure.providers import baselines, load_baselines, work
from kernelgrid.measure.sampling import host_times_us
from kernelgrid.measure.tensors import Inputs, copy_of, map_tensors, tensors_in
from kernelgrid.measure.timers import Call
from kernelgrid.measure.timing import time_alone, time_providers
from kernelgrid.measure.trial import Trial, prepare_trial
from kernelgrid.spec import CaseSpec, Cell, digest, to_json

# Takes fields of the kernel's row as soon as they are known, so that a crash loses none of them.
Report = Callable[..., None]


@dataclass
class Session:
    """What one process keeps from cell to cell."""

    device: Device
    own_processes: int = 1
    baselines: bool = True  # without them, only the kernel is timed
    tainted: bool = False  # the process must serve no further cell
    settled_bytes: int = 0  # its resident memory after its first cell
    case_key: str = ""
    trials: list[Trial] = field(default_factory=list)
    loaded: bool = False  # whether this case's baselines are
    host_us: dict[str, float] = field(default_factory=dict)

    def turn_to(self, cell: Cell) -> None:
        """The cells of one case share their inputs and truth; only the latest case is kept."""
        if self.case_key != (key := digest([cell.case, cell.source.digest, cell.seed])):
            self.case_key, self.trials, self.loaded, self.host_us = key, [], False, {}
            if self.device.reserved_bytes() > 3 << 30:
                self.device.release_memory()


def open_operator(cell: Cell) -> Operator:
    file = kernel_file.load(cell.source.path)
    return Operator(file, file.case(cell.case, cell.environment.device))


def draw(operator: Operator, seed: int) -> Inputs:
    inputs = map_tensors(torch.Tensor.detach, operator.draw_inputs(seed))
    return operator.with_upstream(inputs)


def measure_cell(session: Session, cell: Cell, report: Report) -> None:
    """Reports the kernel row's fields, with each provider's row under `times`."""
    arena_of(session.device).reset()
    attempt(_check_and_time, session, cell, report)
    # The next cell would get other pages, and only a new process gives these back.
    session.tainted = session.tainted or arena_of(session.device).is_occupied()


def attempt(steps: Callable[..., None], session: Session, cell: Cell, report: Report) -> None:
    """Runs `steps(session, cell, operator, enter, report)`, and reports a failure as an outcome."""
    stage = ""

    def enter(name: str) -> None:
        nonlocal stage
        report(stage=(stage := name))

    try:
        if session.device.type == "cpu" and (reason := interpreter.unusable(cell.case.dtype)):
            report(outcome="skipped", reason=reason)
            return
        enter("importing the kernel file")
        operator = open_operator(cell)
        report(tolerance_json=to_json(operator.file.optional("TOLERANCE", {})))
        with operator.file.running(operator.case):
            steps(session, cell, operator, enter, report)
        report(outcome="measured", reason="")
    except (Exception, SystemExit) as error:
        traceback.print_exception(error, file=sys.stderr)
        outcome, reason = classify(error, stage, cell.source.files)
        report(outcome=outcome, reason=reason)
        session.tainted = (
            isinstance(error, StrayWrite | torch.OutOfMemoryError) or not session.device.is_alive()
        )


def _check_and_time(
    session: Session, cell: Cell, operator: Operator, enter: Callable[[str], None], report: Report
) -> None:
    device = session.device
    first, fresh = trials_of(session, cell, operator, enter)

    enter("the first check")
    results = [each.eager for each in first.expected[: first.returned or None]]
    held = sum(each.untyped_storage().nbytes() for each in tensors_in(first.inputs) + results)
    bench = Bench(operator, cell.tuning, arena_of(device).home_for(held))
    with watch_builds(device.code_format, report):
        checks = bench.check(first, "first", device.synchronize)
    report(checks=checks)

    enter("timing")
    amount = work(operator, bench.inputs, results)
    rows, notes = _time(session, cell, bench, amount["bytes"]) if device.timers else (_interpret(bench), [])
    report(times=[row | amount for row in rows], notes="; ".join(notes))
    bench.check_bands()

    enter("the check after timing")
    report(checks=checks + bench.check(fresh, "repeat", device.synchronize))


def trials_of(session: Session, cell: Cell, operator: Operator, enter: Callable[[str], None]) -> list[Trial]:
    """The values for the first check, and fresh ones for the check after timing."""
    session.turn_to(cell)
    for seed in range(cell.seed + len(session.trials), cell.seed + 2):
        enter("inputs()")
        inputs = draw(operator, seed)
        _require_strides(cell.case, inputs)
        enter("the reference")
        session.trials.append(prepare_trial(operator, inputs))
    return session.trials


def load_for_timing(session: Session, operator: Operator) -> None:
    """On a copy outside the arena, because compiling leaves its inputs to the garbage collector."""
    if session.baselines and not session.loaded:
        session.loaded = True
        load_baselines(operator, session.case_key, copy_of(session.trials[0].inputs))


def _require_strides(case: CaseSpec, inputs: Inputs) -> None:
    """Otherwise a contiguous result would be labelled as a strided one."""
    if (
        case.strides
        and 0 not in case.shape
        and all(each.stride() != case.strides for each in tensors_in(inputs))
    ):
        raise FileError(f"the config asks for strides {case.strides}, and inputs() ignores case.strides")


def _interpret(bench: Bench) -> list[dict[str, Any]]:
    bench.restore()
    start = time.perf_counter()
    bench.kernel(*bench.inputs)
    elapsed_us = 1e6 * (time.perf_counter() - start)
    return [{"provider": "kernel", "timer": "interpreter", "time_us": elapsed_us, "samples_us": [elapsed_us]}]


def _time(session: Session, cell: Cell, bench: Bench, moved: int) -> tuple[list[dict[str, Any]], list[str]]:
    operator, device, inputs, home = bench.operator, session.device, bench.inputs, bench.home
    load_for_timing(session, operator)
    others, notes = baselines(operator, session.case_key, inputs, home) if session.baselines else ({}, [])
    calls = {"kernel": partial(bench.kernel, *inputs)} | others
    calls |= copies(moved, inputs, operator.case.device, home)
    calls["kernel"]()
    host_us = {} if tracing.profiled else _host_times(session, calls, bench.restore)

    spans = [span_of(each.body) for each in bench.buffers.values()]
    if operator.file.takes_out and cell.timing.timer != "do_bench":  # which could count the allocation
        first = session.trials[0]
        layouts = output_layouts(first.inputs, [each.eager for each in first.expected[: first.returned]])
        # Its address moves a short kernel's time by 0.1 us. The allocator gives all providers the same.
        allocate = partial(_allocate, layouts, operator.case.device)
        calls["kernel"] = lambda: operator.kernel(cell.tuning, allocate())(*inputs)
        with home():
            spans += map(span_of, tensors_in(calls["kernel"]()))
    restore = bench.restore if bench.writable else None
    if "compile" in calls:
        # Inductor binds each variant to the default stream, where no graph can capture it.
        timing = replace(cell.timing, timer=cell.timing.timer.replace("cuda_graph", "do_bench"), budget_s=0)
        tune(calls["compile"], partial(time_alone, device, spans=spans, timing=timing))
    rows, more = time_providers(device, calls, spans, cell.timing, restore, session.own_processes, home)
    rows = [row | {"host_us": host_us.get(row["provider"])} for row in with_the_faster_copy(rows)]
    return rows, notes + more


def _host_times(session: Session, calls: dict[str, Call], restore: Callable[[], None]) -> dict[str, float]:
    # The baselines do not depend on the tuning, so theirs are taken once per case.
    untimed = {name: call for name, call in calls.items() if name == "kernel" or name not in session.host_us}
    session.host_us |= host_times_us(session.device, untimed, restore)
    return session.host_us


def _allocate(layouts: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    return [torch.empty_like(each, device=device) for each in layouts]


def bare_kernel(
    operator: Operator, cell: Cell, inputs: Inputs
) -> tuple[Callable[[], Any], list[torch.Tensor]]:
    """The kernel as a call without guards, and tensors like its results."""
    results = tensors_in(operator.reference(*copy_of(inputs)))
    out = _allocate(output_layouts(inputs, results), operator.case.device)
    return partial(operator.kernel(cell.tuning, out if operator.file.takes_out else None), *inputs), results


def measure_host_times(session: Session, cell: Cell, report: Report) -> None:
    """For a cell that a profiled process has checked and timed: reports `host_us` per provider."""
    session.turn_to(cell)
    operator = open_operator(cell)
    with operator.file.running(operator.case):
        inputs = draw(operator, cell.seed)
        kernel, results = bare_kernel(operator, cell, inputs)
        writable = tensors_in([inputs[index] for index in operator.in_place(inputs)])
        originals = copy_of(writable)

        def restore() -> None:
            for tensor, original in zip(writable, originals, strict=True):
                tensor.copy_(original)

        kernel()
        calls = {"kernel": kernel}
        if not session.host_us:
            calls |= baselines(operator, session.case_key, inputs)[0]
            moved = work(operator, inputs, results)["bytes"]
            calls["copy"] = copies(moved, inputs, operator.case.device)["copy"]
        report(host_us=_host_times(session, calls, restore))

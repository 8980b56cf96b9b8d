"""One cell from start to end: check, time, check again."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from kernelgrid.backend.device import Device
from kernelgrid.backend.tensors import Inputs, tensors_in
from kernelgrid.checking.driver import Progress, check_baselines, check_kernel
from kernelgrid.checking.guarded_runner import GuardedRunner
from kernelgrid.checking.trial import Trial, prepare_trial
from kernelgrid.contract.failures import FileError, own_memory, sizes_of_our_choice, unsuitable_for
from kernelgrid.contract.operation import FileOperation
from kernelgrid.runner.builds import watch_builds
from kernelgrid.runner.messages import Report
from kernelgrid.runner.session import Session, attempt
from kernelgrid.runner.times import time_cell
from kernelgrid.store.enums import Stage
from kernelgrid.store.spec import CaseSpec, Cell
from kernelgrid.timing.arena import arena_of

# A trial of more bytes than this, or than this share of the memory, holds its truth only during a check.
_MOST_KEPT_BYTES, _MOST_KEPT_SHARE = 5 << 29, 1 / 16
# The tensors of a larger trial may lie in still larger blocks of the allocator, and keep those alive.
_LARGE_BYTES = 1 << 29


def measure_cell(session: Session, cell: Cell, report: Report) -> None:
    """Reports the kernel row's fields, with each provider's row under `times`."""
    arena_of(session.device).reset()
    attempt(_check_and_time, session, cell, partial(_skip_refusal, report) if cell.case.shrunken else report)
    session.device.release_surplus()
    # The next cell would get other pages, and only a new process gives these back.
    session.tainted = session.tainted or arena_of(session.device).is_occupied()


def _skip_refusal(report: Report, **fields: Any) -> None:
    report(**fields | ({"outcome": "skipped"} if fields.get("outcome") == "refused" else {}))


def _check_and_time(session: Session, cell: Cell, operation: FileOperation, progress: Progress) -> None:
    device = session.device
    first, fresh = trials_of(session, cell, operation, progress.enter)
    held = sum(each.untyped_storage().nbytes() for each in tensors_in(first.inputs) + first.results)
    runner = GuardedRunner(operation, cell.tuning, arena_of(device).pool_for(held))

    def time_it() -> None:
        first_call.close()
        _put_away(device, first)
        progress.enter(Stage.TIMING)
        times, notes, lost = time_cell(session, cell, operation, runner, first.results)
        progress.note(*notes)
        progress.record(times=times, lost_baselines=",".join(lost))
        runner.check_bands()
        if session.disputes is None:
            progress.enter(Stage.PEERS)
            session.disputes = check_baselines(first, cell.timing.baselines, lost)
            _put_away(device, first)
        progress.note(*session.disputes.notes)
        progress.record(disputed_baselines=",".join(session.disputes.baselines))

    # A kernel that runs out of memory beside large trials might have had enough alone.
    crowded = first.nbytes + fresh.nbytes > _MOST_KEPT_SHARE * device.total_bytes()
    with own_memory("the kernel beside its truth") if crowded else nullcontext(), ExitStack() as first_call:
        first_call.enter_context(watch_builds(device.code_format, progress.record))
        first_call.enter_context(sizes_of_our_choice() if cell.case.shrunken else nullcontext())
        check_kernel(runner, first, progress, fresh=fresh, meanwhile=time_it)
        _put_away(device, fresh)


def trials_of(
    session: Session, cell: Cell, operation: FileOperation, enter: Callable[[Stage], None]
) -> list[Trial]:
    """The values for the first check, and fresh ones for the check after timing."""
    session.turn_to(cell)
    if session.trials and session.trials[0].reference.operation.weights != operation.weights:
        session.trials.clear()  # another variant's, for which the reference had other constants
    for seed in range(cell.seed + len(session.trials), cell.seed + 2):
        # A shrunken case has sizes that the file's author did not choose.
        enter(Stage.INPUTS)
        with unsuitable_for("inputs()") if cell.case.shrunken else own_memory("the inputs"):
            inputs = operation.draw(seed)
        _require_strides(cell.case, inputs)
        enter(Stage.REFERENCE)
        with unsuitable_for("the reference") if cell.case.shrunken else nullcontext():
            session.trials.append(trial := prepare_trial(operation, inputs))
        _put_away(session.device, trial)
        _compact(session.device, trial)
    return session.trials


def _put_away(device: Device, trial: Trial) -> None:
    if trial.nbytes > min(_MOST_KEPT_BYTES, _MOST_KEPT_SHARE * device.total_bytes()):
        trial.forget()
        device.release_memory()


def _compact(device: Device, trial: Trial) -> None:
    """Moves what is kept into blocks of its own size."""
    if device.type != "cpu" and trial.nbytes > _LARGE_BYTES:
        device.release_memory()
        with own_memory("the truth"):
            trial.move()
        device.release_memory()


def _require_strides(case: CaseSpec, inputs: Inputs) -> None:
    """Otherwise a contiguous result would be labelled as a strided one."""
    if (
        case.strides
        and 0 not in case.shape
        and all(each.stride() != case.strides for each in tensors_in(inputs))
    ):
        raise FileError(f"the config asks for strides {case.strides}, and inputs() ignores case.strides")

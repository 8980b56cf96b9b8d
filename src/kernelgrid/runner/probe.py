"""One probe of a study: it draws the inputs that the probe starts from, and times nothing."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kernelgrid.backend.tensors import Inputs, tensors_in
from kernelgrid.checking.driver import Progress
from kernelgrid.checking.guarded_runner import GuardedRunner
from kernelgrid.checking.probes import names
from kernelgrid.checking.probes.given import check_probe
from kernelgrid.checking.probes.histories import check_case_after_case, check_replay
from kernelgrid.checking.probes.sizes import note_new_builds
from kernelgrid.checking.probes.steps import require_modest_truth, suitable_trial
from kernelgrid.checking.probes.wide import check_wide
from kernelgrid.checking.trial import Trial
from kernelgrid.contract.failures import (
    Unsuitable,
    sizes_of_our_choice,
    unsuitable_for,
)
from kernelgrid.contract.operation import FileOperation
from kernelgrid.planning.probes import BEYOND_INT32, LONG_AXIS, POSITIONS, WIDE, history_cases, shrunk
from kernelgrid.runner.builds import watch_builds
from kernelgrid.runner.messages import Report
from kernelgrid.runner.session import Session, attempt, open_operation
from kernelgrid.store.enums import Stage
from kernelgrid.store.spec import CaseSpec, Cell, label, to_json
from kernelgrid.timing.graphs import Graphs, NotCapturable


def probe_cell(session: Session, cell: Cell, report: Report) -> None:
    """Reports the fields of the probe's row."""
    session.turn_to(cell)
    steps = {WIDE: _check_wide, names.GRAPH_REPLAY: _check_graph}
    steps |= dict.fromkeys([names.CASE_AFTER_CASE, names.NEW_SIZES], _check_cases)
    attempt(steps.get(cell.case.edge, _check), session, cell, report)


def _check(session: Session, cell: Cell, operation: FileOperation, progress: Progress) -> None:
    def on(operation: FileOperation) -> None:
        progress.enter(Stage.REFERENCE)
        inputs = _drawn(operation, cell)
        if cell.case.edge.endswith(LONG_AXIS):
            require_modest_truth(operation, inputs)
        check_probe(cell.case.edge, operation, inputs, cell.tuning, progress)

    shape, lenient = cell.case.shape, cell.case.dim_names or cell.case.edge.startswith(POSITIONS)
    with (
        watch_builds(session.device.code_format, progress.record),
        sizes_of_our_choice() if lenient else nullcontext(),
    ):
        try:
            on(operation)
        except Unsuitable as refusal:
            # A file that pairs its columns up takes no odd width, but the doubled one is as ragged.
            if not shape or shape[-1] % 2 == 0 or cell.case.dim_names or progress.stage != Stage.REFERENCE:
                raise
            doubled = (*shape[:-1], 2 * shape[-1])
            progress.note(f"tried on {label(doubled)}, because {refusal}")
            on(_reshaped(operation, cell, doubled))


def _drawn(operation: FileOperation, cell: Cell) -> Inputs:
    with unsuitable_for("inputs()"):
        return operation.draw(cell.seed)


def _reshaped(operation: FileOperation, cell: Cell, shape: tuple[int, ...]) -> FileOperation:
    return _for_case(operation, cell, replace(cell.case, shape=shape))


def _for_case(operation: FileOperation, cell: Cell, case: CaseSpec) -> FileOperation:
    return open_operation(replace(cell, case=case), operation.wording)


def _trial(operation: FileOperation, cell: Cell, case: CaseSpec, progress: Progress) -> Trial:
    progress.enter(Stage.REFERENCE)
    progress.record(tolerance_json=to_json(operation.declared("TOLERANCE", {})))
    own = _for_case(operation, cell, case)
    return suitable_trial(own, _drawn(own, cell))


def _check_cases(session: Session, cell: Cell, operation: FileOperation, progress: Progress) -> None:
    trials = {}
    for case in history_cases(cell):
        with suppress(Unsuitable) if cell.case.edge == names.CASE_AFTER_CASE else nullcontext():
            trials[case.label] = _trial(operation, cell, case, progress)
    if len(trials) < 2:
        raise Unsuitable("inputs() and the reference take no two small cases")
    if cell.case.edge == names.CASE_AFTER_CASE:
        check_case_after_case(trials, cell.tuning, progress)
    else:
        note_new_builds(list(trials.values()), cell.tuning, progress)


def _check_graph(session: Session, cell: Cell, operation: FileOperation, progress: Progress) -> None:
    if session.device.type != "cuda":
        raise Unsuitable("needs a GPU with CUDA graphs")

    def call(case: CaseSpec) -> Any:
        larger = _for_case(operation, cell, case)
        with unsuitable_for("the reference"):
            kernel = larger.bind(_drawn(larger, cell), cell.tuning)
        return kernel()

    session.tainted = True  # a capture may break off, or the kernel may have written anywhere
    graphs, (small, *larger) = Graphs(session.device), history_cases(cell)
    # All on one stream, because the allocator hands a freed block only to the stream that it came from.
    with session.device.api.stream(graphs.stream), sizes_of_our_choice():
        trial = _trial(operation, cell, small, progress)
        runner = GuardedRunner(trial.reference.operation, cell.tuning)
        calls = [partial(call, case) for case in larger]
        try:
            check_replay(runner, trial, calls, partial(graphs.capture, count=1), progress)
        except NotCapturable as error:
            raise Unsuitable(f"a CUDA graph cannot capture the kernel: {error}") from error


def _check_wide(session: Session, cell: Cell, operation: FileOperation, progress: Progress) -> None:
    first, *rest = cell.case.shape
    if cell.case.dim_names:
        progress.enter(Stage.REFERENCE)
        few, many = first, first * _growth(operation, cell)
        progress.note(f"tried with {cell.case.dim_names[0]}={many}")
    else:
        few, many = max(shrunk(cell.case.shape)[0], 1), first
    with sizes_of_our_choice() if cell.case.dim_names else nullcontext():
        check_wide(
            lambda size: _reshaped(operation, cell, (size, *rest)), few, many, cell, session.device, progress
        )
    progress.add_checks([])


def _growth(operation: FileOperation, cell: Cell) -> int:
    """The factor on the first named size that takes one input past 2**31 elements."""
    first, *rest = operation.case.shape
    with unsuitable_for("inputs()"):
        once, twice = (
            tensors_in(_reshaped(operation, cell, (n * first, *rest)).draw(cell.seed)) for n in (1, 2)
        )
    growing = [a.numel() for a, b in zip(once, twice, strict=False) if b.numel() == 2 * a.numel() > 0]
    if not growing:
        raise Unsuitable("no input grows in step with the first size")
    return -(-BEYOND_INT32 // max(growing))

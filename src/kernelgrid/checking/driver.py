"""The one driver of a check, behind studies, probes, searches, the command and the Python API.

It reports the fields of a `schema.CELL` row as they become known, and `verdicts.assess` judges that row.
"""

import math
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelgrid.backend.tensors import copy_of, with_own_generators
from kernelgrid.checking.bias import check_bias
from kernelgrid.checking.guarded_runner import FIRST_FILL, GuardedRunner, compared, outputs_of
from kernelgrid.checking.relaunch import check_again
from kernelgrid.checking.stale_results import (
    call_with_a_part_changed,
    check_inputs_in_turn,
    check_other_integers,
    require_new_results,
)
from kernelgrid.checking.trial import Trial
from kernelgrid.checking.verdicts import Row, assess
from kernelgrid.compat.bare_pointers import accept_bare_pointers
from kernelgrid.contract.failures import KernelFault, Unsuitable, UsageError, classify
from kernelgrid.paths import LIBRARY
from kernelgrid.store.enums import CallKind, Stage
from kernelgrid.store.spec import digest, to_json

_NOT_THE_USERS = (f"{LIBRARY}/", f"{Path(traceback.__file__).parent}/", "<frozen")
# A pass starts only if this many times its expected time is left.
_TIME_MARGIN = 1.5
_LATER_CALLS, _TURN_CALLS, _BIAS_CALLS = 3, 16, 24  # of the kernel, in the interpreter


class Refusal(Exception):
    """The kernel has raised where that is an answer, and no failure."""


@dataclass
class Progress:
    """A check's row so far. `report` hears of each change, so that a crash loses nothing."""

    report: Callable[..., None] = lambda **_: None
    row: Row = field(default_factory=lambda: {"checks": []})
    stage: Stage = Stage.STARTING
    notes: list[str] = field(default_factory=list)
    deadline: float = math.inf  # when the check would time out, by time.monotonic

    def has_time_for(self, seconds: float) -> bool:
        return time.monotonic() + _TIME_MARGIN * seconds < self.deadline

    def enter(self, stage: Stage) -> None:
        self.stage = stage
        self.report(stage=stage)

    def record(self, **columns: Any) -> None:
        self.row |= columns
        self.report(**columns)

    def add_checks(self, checks: list[Row]) -> None:
        self.record(checks=self.row["checks"] + checks)

    def note(self, *sentences: str) -> None:
        self.notes = list(dict.fromkeys(filter(None, [*self.notes, *sentences])))
        self.record(notes="; ".join(self.notes))

    def attempt(
        self,
        steps: Callable[[], None],
        device: str,
        dtype: str,
        failed: Callable[[BaseException], None] = lambda _: None,
    ) -> None:
        """Runs the steps of a check, and records how they ended as the row's `outcome` and `reason`."""
        try:
            if device == "cpu":
                _require_interpreter(dtype)
            steps()
            self.record(outcome="measured", reason="")
        except Refusal as refusal:
            self.record(outcome="refused", reason=str(refusal))
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [each for each in frames if _is_the_users(each.filename)]
            outcome, reason = classify(error, self.stage, {each.filename for each in own})
            places = [(each.filename, each.lineno) for each in (*own[-1:], frames[-1])]
            self.record(outcome=outcome, reason=reason, raised=[type(error).__name__, *places])
            if isinstance(error, UsageError):
                self.record(misused_key=error.key)
            failed(error)


def _is_the_users(file: str) -> bool:
    is_bundled = file.startswith(f"{LIBRARY}/workflow/")
    return is_bundled or not ("-packages/" in file or file.startswith(_NOT_THE_USERS))


def _require_interpreter(dtype: str) -> None:
    from kernelgrid.interpreter.repairs import unusable  # a GPU run must not depend on these patches

    if reason := unusable(dtype):
        raise Unsuitable(reason)
    accept_bare_pointers()


def check_kernel(
    runner: GuardedRunner,
    trial: Trial,
    progress: Progress,
    *,
    fresh: Trial | None = None,
    meanwhile: Callable[[], None] = lambda: None,
    patient: bool = True,
) -> None:
    """A first call, then `meanwhile`, then many more calls. Raises what the kernel does, or a KernelFault.

    The later calls get the values of `fresh`, if the caller can draw any. A `patient` check spends up to
    half a second on finding a rare race. In the interpreter, what would time out is left out with a note.
    """

    def affords(calls: int, what: str) -> bool:
        is_slow = runner.operation.device.type == "cpu" and not progress.has_time_for(calls * runner.call_s)
        if is_slow:
            left_out.append(what)
        return not is_slow

    left_out: list[str] = []
    first_bits = check_first_call(runner, trial, progress)
    if affords(1 + _LATER_CALLS, "timing"):  # the first to go, since the interpreter's time says little
        meanwhile()
    progress.enter(Stage.LATER_CHECK)
    if assess(progress.row) and affords(_TURN_CALLS + _LATER_CALLS, "a change of each input"):
        progress.add_checks(check_inputs_in_turn(runner, trial, first_bits, fresh or trial))
    if affords(_LATER_CALLS, "the later calls"):
        _check_later_calls(runner, trial, first_bits, fresh, progress, patient)
    if fresh and assess(progress.row) and affords(_LATER_CALLS, "a change of the integers"):
        progress.add_checks(check_other_integers(runner, trial, fresh))
    if assess(progress.row) and affords(_BIAS_CALLS, "further draws for a bias"):
        progress.add_checks(check_bias(runner, fresh or trial, progress.row))
    if left_out:
        progress.note(f"left out, because the interpreter would exceed timeout_s: {', '.join(left_out)}")


def _check_later_calls(
    runner: GuardedRunner,
    first: Trial,
    first_bits: list[str],
    fresh: Trial | None,
    progress: Progress,
    patient: bool,
) -> None:
    """They follow a call on values that differ only in a part, so a kernel that reuses work is wrong."""
    trial, kind = (first, CallKind.AGAIN) if fresh is None else (fresh, CallKind.FRESH)
    earlier_bits = []
    if assess(progress.row):  # or the first check says more than this would
        if fresh is None:
            require_new_results(runner, trial, first_bits, progress.row)
        earlier_bits = call_with_a_part_changed(runner, trial)
    checks, repeatable, launches = check_again(runner, trial, kind, patient)
    for index, check in enumerate(checks):
        is_stale = check["bits"] in earlier_bits and not (check["unwritten"] or check["nonfinite_mismatches"])
        if is_stale and assess(progress.row | {"checks": [check]}).status == "wrong":
            checks[index] = check | {"output": f"{check['output']}, unchanged since a call on other values,"}
    progress.add_checks(checks)
    progress.record(repeatable=repeatable, launches=launches)


def check_first_call(runner: GuardedRunner, trial: Trial, progress: Progress, label: str = "") -> list[str]:
    """One checked call, as most probes make it. Returns the fingerprint of each output.

    `label` follows the name of each output in a reason.
    """
    progress.record(tolerance_json=to_json(runner.operation.declared("TOLERANCE", {})))
    progress.note(*trial.notes)
    progress.enter(Stage.FIRST_CHECK)
    try:
        if runner.operation.device.type == "cpu":
            checks = _simulated(runner, trial, progress)
        else:
            checks = compared(runner.call(trial, FIRST_FILL), trial, CallKind.FIRST)
    except KernelFault as fault:
        fault.args = (f"{fault}{label}",)
        raise
    progress.add_checks([each | {"output": each["output"] + label} for each in checks])
    bits = [each["bits"] for each in checks[: len(trial.expected)]]
    progress.record(output_bits=digest(bits))
    return bits


def _simulated(runner: GuardedRunner, trial: Trial, progress: Progress) -> list[Row]:
    """In the interpreter, with what only a GPU would show, and once for each autotune config."""
    from kernelgrid.interpreter.simulation import watching

    with watching() as seen:
        runner.call(trial, FIRST_FILL)
    checks = compared(runner.outputs, trial, CallKind.FIRST)
    progress.note(*seen.notes)
    for config in range(1, seen.configs):
        if not progress.has_time_for(runner.call_s):
            progress.note(f"only {config} autotune configs were checked within timeout_s")
            break
        with watching(config) as again:
            runner.call(trial, FIRST_FILL)
        checks += compared(runner.outputs, trial, CallKind.CONFIG, "; ".join(again.chosen))
    return checks


@dataclass
class Disputes:
    """What the check of the baselines has found."""

    baselines: list[str] = field(default_factory=list)  # those that disagree with the reference
    notes: list[str] = field(default_factory=list)


def check_baselines(trial: Trial, wanted: Collection[str], lost: Collection[str]) -> Disputes:
    """Whether the file's `baseline` and its peers are right themselves. The `lost` ones are left out."""
    operation, functions, found = trial.reference.operation, {}, Disputes()
    if operation.declared("baseline") and "eager" in wanted:
        functions["eager"] = operation.baseline
    if not functions and not ("peers" in wanted and operation.declared("peers")):
        return found
    inputs = copy_of(trial.inputs)
    with suppress(Exception):
        functions |= operation.peers(inputs) if "peers" in wanted else {}
    for name in (each for each in functions if each not in lost):
        said = "the baseline" if name == "eager" else name
        try:
            for own, original in zip(*map(operation.writable, (inputs, trial.inputs)), strict=True):
                own.copy_(original)
            result = operation.as_called(functions[name])(*with_own_generators(inputs))
            checks = compared(outputs_of(result, inputs, trial), trial, CallKind.FIRST)
            if (verdict := assess({"checks": checks})).status == "wrong":
                found.baselines.append(name)
                found.notes.append(f"{said} disagrees with the reference: {verdict.summary}")
        except KernelFault:
            found.notes.append(f"{said} is unchecked, because its result has another form")
        except Exception:
            continue
    return found

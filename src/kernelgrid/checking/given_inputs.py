"""A cell's checks, on the one set of values that a caller has given."""

import json
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kernelgrid.checking.guarded_call import Bench
from kernelgrid.checking.preparation import prepare_trial
from kernelgrid.checking.reference import Reference
from kernelgrid.checking.relaunch import check_again
from kernelgrid.checking.trial import Trial
from kernelgrid.checking.verdicts import Row, Verdict, assess
from kernelgrid.compat import interpreter
from kernelgrid.contract.operation import Operation
from kernelgrid.failures import KernelFault, classify
from kernelgrid.tensors import (
    Inputs,
    copy_of,
    dtype_name,
    fingerprint,
    flat,
    floats_in,
    map_tensors,
)

_NOT_OWN = (f"{Path(__file__).parents[1]}/", f"{Path(traceback.__file__).parent}/")  # ours, and Python's own


def check_given(
    operation: Operation, inputs: Inputs, tuning: Mapping[str, Any], trials: list[Trial] | None = None
) -> Verdict:
    """`trials` keeps the truth for further kernels with the same reference and inputs."""
    floats = [each.dtype for each in floats_in(inputs)]
    dtype = dtype_name(max(floats, key=lambda each: torch.finfo(each).eps, default=torch.float32))
    if operation.device.type == "cpu" and (reason := interpreter.unusable(dtype)):
        return Verdict("skipped", reason)
    row: Row = {"dtype": dtype, "tolerance_json": json.dumps(operation.declared("TOLERANCE", {}))}
    trials, stage = [] if trials is None else trials, "the reference"
    synchronize = torch.get_device_module(operation.device).synchronize
    bench = Bench(operation, dict(tuning))
    try:
        if not trials:
            trials.append(prepare_trial(operation, operation.with_upstream(inputs)))
        stage = "the first check"
        checks = bench.check(trials[0], "first", synchronize)
        stage = "a later call"
        if assess(row | {"checks": checks}):  # or the values say more than this would
            _require_no_memory(bench, trials[0], synchronize)
        later, repeats = check_again(bench, trials[0], synchronize)
    except (Exception, SystemExit) as error:
        return failed(error, stage)
    later = [each | {"stage": "again"} if each["stage"] == "repeat" else each for each in later]
    verdict = assess(row | {"checks": checks + later}, wording=operation.wording)
    return replace(verdict, notes="; ".join(trials[0].notes + bench.notes), repeatable=repeats["repeatable"])


def failed(error: BaseException, stage: str) -> Verdict:
    """The verdict for what a call has raised."""
    files = {each.filename for each in traceback.extract_tb(error.__traceback__)}
    own = [each for each in files if "-packages/" not in each and not each.startswith(_NOT_OWN)]
    outcome, reason = classify(error, stage, own)
    return assess({"outcome": outcome, "reason": reason})


def _require_no_memory(bench: Bench, trial: Trial, synchronize: Any) -> None:
    """Other values might not be valid for the kernel, so all that is asked is that its result changes."""

    def other(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.numel() < 2 or 0 in tensor.stride():
            return tensor
        return tensor.copy_((0.75 * tensor.float()).flatten().roll(1).view(tensor.shape))

    before, changed = fingerprint(bench.outputs), map_tensors(other, copy_of(trial.inputs))
    remembers = False
    with suppress(Exception):
        if fingerprint(bench.call(trial, "repeat", synchronize, changed)) == before:
            theirs = Reference(trial.reference.operation, changed).eager()
            pairs = (
                (flat(theirs[each.position]).double(), each.targets[0].truth.double())
                for each in trial.expected
            )
            remembers = any((new - old).norm() > old.norm() / 8 for new, old in pairs)
    if remembers:
        raise KernelFault("gave the same result for other values, where the reference does not")

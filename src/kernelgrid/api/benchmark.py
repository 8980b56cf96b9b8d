"""`kernelgrid.bench`: several kernels are checked on the caller's inputs, and those that pass are timed."""

from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from typing import Any

import pandas as pd
import torch

from kernelgrid.analysis.called import called_speedup, host_advice
from kernelgrid.api.calls import GivenCall, set_apart
from kernelgrid.backend.device import open_device
from kernelgrid.backend.tensors import Inputs, copy_of, restorer
from kernelgrid.checking.driver import Progress
from kernelgrid.checking.trial import Trial
from kernelgrid.checking.verdicts import Row, Verdict
from kernelgrid.contract.operation import BoundKernel
from kernelgrid.contract.weights import WeightMatch, match_weights
from kernelgrid.store.enums import Stage
from kernelgrid.timing.providers import time_calls
from kernelgrid.timing.timers import Call

_UNCHECKED = Verdict("skipped", "not checked, because no reference was given")
_BASELINE = "the baseline"


def compare_variants(call: GivenCall) -> tuple[list[Row], list[str]]:
    """A row for each variant, and notes on the whole."""
    with set_apart(call):
        verdicts, kernels = _checked(call)
        times, notes = _timed(call, kernels)
    rows, baseline_us = [], times.get(_BASELINE, {}).get("time_us")
    for name, verdict in verdicts.items():
        row: Row = (
            times.get(_provider(name), {}) | vars(verdict) | {"variant": name, "baseline_us": baseline_us}
        )
        if verdict and baseline_us and row.get("time_us"):
            speedup, called = baseline_us / row["time_us"], called_speedup(row, times[_BASELINE])
            row |= {"speedup": speedup, "called_speedup": called}
            if advice := host_advice(speedup, called):
                notes.append(f"{name}: {advice}")
        rows.append(row)
    return rows, notes


def _provider(name: str) -> str:
    return f"variant {name!r}"


def _checked(call: GivenCall) -> tuple[dict[str, Verdict], dict[str, BoundKernel]]:
    """The verdicts, and the kernels that may be timed, bound to one copy of the inputs."""
    trials, unchecked = list[Trial](), call.declared["reference"] is None
    verdicts = {
        name: _UNCHECKED if unchecked else call.verdict(each, trials) for name, each in call.kernels.items()
    }
    timed = [name for name in verdicts if unchecked or (verdicts[name] and not call.interpreted)]
    matches, bound = _for_timing(call, timed), dict[str, BoundKernel]()
    inputs: Inputs = ()

    def bind(name: str, progress: Progress) -> None:
        nonlocal inputs
        progress.enter(Stage.UNCHECKED_CALL)
        operation = call.operation(call.kernels[name], matches[name])
        inputs = inputs or copy_of(operation.gather(call.arguments, call.keywords))
        if unchecked:  # nothing has called it yet
            operation.bind(copy_of(inputs), call.tuning)()
            torch.get_device_module(call.device).synchronize()
        bound[_provider(name)] = operation.bind(inputs, call.tuning)

    for name in timed:
        if not (binding := call.attempt(partial(bind, name))):
            verdicts[name] = binding
    return verdicts, bound


def _for_timing(call: GivenCall, names: list[str]) -> dict[str, WeightMatch]:
    """Each module is called as it is, but for the parameters whose gradients all of them compute."""
    if not call.backward or not names:
        return dict.fromkeys(names, WeightMatch())
    # Without a reference, the inputs come from the first variant.
    first = call.kernels[names[0]] if call.declared["reference"] is None else call.declared["reference"]
    matches = {name: match_weights(first, call.kernels[name]) for name in names}
    shared = [
        each
        for each in matches[names[0]].parameters
        if all(each in own.parameters for own in matches.values())
    ]
    return {
        name: WeightMatch({each: own.parameters[each] for each in shared}, theirs=own.theirs)
        for name, own in matches.items()
    }


def _timed(call: GivenCall, kernels: dict[str, BoundKernel]) -> tuple[dict[str, Row], list[str]]:
    if call.interpreted:
        return {}, ["Nothing was timed: the interpreter's times say nothing of a GPU."]
    if not kernels:
        return {}, []
    device = open_device(call.device.type)
    if not device.is_alive():
        return {}, ["Nothing was timed: a variant has left the GPU unusable for this process."]
    calls: dict[str, Call] = dict(kernels)
    operation, inputs = next((each.operation, each.inputs) for each in kernels.values())
    if any(operation.declared(name) is not None for name in ("reference", "baseline")):
        calls[_BASELINE] = partial(operation.as_called(operation.baseline), *inputs)
    restorers = [*operation.host_restorers(inputs), *filter(None, [restorer(operation.writable(inputs))])]

    def restore() -> None:
        for each in restorers:
            each()

    rows, notes = time_calls(device, calls, inputs, restore if restorers else None)
    return {row["provider"]: row for row in rows}, notes


_TIMES = ["time_us", "speedup", "called_speedup", "baseline_us"]
_NUMBERS = [*_TIMES, "time_low_us", "time_high_us", "host_us", "peak_bytes"]
_TEXTS = ["precision", "timer", "flags", "reason", "notes"]
_COLUMNS = ["variant", "status", *_NUMBERS, *_TEXTS]
_SHOWN = ["variant", "status", "precision", *_TIMES, "flags"]


class BenchTable(pd.DataFrame):
    """Shows its main columns, and each reason in full. A frame that is derived from it is a plain one."""

    def __repr__(self) -> str:
        if list(self.columns) != _COLUMNS:
            return super().__repr__()
        table = self._main().to_string(index=False, na_rep="", float_format="{:.2f}".format)
        return "\n".join([*map(str.rstrip, table.splitlines()), *self._remarks()])

    def _repr_html_(self) -> str | None:
        if list(self.columns) != _COLUMNS:
            return super()._repr_html_()
        table = self._main().to_html(index=False, na_rep="", float_format="{:.2f}".format, border=0)
        return table + "".join(f"<p>{escape(each)}</p>" for each in self._remarks())

    def _main(self) -> pd.DataFrame:
        return self[[name for name in _SHOWN if (self[name].notna() & self[name].ne("")).any()]]

    def _remarks(self) -> list[str]:
        texts = zip(self["variant"], self["reason"], self["notes"], strict=True)
        remarks = [f"{name}: {each}" for name, *both in texts for each in both if each]
        return remarks + self.attrs.get("notes", [])


def bench_table(rows: Sequence[Mapping[str, Any]], notes: list[str]) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_NUMBERS, float))
    table = BenchTable(frame.assign(**{name: [row.get(name) or "" for row in rows] for name in _TEXTS}))
    table.attrs["notes"] = notes
    return table

"""The measuring process of a search: it keeps every case's inputs, and times many calls in one trace."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from kernelgrid.checking.preparation import prepare_trial
from kernelgrid.checking.trial import Trial
from kernelgrid.compat.triton_compile import Builds, Deferred
from kernelgrid.contract.operator import Operator
from kernelgrid.device import Device
from kernelgrid.failures import FileError, describe
from kernelgrid.planning.searches import MODEL
from kernelgrid.planning.space import Tuning
from kernelgrid.runner.session import draw, open_operator, running
from kernelgrid.runner.times import bare_kernel
from kernelgrid.spec import Cell
from kernelgrid.tensors import Inputs, restorer, tensors_in
from kernelgrid.timing.flush import Flush
from kernelgrid.timing.timers import TIMERS, Call, Samples
from kernelgrid.timing.tracing import TimerFailed

Pair = tuple[int, Hashable]  # a case's place, and the caller's name for a tuning
# Of the device's memory, for the inputs and again for the truths. What does not fit is made anew each time.
_KEPT_SHARE = 1 / 4


@dataclass(frozen=True)
class Loaded:
    operator: Operator
    inputs: Inputs
    out: list[torch.Tensor] | None
    restore: Call | None


@dataclass
class Rig:
    device: Device
    cells: tuple[Cell, ...]
    kept: dict[int, Loaded] = field(default_factory=dict)
    trials: dict[int, Trial] = field(default_factory=dict)
    flush: Flush | None = None
    builds: Builds = field(default_factory=Builds)  # of the present request, as are the next two
    errors: dict[Pair, str] = field(default_factory=dict)
    cold: set[Pair] = field(default_factory=set)  # their call has loaded a kernel

    @property
    def room_bytes(self) -> float:
        return _KEPT_SHARE * self.device.total_bytes()

    def fill(self) -> None:
        room_bytes = self.room_bytes
        for case in range(len(self.cells)):
            try:
                loaded = self.load(case)
            except Exception:  # each call on this case will say so
                continue
            held = sum(each.untyped_storage().nbytes() for each in tensors_in([loaded.inputs, loaded.out]))
            if (held := held * (1 + bool(loaded.restore))) <= room_bytes:
                self.kept[case], room_bytes = loaded, room_bytes - held

    def load(self, case: int) -> Loaded:
        if case in self.kept:
            return self.kept[case]
        with running(cell := self.cells[case]) as operator:
            inputs = draw(operator, cell.seed)
            out = bare_kernel(operator, cell, inputs)[1]
        return Loaded(operator, inputs, out, restorer(operator.writable(inputs)))

    def trial(self, case: int, operator: Operator) -> Trial:
        if case not in self.trials:
            while sum(each.nbytes for each in self.trials.values()) > self.room_bytes:
                self.trials.popitem()
            self.trials[case] = prepare_trial(operator, draw(operator, self.cells[case].seed))
        return self.trials[case]

    def call_each(self, tunings: Mapping[Pair, Tuning]) -> None:
        """Untimed, to load the kernels or to learn which builds they need."""
        for calls, restore in self._groups(tunings):
            for call in calls.values():
                if restore:
                    restore()
                call()
        self.device.synchronize()

    def sample(self, tunings: Mapping[Pair, Tuning], count: int, rounds: int = 1) -> dict[Pair, list[float]]:
        """Microseconds for each call, of the pairs that neither fail nor wait for a build."""
        samples: dict[Pair, list[float]] = {}
        for calls, restore in self._groups(tunings):
            named = {str(place): call for place, call in enumerate(calls.values())}
            if self.device.timers:
                found = self._timed(named, restore, [(name, count) for name in named] * rounds)
            else:
                found = self._modelled(named, restore, [(pair[0], tunings[pair]) for pair in calls])
            samples |= {pair: found[name] for name, pair in zip(named, calls, strict=True)}
        for pair in (pair for pair, values in samples.items() if not values and not self.builds.wanted):
            self.errors.setdefault(pair, "it gave the device no work")
        return {pair: values for pair, values in samples.items() if values and pair not in self.errors}

    def _timed(
        self, calls: dict[str, Call], restore: Call | None, schedule: list[tuple[str, int]]
    ) -> Samples:
        assert self.flush
        failures = []
        for kind in sorted(self.device.timers, key=lambda each: each != self.cells[0].timing.timer):
            try:
                if kind != "cupti":  # only a trace is blind to the time that loading takes
                    for call in calls.values():
                        call()
                return TIMERS[kind](self.device, calls, self.flush, restore).sample(schedule)
            except TimerFailed as failure:
                failures.append(f"{kind} failed: {failure}")
                if self.builds.wanted:
                    return {name: [] for name in calls}
        raise TimerFailed("; ".join(failures))

    def _modelled(
        self, calls: dict[str, Call], restore: Call | None, what: list[tuple[int, Tuning]]
    ) -> Samples:
        """The kernel runs all the same, so that its failures show."""
        samples = {}
        for (name, call), (case, tuning) in zip(calls.items(), what, strict=True):
            if restore:
                restore()
            call()
            operator = open_operator(self.cells[case])
            samples[name] = [float(operator.file.optional(MODEL)(operator.case, tuning))]
        return samples

    def _groups(self, tunings: Mapping[Pair, Tuning]) -> Iterator[tuple[dict[Pair, Call], Call | None]]:
        """The calls that can share a trace: all at once, but for cases that are not kept or are in place."""
        by_case: dict[int, list[Pair]] = {}
        for pair in (pair for pair in tunings if pair not in self.errors):
            by_case.setdefault(pair[0], []).append(pair)
        together: dict[Pair, Call] = {}
        for case, pairs in by_case.items():
            try:
                loaded = self.load(case)
            except Exception as error:
                self.errors |= dict.fromkeys(pairs, f"inputs() failed: {describe(error)}")
                continue
            calls = {pair: self._call(pair, loaded, tunings[pair]) for pair in pairs}
            if case in self.kept and not loaded.restore:
                together |= calls
            else:
                yield calls, loaded.restore
        if together:
            yield together, None

    def _call(self, pair: Pair, loaded: Loaded, tuning: Tuning) -> Callable[[], None]:
        operator = loaded.operator
        kernel = operator.kernel(tuning, loaded.out)

        def call() -> None:
            before = self.builds.loaded
            try:
                if pair not in self.errors:
                    with operator.file.running(operator.case):
                        kernel(*loaded.inputs)
            except Deferred:
                pass
            except Exception as error:
                self.errors[pair] = str(error) if isinstance(error, FileError) else describe(error)
            if self.builds.loaded > before:
                self.cold.add(pair)

        return call

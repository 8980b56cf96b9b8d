"""Faults that one call hides: work outside the caller's stream, and rare races.

Both follow a checked call on the same values, and judge only the results whose bits differ from its.
"""

import math
import time
from functools import cache
from operator import is_
from typing import Any

import torch

from kernelgrid.backend.tensors import bits, fingerprint, flat
from kernelgrid.checking.guarded_runner import LATER_FILL, GuardedRunner, compared, outputs_of
from kernelgrid.checking.trial import Trial
from kernelgrid.checking.verdicts import Row
from kernelgrid.compat.torch_dispatch import stall_stream
from kernelgrid.store.enums import CallKind

# A race in 1 launch of 100 then escapes once in 23,000 cells.
_MOST_LAUNCHES = 1000
# Programs mostly race through scratch memory or an input that they update, so such a kernel gets longer.
_SECONDS, _SECONDS_WITH_SCRATCH = 0.008, 0.5
# A CPU call that takes longer is the interpreter's, in which nothing runs at the same time.
_INTERPRETED_S = 2e-3
_BATCH, _BATCH_BYTES, _SNAPSHOT_BYTES = 128, 32 << 20, 256 << 20
_ALIGNMENT = 512
# A busy machine needs a longer stall. A kernel that waits for the device outlasts any, so there are few.
_STALL_FACTORS, _LONGEST_STALL_S, _HEAD_START_S = (1, 8, 64), 0.1, 2e-4


def check_again(
    runner: GuardedRunner, trial: Trial, kind: CallKind, patient: bool
) -> tuple[list[Row], bool, int]:
    """The checks of many more calls, whether all gave identical bits, and how many there were."""
    checks = compared(runner.call(trial, LATER_FILL), trial, kind)
    interpreted, differs = runner.operation.device.type == "cpu" and runner.call_s > _INTERPRETED_S, False
    # A second call on the same values must be right too. Relaunches poison only an `out`.
    if again := interpreted or not runner.operation.takes_out:
        outputs = runner.call(trial, LATER_FILL)
        if differs := [fingerprint([each]) for each in outputs] != [each["bits"] for each in checks]:
            checks += compared(outputs, trial, kind)
    launches = differing = 0
    if not interpreted:
        relauncher = _Relauncher(runner, trial)
        checks += relauncher.on_a_new_stream()
        launches, differing, farthest = _relaunch(relauncher, patient)
        if differing:
            kind = CallKind.RELAUNCH if differing < launches else kind  # wrong every time is no race
            checks += compared(farthest, trial, kind, f"{differing} of {launches} launches")
    return checks, not (differs or differing), launches + 1 + again


def _relaunch(relauncher: "_Relauncher", patient: bool) -> tuple[int, int, list[torch.Tensor]]:
    """How many launches there were, how many differed from the first, and the one that differed most."""
    runner = relauncher.runner
    scratch = runner.writable or len(runner.allocated) > relauncher.trial.returned * (
        not runner.operation.takes_out
    )
    patient = patient and bool(scratch) and runner.operation.device.type != "cpu"
    seconds, start = _SECONDS_WITH_SCRATCH if patient else _SECONDS, time.perf_counter()
    launches, differing, count, most, farthest = 0, 0, relauncher.first_batch, -1.0, list[torch.Tensor]()
    while count > 0:
        if changed := relauncher.differing(count):
            distances = torch.stack([relauncher.distance(each) for each in changed])
            if (distance := distances.max().item()) > most:
                most, farthest = distance, [each.clone() for each in changed[int(distances.argmax())]]
        launches, differing, elapsed = launches + count, differing + len(changed), time.perf_counter() - start
        affordable = int((seconds - elapsed) / elapsed * launches)
        count = min(relauncher.capacity, _MOST_LAUNCHES - launches, affordable)
    return launches, differing, farthest


class _Relauncher:
    def __init__(self, runner: GuardedRunner, trial: Trial) -> None:
        self.runner, self.trial = runner, trial
        self.first = self._comparable(runner.outputs)
        self.nbytes = sum(each.nbytes for each in self.first)
        self.capacity = max(min(_BATCH, _BATCH_BYTES // max(self.nbytes, 1)), 1)
        self.first_batch = min(self.capacity, int(_SECONDS / 4 / max(runner.call_s, 1e-6)) + 1)
        self.memory: list[torch.Tensor] = []
        self.rings = list(map(self._ring, runner.kernel.out or []))
        # Then the rings are the outputs, and a launch costs the host no more than the kernel's own call.
        self.direct = (
            bool(self.rings)
            and all(map(is_, self.first, runner.outputs))
            and not runner.operation.declared("canonical")
        )

    def _ring(self, layout: torch.Tensor) -> torch.Tensor:
        """An `out` for each launch of a batch, so that all of them are compared at once."""
        pitch = -(-layout.nbytes // _ALIGNMENT) * _ALIGNMENT
        memory = torch.empty(self.capacity * pitch, dtype=torch.uint8, device=self.runner.operation.device)
        self.memory.append(memory)
        shape, strides = (self.capacity, *layout.shape), (pitch // layout.itemsize, *layout.stride())
        return memory.view(layout.dtype).as_strided(shape, strides)

    def _comparable(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Without the padding, and apart from the inputs that the next call updates."""
        kept = []
        for output, expected in zip(outputs, self.trial.expected, strict=True):
            if (ignored := expected.targets[0].ignored) is not None and not output.is_complex():
                output = bits(output).masked_fill(ignored.view(output.shape), 0).view(output.dtype)
            kept.append(output.clone() if self.runner.writable else output)
        return kept

    def _outs(self, count: int) -> list[Any]:
        for memory in self.memory:
            memory[: len(memory) // self.capacity * count].fill_(LATER_FILL.poison)
        return list(map(list, zip(*(ring[:count] for ring in self.rings), strict=True))) or [None] * count

    def differing(self, count: int) -> list[list[torch.Tensor]]:
        """Launches `count` times, and returns the results whose bits are not the first's."""
        if not self.direct:
            return self.changed(self.launch(count))
        for out in self._outs(count):
            self.runner.kernel(out)
        return self._differing([self._snapshot(ring[:count]) for ring in self.rings])

    def _snapshot(self, tensor: torch.Tensor) -> torch.Tensor:
        """What differed must be what is judged, although work on another stream may still complete it."""
        if self.nbytes > _SNAPSHOT_BYTES:
            return tensor
        # A copy of booleans would turn their poison into True.
        return bits(tensor).clone().view(torch.bool) if tensor.dtype == torch.bool else tensor.clone()

    def launch(self, count: int) -> list[list[torch.Tensor]]:
        runner, batch = self.runner, []
        for out in self._outs(count):
            runner.restore()
            result = runner.kernel(out)
            if out is None:
                runner.check_own_memory(result)
            batch.append(self._comparable(outputs_of(result, runner.kernel.inputs, self.trial)))
        return batch

    def changed(self, batch: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
        columns = zip(*batch, strict=True)
        return self._differing(
            [torch.stack(each) if each[1:] else self._snapshot(each[0])[None] for each in columns]
        )

    def _differing(self, stacks: list[torch.Tensor]) -> list[list[torch.Tensor]]:
        pairs = zip(map(bits, stacks), map(bits, self.first), strict=True)
        differs = [
            (later != first).reshape(len(later), first.numel()).any(1).tolist() for later, first in pairs
        ]
        launches = (at for at, changes in enumerate(zip(*differs, strict=True)) if any(changes))
        return [[each[at] for each in stacks] for at in launches]

    def distance(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        """Roughly how far a result is from the first, in bounds: only the farthest is judged."""
        most = []
        for got, first, expected in zip(outputs, self.first, self.trial.expected, strict=True):
            if got.numel():
                bound = expected.targets[0].bound
                gap = (flat(got).float() - flat(first).float()).abs_().div_(bound + bound.mean())
                gap.nan_to_num_(math.inf, math.inf).masked_fill_(bits(flat(got)) == bits(flat(first)), 0)
                most.append(gap.max().to(self.runner.operation.device))
        return torch.stack(most).max()

    def on_a_new_stream(self) -> list[Row]:
        """The inputs arrive late on that stream, and the result is read there at once.

        So work on another stream meets blank inputs unless it waits, and is missed unless it is waited for.
        """
        if self.runner.operation.device.type != "cuda":
            return []
        checks, usual_s = list[Row](), 1e-3 + 2 * self.runner.call_s
        for factor in _STALL_FACTORS:
            outputs, in_time = self._after_a_stall(min(factor * usual_s, _LONGEST_STALL_S))
            if self.changed([outputs]):
                checks += compared(outputs, self.trial, CallKind.STREAM)
            if in_time:
                break
        return checks

    def _after_a_stall(self, seconds: float) -> tuple[list[torch.Tensor], bool]:
        """The outputs, and whether other streams had a head start before the stall ended."""
        for buffer in self.runner.originals:
            buffer.body.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := _stream(torch.cuda.current_device())):
            stall_stream(seconds)
            stalled = stream.record_event()
            for buffer, content in self.runner.originals.items():
                buffer.body.copy_(content)
            outputs = list(map(self._snapshot, self.launch(1)[0]))
        # On the device, because a shared one may not have run any of this process's work yet.
        stall_stream(_HEAD_START_S)
        torch.cuda.current_stream().synchronize()
        in_time = not stalled.query()
        torch.cuda.synchronize()
        return outputs, in_time


@cache
def _stream(index: int) -> Any:
    """One for good, because cuBLAS keeps a workspace for each stream.

    torch hands out 32 streams of each priority in turn, so one of a usual priority may be the kernel's too.
    """
    return torch.cuda.Stream(index, priority=-2)

"""What the device ran during some work: from CUPTI itself where possible, else from torch.profiler."""

from collections.abc import Callable
from typing import Any

import torch

from kernelgrid.compat.torch_timing import device_records
from kernelgrid.device import Device
from kernelgrid.timing import cupti
from kernelgrid.timing.activity import Activity

profiled = False  # whether torch.profiler has run in this process. It stays attached.


class TimerFailed(Exception):
    """This timer cannot time these calls; another may."""

    def __init__(self, reason: str, provider: str | None = None) -> None:
        super().__init__(reason)
        self.provider = provider


def trace(device: Device, work: Callable[[], None]) -> list[Activity]:
    """May run `work` twice."""
    recorder = cupti.recorder() if device.type == "cuda" else None
    if recorder and recorder.usable and (activities := recorder.record(work, device.synchronize)):
        return activities
    return through_torch(device, work)


def detach(device: Device) -> bool:
    """Launches are slower while a profiler is attached, even an idle one. Returns whether none is left."""
    recorder = cupti.recorder() if device.type == "cuda" else None
    return not profiled and (not recorder or recorder.detach(device.synchronize))


def through_torch(device: Device, work: Callable[[], None]) -> list[Activity]:
    global profiled
    profiler: Any = torch.autograd.profiler.profile(use_device=device.type, use_cpu=False, use_kineto=True)
    try:
        profiler.__enter__()
    except (RuntimeError, AssertionError) as error:
        raise TimerFailed(f"the profiler does not start: {error}") from error
    profiled = True
    try:
        work()
    finally:
        profiler.__exit__(None, None, None)
    return [Activity(*each) for each in device_records(profiler)]

"""What the device ran during some work: from CUPTI itself where possible, else from torch.profiler."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from kernelgrid.backend.device import Device
from kernelgrid.compat.private import Incompatible
from kernelgrid.compat.timer_hooks import device_records
from kernelgrid.timing import cupti
from kernelgrid.timing.cupti import Activity

profiled = False  # whether torch.profiler has run in this process. It stays attached.


class TimerFailed(Exception):
    """This timer cannot time these calls; another may."""

    def __init__(self, reason: str, provider: str | None = None) -> None:
        super().__init__(reason)
        self.provider = provider


def trace(device: Device, work: Callable[[], None]) -> list[Activity]:
    """Runs `work`, twice if CUPTI's own records fail, and returns what the device ran for it."""
    recorder = cupti.recorder() if device.type == "cuda" else None
    if recorder and recorder.usable and (activities := recorder.record(work, device.synchronize)):
        return activities
    return through_torch(device, work)


def detach(device: Device) -> bool:
    """Detaches CUPTI, which slows launches even when idle. Returns whether no profiler is left."""
    recorder = cupti.recorder() if device.type == "cuda" else None
    return not profiled and (not recorder or recorder.detach(device.synchronize))


def through_torch(device: Device, work: Callable[[], None]) -> list[Activity]:
    """Runs `work` under torch.profiler, and returns what the device ran for it."""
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
    try:
        return [Activity(*each) for each in device_records(profiler)]
    except (Incompatible, AttributeError) as error:
        raise TimerFailed(f"the profiler's records cannot be read: {error}") from error


def main_kernel(call: list[Activity]) -> dict[str, Any]:
    """The columns that describe a call by the kernel in which it spends most of its time."""
    spent_ns = Counter[str]()
    for each in call:
        spent_ns[each.name] += each.end_ns - each.start_ns
    [(name, main_ns)] = spent_ns.most_common(1)
    launches = [each for each in call if each.name == name]
    columns = {
        "kernels_per_call": len(call),
        "main_kernel": name,
        "main_launches": len(launches),
        "main_share": main_ns / max(spent_ns.total(), 1),
    }
    if footprint := max(launches, key=lambda each: each.end_ns - each.start_ns).footprint:
        columns |= {
            "main_registers": footprint[0],
            "main_programs": math.prod(footprint[1:4]),
            "main_threads": math.prod(footprint[4:7]),
            "main_shared_bytes": sum(footprint[7:9]),
            "main_cluster": math.prod(footprint[9:]) or 1,
        }
    return columns

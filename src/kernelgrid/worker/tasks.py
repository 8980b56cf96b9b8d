"""What a worker's child does on request. Only this side of the fork touches the GPU."""

import platform
from collections.abc import Callable
from functools import cache
from typing import Any

import psutil
import torch
import triton

from kernelgrid.edges.probe import probe_cell
from kernelgrid.launch import experiment
from kernelgrid.measure import interpreter
from kernelgrid.measure.arena import arena_of
from kernelgrid.measure.ceilings import measure_ceilings
from kernelgrid.measure.cell import Report, Session, measure_cell, measure_host_times
from kernelgrid.measure.device import open_device
from kernelgrid.profiling.marked import launch_marked
from kernelgrid.profiling.trace import profile_cell
from kernelgrid.sanitize.inside import run_bare
from kernelgrid.spec import Environment
from kernelgrid.worker.ahead import load_for_checks, load_for_host_times
from kernelgrid.worker.gpu_lock import gpu_lock

Step = Callable[[Session, Any, Report], None]


def _ceilings(session: Session, settings: Any, report: Report) -> None:
    arena_of(session.device).reset()  # it must be the first to take memory, whichever task starts the process
    report(rows=measure_ceilings(session.device))
    session.device.release_memory()


# These time nothing, so they may share the GPU.
_UNTIMED: dict[str, Step] = {"load for checks": load_for_checks, "load for host times": load_for_host_times}
TASKS: dict[str, Step] = _UNTIMED | {
    "cell": lambda session, cell, report: (probe_cell if cell.case.edge else measure_cell)(
        session, cell, report
    ),
    "bare": run_bare,
    "host": measure_host_times,
    "profile": profile_cell,
    "marked": launch_marked,
    "ceilings": _ceilings,
    "launch": lambda session, settings, report: report(rows=experiment.run(settings, session.device.type)),
}

# Triton never unloads a kernel, and a kernel file may keep anything. A new process starts small again.
_SETTLED_AFTER, _MOST_GROWTH = ("cell", "host"), 512 << 20


def perform(environment: Environment, task: str, subject: Any, own_processes: int, report: Report) -> None:
    try:
        session, provenance = open_session(environment)
    except RuntimeError as error:
        report(problem=f"on {platform.node()}: {error}", retire=True)
        return
    report(**provenance)
    session.own_processes = own_processes
    with gpu_lock(session.device, report, shared=task in _UNTIMED):
        TASKS[task](session, subject, report)
    rss_bytes = psutil.Process().memory_info().rss
    if task in _SETTLED_AFTER:
        session.settled_bytes = session.settled_bytes or rss_bytes
    report(
        retire=session.tainted or rss_bytes > (session.settled_bytes or rss_bytes) + _MOST_GROWTH,
        worker_rss_bytes=rss_bytes,
        worker_gpu_bytes=None if session.tainted else session.device.reserved_bytes(),
    )


@cache
def open_session(planned: Environment) -> tuple[Session, dict[str, str]]:
    device = open_device(planned.device)
    # A result is stored under its planned environment, so it must not come from another.
    if device.name() != planned.gpu:
        raise RuntimeError(f"the GPU is {device.name()!r}, but the run asks for {planned.gpu!r}")
    for package, version in ((torch, planned.torch), (triton, planned.triton)):
        if version not in (package.__version__, package.__version__.partition("+")[0]):
            raise RuntimeError(f"{package.__name__} is {package.__version__}, but the run asks for {version}")
    torch.set_num_threads(1)
    if planned.device == "cpu":
        interpreter.repair()
    return Session(device), {
        "driver": device.driver(),
        "torch_version": str(torch.__version__),
        "triton_version": triton.__version__,
    }

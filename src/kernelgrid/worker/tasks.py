"""What a worker's child does on request. Only this side of the fork touches the GPU."""

import fcntl
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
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
from kernelgrid.measure.device import Device, open_device
from kernelgrid.profiling.marked import launch_marked
from kernelgrid.profiling.trace import profile_cell
from kernelgrid.sanitize.inside import run_bare
from kernelgrid.spec import Environment
from kernelgrid.worker.ahead import compile_case, load_for_checks, load_for_host_times
from kernelgrid.worker.child import WAITING

Step = Callable[[Session, Any, Report], None]

# These time nothing, so they may share the GPU.
_UNTIMED: dict[str, Step] = {
    "reserve": lambda session, _, report: arena_of(session.device).reset(),
    "compile": compile_case,
    "load for checks": load_for_checks,
    "load for host times": load_for_host_times,
}
TASKS: dict[str, Step] = _UNTIMED | {
    "cell": lambda session, cell, report: (probe_cell if cell.case.edge else measure_cell)(
        session, cell, report
    ),
    "bare": run_bare,
    "host": measure_host_times,
    "profile": profile_cell,
    "marked": launch_marked,
    "ceilings": lambda session, _, report: _ceilings(session, report),
    "launch": lambda session, settings, report: report(rows=experiment.run(settings, session.device.type)),
}

# Compiled kernels are never unloaded, and a kernel file may keep anything. A new process starts small again.
_SETTLED_AFTER, _MOST_GROWTH = ("cell", "host"), 1 << 30


def perform(environment: Environment, task: str, subject: Any, own_processes: int, report: Report) -> None:
    try:
        session, provenance = _open_session(environment)
    except RuntimeError as error:
        report(problem=f"on {platform.node()}: {error}", retire=True)
        return
    report(**provenance)
    session.own_processes = own_processes
    with _alone_on(session.device, report, shared=task in _UNTIMED):
        TASKS[task](session, subject, report)
    rss_bytes = psutil.Process().memory_info().rss
    if task in _SETTLED_AFTER:
        session.settled_bytes = session.settled_bytes or rss_bytes
    report(
        retire=session.tainted or rss_bytes > (session.settled_bytes or rss_bytes) + _MOST_GROWTH,
        worker_rss_bytes=rss_bytes,
        worker_gpu_bytes=None if session.tainted else session.device.reserved_bytes(),
    )


def _ceilings(session: Session, report: Report) -> None:
    session.profiled = True
    report(rows=measure_ceilings(session.device))


@cache
def _open_session(planned: Environment) -> tuple[Session, dict[str, str]]:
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


@contextmanager
def _alone_on(device: Device, report: Report, shared: bool = False) -> Iterator[None]:
    """Keeps other kernelgrid runs, other users' too, off this GPU. The lock dies with its process."""
    if not device.timers:
        yield
        return
    # A folder, because Linux refuses to open another user's file in /tmp with O_CREAT.
    folder = Path(f"/tmp/kernelgrid-gpu-{device.identity()}")
    mask = os.umask(0o022)
    folder.mkdir(exist_ok=True)
    os.umask(mask)
    lock = os.open(folder, os.O_RDONLY)
    try:
        report(stage=WAITING)
        fcntl.flock(lock, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        report(stage="starting")
        yield
    finally:
        os.close(lock)

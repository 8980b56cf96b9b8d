"""One cell's kernel and eager reference under torch.profiler."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kernelgrid.atomic import replacing
from kernelgrid.device import Device
from kernelgrid.paths import PROFILES
from kernelgrid.runner.session import Report, Session, draw, running
from kernelgrid.runner.times import bare_kernel
from kernelgrid.spec import Cell
from kernelgrid.tensors import copy_of
from kernelgrid.timing import tracing
from kernelgrid.tools.profiling.operators import LABEL, operator_rows

WARMUP_STEPS, ACTIVE_STEPS = 3, 5


def profile_cell(session: Session, cell: Cell, report: Report) -> None:
    """Writes the trace, and reports the operator table as `rows`."""
    tracing.profiled = True
    report(stage="the profile")
    session.turn_to(cell)
    trace = Path(f"{PROFILES}/{cell.name}.pt.trace.json").absolute()  # the file may change the folder
    with running(cell) as operator, replacing(trace) as path:
        inputs = draw(operator, cell.seed)
        calls: dict[str, Callable[[], Any]] = {
            "kernel": bare_kernel(operator, cell, inputs)[0],
            "eager": partial(operator.as_called(operator.baseline), *copy_of(inputs)),
        }
        # Triton's interpreter makes thousands of Python calls per program: gigabytes of its own stacks.
        record(session.device, calls, path, stacks=session.device.type != "cpu")
        events = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)["traceEvents"]
    report(rows=operator_rows(events))


def record(device: Device, calls: dict[str, Callable[[], Any]], path: Path, stacks: bool) -> None:
    for call in calls.values():
        call()  # compiles and autotunes
    device.synchronize()
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=WARMUP_STEPS, active=ACTIVE_STEPS, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(path)),
        record_shapes=True,
        profile_memory=True,
        with_stack=stacks,
    ) as profiler:
        for _ in range(WARMUP_STEPS + ACTIVE_STEPS):
            for provider, call in calls.items():
                with torch.profiler.record_function(LABEL + provider):
                    call()
                device.synchronize()
            profiler.step()

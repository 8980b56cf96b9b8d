"""Nsight Compute's counters for one cell's kernel, and for the rival that beat it."""

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelgrid.cache import loads
from kernelgrid.runner.child import Child
from kernelgrid.runner.messages import Refused, Report, Request, Returned
from kernelgrid.runner.session import Session, running
from kernelgrid.store.atomic import replacing
from kernelgrid.store.schema import CELL
from kernelgrid.store.spec import Cell, slug
from kernelgrid.store.tables import read_table
from kernelgrid.text.errors import UserError
from kernelgrid.timing.baselines import baselines

_SECTIONS = (
    "SpeedOfLight",
    "MemoryWorkloadAnalysis",
    "ComputeWorkloadAnalysis",
    "WarpStateStats",
    "LaunchStats",
    "Occupancy",
)
_OPTIONS = (
    *("--clock-control", "none"),  # by default ncu locks the clocks, for everyone on the GPU
    *("--profile-from-start", "off"),  # leaves out inputs(), the reference and autotuning
    *("--target-processes", "application-only"),  # and Triton's compilers
    *(word for section in _SECTIONS for word in ("--section", section)),
    # By pattern, because GB202 calls them dram__bytes_op_read and dram__bytes_op_write.
    *("--metrics", "regex:^(dram__bytes_(op_)?(read|write)|lts__t_bytes).sum$"),
)
# ncu saves and restores the GPU's memory around each of some twenty replays of every launch.
_REPLAYS_S = 300
_PAGES = {".ncu.csv": ("--page", "raw", "--csv"), ".ncu.txt": ("--page", "details")}


def find_ncu() -> str:
    """CUDA's installers leave its tools off the PATH."""
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    if found := shutil.which("ncu") or shutil.which("ncu", path=toolkit):
        return found
    raise UserError(
        f"Nsight Compute is not installed: there is no `ncu` on the PATH or in {toolkit}. "
        "Rule `profile` works without it."
    )


def collect_with_rival(cell: Cell, timeout_s: float, stem: str, measured: str) -> None:
    """If the cell's file `measured` has a faster baseline, the fastest gets files STEM.PROVIDER.ncu.* too."""
    collect(cell, timeout_s, stem)
    rows = read_table(measured, CELL).to_pylist() if Path(measured).exists() else []
    times = {row["provider"]: row["time_us"] for row in rows if row["time_us"] and row["provider"] != "copy"}
    if (rival := min(times, key=times.__getitem__, default="kernel")) != "kernel":
        try:
            collect(cell, timeout_s, f"{stem}.{slug(rival)}", rival)
        except UserError as error:  # Snakemake would delete the kernel's counters with a failed job
            print(f"{rival} has no counters: {error}")


def collect(cell: Cell, timeout_s: float, stem: str, provider: str = "kernel") -> None:
    """Runs one provider of the cell under ncu, and writes STEM.ncu-rep, STEM.ncu.csv and STEM.ncu.txt."""
    ncu, report = find_ncu(), Path(f"{stem}.ncu-rep").absolute()
    report.parent.mkdir(parents=True, exist_ok=True)
    report.unlink(missing_ok=True)
    with Child(cell.environment, wrapper=[ncu, *_OPTIONS, "--export", str(report)]) as child:
        answer = child.ask(Request(launch_marked, (cell, provider), timeout_s + _REPLAYS_S))
    print(answer.log)
    if "ERR_NVGPUCTRPERM" in answer.log:
        raise UserError(
            "the driver lets only administrators read this GPU's counters (ERR_NVGPUCTRPERM); "
            "ask yours for access. Rule `profile` works without it."
        )
    if answer.fields and not isinstance(answer.ending, Returned):
        raise UserError(f"the kernel failed under ncu: {answer.row['reason']}")
    if child.exit_code:
        raise UserError(f"ncu exited with {child.exit_code}:\n{answer.log[-4000:]}")
    if not report.exists():
        raise UserError(
            answer.ending.reason
            if isinstance(answer.ending, Refused)
            else "ncu saw no launch: the kernel function gave the GPU no kernel to run"
        )
    for suffix, options in _PAGES.items():
        with replacing(stem + suffix) as scratch, scratch.open("wb") as file:
            if subprocess.run([ncu, "--import", report, *options], stdout=file).returncode:
                raise UserError(f"ncu cannot read its own report, {report}")


def launch_marked(session: Session, subject: tuple[Cell, str], report: Report) -> None:
    """One warm call of a provider, between the marks that switch an attached profiler on and off."""
    cell, provider = subject
    loads.prepare()  # no worker stands behind this process
    loads.watch(cell)
    with running(cell) as operation:
        inputs = operation.draw(cell.seed)
        if provider == "kernel":
            kernel: Callable[[], Any] = operation.bind(inputs, cell.tuning)
        else:
            wanted = [provider if provider in cell.timing.baselines else "peers"]
            kernel = baselines(operation, cell.key, inputs, wanted).calls[provider]
        kernel()
        session.device.synchronize()
        torch.cuda.profiler.start()
        kernel()
        session.device.synchronize()
        torch.cuda.profiler.stop()
    loads.commit(cell)

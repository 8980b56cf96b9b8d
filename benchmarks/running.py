"""Running a command under a stopwatch. Importing this also puts the library on the path."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

SNAKEMAKE = [sys.executable, "-m", "snakemake", "--snakefile", str(ROOT / "Snakefile")]


@dataclass(frozen=True)
class Cost:
    wall_s: float
    peak_gb: float  # summed resident memory, in which pages that a fork shares count twice
    returncode: int


def run(command: list[str], folder: Path, env: dict[str, str] | None = None, quiet: bool = False) -> Cost:
    start, peak = time.perf_counter(), 0
    output = subprocess.DEVNULL if quiet else None
    process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    # The worker outlives the job that started it, so a process stays on the list once it has been seen.
    seen = {psutil.Process(process.pid)}
    while process.poll() is None:
        resident = 0
        for each in list(seen):
            try:
                resident += each.memory_info().rss
                seen.update(each.children())
            except psutil.Error:
                seen.discard(each)
        peak = max(peak, resident)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
    return Cost(time.perf_counter() - start, peak / 1e9, process.returncode)

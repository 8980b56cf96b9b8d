"""Temporary studies, run by the real Snakemake.

study = make_study(tmp_path, {"experiments": [experiment("double")]}, {"double": DOUBLE})
run = study.run()                 # snakemake --cores 1 all
assert run.ok, run.output
assert study.dry_run().measured == []
"""

import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path

import pyarrow.parquet as pq
import yaml

from warm_scripts import WarmScripts
from warm_snakemake import WarmSnakemake

ROOT = Path(__file__).resolve().parents[1]

DOUBLE = """
import torch
import triton
import triton.language as tl


def inputs(case):
    return (torch.randn(case.shape, dtype=case.dtype, device=case.device),)


def reference(x):
    return x * 2


@triton.jit
def _double(out, x, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, offsets < n) * 2, offsets < n)


def kernel(out, x, *, block):
    _double[(triton.cdiv(x.numel(), block),)](out, x, x.numel(), BLOCK=block)
"""


def experiment(kernel, **keys):
    """One tiny cell, unless `keys` say otherwise."""
    return {"kernel": kernel, "shapes": [[4, 8]], "dtypes": ["float32"], "blocks": [32]} | keys


@dataclass(frozen=True)
class Run:
    returncode: int
    output: str  # stdout and stderr

    @property
    def ok(self):
        return self.returncode == 0

    @property
    def jobs(self):
        """How many jobs of each rule Snakemake set out to run."""
        table = self.output.partition("Job stats:")[2].partition("\ntotal")[0]
        return {rule: int(count) for rule, count in re.findall(r"^(\w+) +(\d+)$", table, re.MULTILINE)}

    @property
    def measured(self):
        """The names of the cells that a dry run would measure."""
        return sorted(re.findall(r"^Job \d+: Measure (\S+/\S+)$", self.output, re.MULTILINE))


def _read_at_start(environment):
    """The variables that a fork would get too late."""
    return {name: value for name, value in environment.items() if name.startswith(("PYTHON", "LD_"))}


_USUAL_ENVIRONMENT = dict(os.environ)


@cache
def _warm_snakemakes():
    """Forks share a hash seed. Two take turns, so that a plan that depended on it would show as a rerun."""
    return cycle(WarmSnakemake(_USUAL_ENVIRONMENT) for _ in range(2))


@cache
def _warm_scripts():
    """Two take turns here too, for a table or a figure that depended on the hash seed."""
    return cycle(WarmScripts(_USUAL_ENVIRONMENT) for _ in range(2))


def _may_fork(environment):
    return _read_at_start(environment) == _read_at_start(_USUAL_ENVIRONMENT)


def with_warm_scripts(environment):
    """The environment for one run of Snakemake."""
    with_library = _USUAL_ENVIRONMENT | {"PYTHONPATH": str(ROOT / "src")}  # the scripts add it themselves
    if _may_fork(environment) or _read_at_start(environment) == _read_at_start(with_library):
        return next(_warm_scripts()).added_to(environment)
    return environment


@dataclass(frozen=True)
class Study:
    path: Path
    snakefile: Path = ROOT / "Snakefile"

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text), encoding="utf-8")
        return file

    def configure(self, config):
        """Writes config.yaml from text, or from a mapping, where `device` defaults to cpu."""
        text = (
            config if isinstance(config, str) else yaml.safe_dump({"device": "cpu"} | config, sort_keys=False)
        )
        self.write("config.yaml", text)

    def command(self, *arguments, cores=1):
        """For tests that start the process themselves, with `cwd=study.path`."""
        snakemake = [sys.executable, "-m", "snakemake", "--snakefile", str(self.snakefile)]
        return [*snakemake, "--cores", str(cores), *(arguments or ["all"])]

    def run(self, *arguments, cores=1, env=None, timeout_s=600, full_disk=False):
        """With `full_disk`, no file can grow beyond what Snakemake needs to read the rules."""
        command, environment = self.command(*arguments, cores=cores), os.environ | (env or {})
        forks = not full_disk and _may_fork(environment)
        # A dry run takes no turn, or the real runs before and after it would share a seed.
        if not full_disk and "--dry-run" not in arguments:
            environment = with_warm_scripts(environment)
        if forks:
            words = command[command.index("snakemake") + 1 :]
            return Run(*next(_warm_snakemakes()).run(words, self.path, environment, timeout_s))
        done = subprocess.run(
            ["prlimit", "--fsize=32768", "env", "PYTHONDONTWRITEBYTECODE=1"] * full_disk + command,
            cwd=self.path,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout_s,
        )
        return Run(done.returncode, done.stdout)

    def dry_run(self, *arguments, env=None):
        run = self.run("--dry-run", *arguments, env=env)
        assert run.ok, run.output
        return run

    def rows(self, table):
        """results/<table>.parquet as a list of dicts."""
        return pq.read_table(self.path / "results" / f"{table}.parquet").to_pylist()

    def cell_files(self):
        return sorted((self.path / "results" / "cells").rglob("*.parquet"))


def make_study(path, config, kernels=None):
    """A study with this config and with kernel files from a mapping of name to source."""
    study = Study(Path(path))
    study.configure(config)
    for name, source in (kernels or {}).items():
        study.write(f"kernels/{name}.py", source)
    return study

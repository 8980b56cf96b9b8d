"""A real Slurm in namespaces of its own, so that it touches no other cluster and ends with the tests."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from probes import wait_for

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
NAMESPACES = ("--net", "--uts", "--mount", "--pid")


@dataclass(frozen=True)
class Slurm:
    init: psutil.Process

    def inside(self, command, folder="/"):
        return ["nsenter", "--target", str(self.init.pid), *NAMESPACES, "env", "-C", str(folder), *command]

    def ask(self, *command):
        return subprocess.run(self.inside(command), capture_output=True, text=True, check=True).stdout

    def jobs(self, study):
        """The study's submissions, oldest first, as scontrol describes them."""
        lines = self.ask("scontrol", "--oneliner", "show", "jobs").splitlines()
        own = (line for line in lines if f" WorkDir={study.path} " in line)
        return [dict(word.split("=", 1) for word in line.split() if "=" in word) for line in own]

    def workers(self):
        found = []
        for process in self.init.children(recursive=True):
            try:
                found += [process] if "--listener" in process.cmdline() else []
            except psutil.NoSuchProcess:
                continue
        return found


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    missing = [name for name in PROGRAMS if not shutil.which(name)]
    assert not missing, f"no {', '.join(missing)}: install Debian's slurm-wlm, munge and iproute2"
    assert os.geteuid() == 0, "only root can start Slurm in private namespaces"
    folder = tmp_path_factory.mktemp("slurm")
    script = Path(__file__).with_name("slurm.sh")
    with (folder / "output").open("w") as output:
        cluster = subprocess.Popen(
            ["unshare", *NAMESPACES, "--mount-proc", "--fork", "--kill-child", "sh", script],
            cwd=folder,
            stdout=output,
            stderr=output,
        )
    try:
        wait_for(lambda: (folder / "ready").exists() or cluster.poll() is not None, f"Slurm in {folder}")
        assert cluster.poll() is None, (folder / "output").read_text()
        yield Slurm(*psutil.Process(cluster.pid).children())
    finally:
        cluster.kill()
        cluster.wait()

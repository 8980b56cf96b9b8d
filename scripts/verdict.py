"""Print the run's summary, and exit with 1 if anything in it fails the run."""

import sys
from pathlib import Path

from _script import RESULTS, script


@script(RESULTS, prefix="verdict")
def main(results: Path) -> int:
    # As bytes, so that a terminal's encoding cannot turn a verdict into a crash.
    sys.stdout.buffer.write(b"\n" + (results / "summary.txt").read_bytes().rstrip() + b"\n\n")
    return 1 if (results / "failed.txt").read_bytes().strip() else 0

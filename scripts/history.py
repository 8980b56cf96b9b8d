"""Draw each kernel over the saved runs, and find the lasting steps in its times. Measures nothing."""

import sys
from pathlib import Path

from _script import option, script

from kernelgrid.analysis.history import read_history
from kernelgrid.cli.arguments import COMPARE
from kernelgrid.config.comparison import Comparison
from kernelgrid.report.history_page import publish_history


@script(
    option("--results", "holds saved/, and gets history/", default=Path("results")), COMPARE, prefix="history"
)
def main(results: Path, compare: Comparison) -> None:
    history = read_history(results / "saved", compare)
    sys.stdout.buffer.write(publish_history(history, results / "history").encode())

"""Write the best tuning of each case as CSV and JSON, and a short list of triton.Config for each kernel."""

import argparse
import sys
from pathlib import Path

import _library  # noqa: F401

from kernelgrid.analysis.export import export_tunings
from kernelgrid.analysis.findings import examine
from kernelgrid.analysis.run import load_run
from kernelgrid.report.terminal import shipping
from kernelgrid.store import StoreError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("results"), help="the folder with the tables")
    parser.add_argument("--output", type=Path, default=Path("results/tunings"), help="where the files go")
    args = parser.parse_args()
    try:
        findings = examine(load_run(args.results))
        files = export_tunings(findings, args.output)
    except (StoreError, OSError) as error:
        sys.exit(f"export: {error}")
    print(shipping(findings), "Wrote " + ", ".join(map(str, files)), sep="")


if __name__ == "__main__":
    main()

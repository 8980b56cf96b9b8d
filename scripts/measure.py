"""Hand one job of a plan to the warm worker, and wait for its Parquet file."""

import argparse
import sys

import _library

from kernelgrid.worker.client import WorkerError, submit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", required=True, help="a plan under results/.plans/")
    parser.add_argument("--output", required=True, help="the file to write, as the plan names it")
    parser.add_argument("--log", required=True)
    parser.add_argument("--gpus", type=int, default=1, help="how many GPUs the run spreads over")
    arguments = parser.parse_args()
    try:
        submit(
            f"{_library.SCRIPTS}/worker.py", arguments.plan, arguments.output, arguments.log, arguments.gpus
        )
    except (WorkerError, OSError) as error:
        try:  # on a cluster, only the log finds its way back to the terminal
            with open(arguments.log, "w", encoding="utf-8") as log:  # noqa: PTH123
                print(f"Error: {error}", file=log)
        finally:
            sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

"""The printed command judges a cell as the run did, and needs nothing but the cell's file."""

import shutil
import subprocess

import pandas as pd

from probes import VERDICTS
from studies import DOUBLE, experiment, make_study


def test_the_command_keeps_the_configs_tolerance_once_the_plans_are_gone(tmp_path):
    tolerances = [{"kernel": "third", "dtype": "float32", "max_abs_error": 0}]
    config = {"device": "cpu", "experiments": [experiment("third")], "tolerances": tolerances}
    third = (
        DOUBLE.partition("def reference")[0]
        + "reference = lambda x: x / 3\nkernel = lambda x, block: x / 3\n"
    )
    study = make_study(tmp_path / "study", config, {"third": third})
    run = study.run(VERDICTS)
    assert run.ok, run.output
    (row,) = pd.read_parquet(study.path / VERDICTS).itertuples()
    assert row.status == "wrong" and "max_abs_error" in row.reason

    shutil.rmtree(study.path / "results/.plans")
    done = subprocess.run(row.command, shell=True, cwd=study.path, capture_output=True, text=True)
    assert done.returncode == 1 and f"wrong: {row.reason}" in done.stdout, done.stderr

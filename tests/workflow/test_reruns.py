"""Only what changed reruns, in the real Snakemake. One study is measured once, and each test gets a copy."""

import os
import shutil

import pytest

from studies import DOUBLE, Study, experiment, make_study

# Wrong until a file appears, which is no part of any hash.
FLAKY = DOUBLE.replace("return x * 2", "return x * (2 if __import__('os').path.exists('mended') else 3)")
DOUBLES = experiment("double", shapes=[[4, 8], [3, 5], [4096, 4096]])
CONFIG = {"experiments": [DOUBLES, experiment("flaky")]}
LATER = {"aggregate": 1, "validate": 1, "plot": 1, "report": 1, "all": 1}

pytestmark = pytest.mark.xdist_group("reruns")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reruns") / "l'étude 1"
    study = make_study(folder, CONFIG, {"double": DOUBLE, "flaky": FLAKY})
    return study, study.run()


@pytest.fixture
def study(first, tmp_path):
    return Study(shutil.copytree(first[0].path, tmp_path / "a copy"))


def statuses(study):
    return [(row["kernel"], row["shape"], row["status"]) for row in study.rows("validation")]


def test_a_wrong_cell_fails_the_run_after_the_report_and_without_banners(first):
    study, run = first
    assert run.returncode == 1 and run.jobs == {"measure": 3} | LATER, run.output
    assert [status for *_, status in statuses(study)] == ["ok", "ok", "skipped", "wrong"]
    assert (study.path / "report" / "index.html").exists()
    assert (study.path / "results" / "summary.txt").read_text(encoding="utf-8").strip() in run.output
    assert "3 of 3 cells done" in run.output
    assert not any(
        noise in run.output
        for noise in ("Measure double", "Reason:", "Error in rule", "Traceback", "Exception")
    )


def test_cells_are_measured_in_the_plans_order(first):
    files = sorted(first[0].cell_files(), key=lambda file: file.stat().st_mtime_ns)
    assert [f"{file.parent.name} {file.name[:3]}" for file in files] == [
        "double 4x8",
        "double 3x5",
        "flaky 4x8",
    ]


def test_with_nothing_to_do_the_verdict_is_repeated(study):
    for file in (study.path / "config.yaml", *study.path.glob("kernels/*.py")):
        os.utime(file)
    study.configure({"timeout_s": 7, "experiments": CONFIG["experiments"][::-1]})
    assert study.dry_run().jobs == {"all": 1}
    shutil.rmtree(study.path / ".snakemake")
    run = study.run()
    assert run.returncode == 1 and run.jobs == {"all": 1} and "flaky" in run.output, run.output
    assert (study.path / "report" / "index.html").exists()


def test_a_new_shape_and_an_edited_kernel_are_all_that_is_measured(study):
    study.configure({"experiments": [*CONFIG["experiments"], experiment("double", shapes=[[7]])]})
    study.write("kernels/flaky.py", FLAKY + "# edited")
    run = study.dry_run()
    assert [name.rpartition("-")[0] for name in run.measured] == [
        "double/7-float32-32",
        "flaky/4x8-float32-32",
    ]


def test_a_tolerance_reruns_the_verdicts_alone(study):
    shutil.rmtree(study.path / ".snakemake")
    study.configure(CONFIG | {"tolerances": [{"kernel": "flaky", "max_abs_error": 100}]})
    assert study.dry_run().jobs == {"validate": 1, "plot": 1, "report": 1, "all": 1}


def test_a_removed_cell_leaves_the_tables_and_stays_stored_until_pruned(study):
    shutil.rmtree(study.path / ".snakemake")
    study.configure({"experiments": [DOUBLES]})
    run = study.run()
    assert run.ok and run.jobs == LATER, run.output
    assert {kernel for kernel, *_ in statuses(study)} == {"double"}

    shutil.rmtree(study.path / ".snakemake")
    study.configure(CONFIG)
    assert study.dry_run().jobs == LATER

    study.configure({"experiments": [DOUBLES]})
    run = study.run("prune")
    assert run.ok and "Pruned 1 result." in run.output, run.output
    assert [file.parent.name for file in study.cell_files()] == ["double", "double"]
    assert not list(study.path.glob("results/logs/flaky/*"))


def test_a_truncated_cell_is_named_and_measured_again(study):
    file = study.cell_files()[0]
    file.write_bytes(file.read_bytes()[:100])
    run = study.dry_run()
    assert f"{file.name} is truncated" in run.output
    assert run.measured == [f"double/{file.stem}"] and run.jobs == {"measure": 1} | LATER


def test_forcing_a_subset_leaves_the_other_cells_alone(study):
    (name,) = study.dry_run("--forceall", "--config", "only=flaky").measured
    assert name.startswith("flaky/")


def test_retry_measures_the_failed_cells_alone(study):
    (study.path / "mended").touch()
    assert [name.partition("/")[0] for name in study.dry_run("retry").measured] == ["flaky"]
    assert len(study.cell_files()) == 3
    run = study.run("retry")
    assert run.ok and run.jobs["measure"] == 1, run.output
    assert statuses(study)[-1] == ("flaky", "4x8", "ok")

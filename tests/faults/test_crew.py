"""What the worker's children do at the same time. The processes are real; their tasks only leave a note."""

import os
from contextlib import chdir, suppress
from dataclasses import replace

import pytest

from cells import bundled, make_cell
from kernelgrid.spec import Environment, Plan, PlannedCell, Timing
from kernelgrid.store import read_table
from kernelgrid.worker import crew as crew_module
from kernelgrid.worker.child import Abandoned
from kernelgrid.worker.crew import Crew
from kernelgrid.worker.jobs import Jobs
from probes import has_ended, wait_for

GPU = Environment("cuda", "Stand-in", "", "")


def cell(kernel="sigmoid", size=8, block=1, **more):
    return replace(make_cell(bundled(kernel), (size,), tuning={"block": block}, **more), environment=GPU)


def never():
    return False


@pytest.fixture
def notes(tmp_path):
    file = tmp_path / "notes"
    file.touch()
    return lambda: [line.split(",") for line in file.read_text().splitlines()]


@pytest.fixture
def crew(tmp_path, monkeypatch, notes):
    def perform(environment, task, subject, own_processes, report):
        case = (subject[0] if task == "compile" else subject).case if subject else None
        name = f"{case.kernel} {case.shape[0]}" if case else ""
        with (tmp_path / "notes").open("a") as file:
            file.write(f"{task},{name},{os.getpid()}\n")
        if task.startswith("load"):
            wait_for(lambda: sum(n[0].startswith("load") and n[1] == name for n in notes()) == 2, "the other")
        if name == "sigmoid 666":
            os._exit(1)
        if name == "sigmoid 999":
            wait_for(never, "nothing")

    monkeypatch.setattr(crew_module, "perform", perform)
    made = Crew(Plan(GPU, ()))
    yield made
    made.stop()


def test_the_measurer_takes_its_memory_first_and_then_both_load_at_once(crew, notes):
    crew.load(cell(), never)
    assert notes()[0] == ["reserve", "", str(crew.measurer.pid)]
    assert {task: int(pid) for task, _, pid in notes()[1:]} == {
        "load for checks": crew.measurer.pid,
        "load for host times": crew.host.pid,
    }


def test_a_new_measurer_starts_alone(crew):
    crew.load(cell(), never)
    host = crew.host.pid
    crew.measurer.stop()
    crew.ask(crew.measurer, "cell", cell(), 60, never)
    assert has_ended(host)


@pytest.mark.parametrize(
    "more", [{"timing": Timing(isolation="process")}, {"timing": Timing(timer="do_bench")}, {"edge": "empty"}]
)
def test_nothing_is_loaded_for_a_cell_that_needs_one_process(crew, notes, more):
    crew.load(cell(**more), never)
    assert notes() == [] and not crew.host.pid


@pytest.mark.parametrize(("size", "outcome"), [(666, "error"), (999, "timeout")])
def test_a_crash_or_hang_while_loading_is_the_cells_result(crew, notes, tmp_path, size, outcome):
    failing, output = cell(size=size), str(tmp_path / "cell.parquet")
    jobs = Jobs(Plan(GPU, (PlannedCell(failing, output),), timeout_s=3), spare_cores=True)
    with chdir(tmp_path):
        jobs.run(output, "log", never)
    assert read_table(output)["outcome"].to_pylist() == [outcome]
    assert len(notes()) == 3 and all(has_ended(int(pid)) for *_, pid in notes())


def test_children_that_loaded_an_edited_file_are_not_kept(crew):
    edited = cell()
    crew.load(replace(edited, source=replace(edited.source, digest="as planned")), never)
    assert not crew.measurer.pid and not crew.host.pid


def test_a_run_that_ends_while_loading_leaves_no_process(crew, notes):
    with suppress(Abandoned):
        crew.load(cell(size=999), lambda: len(notes()) == 3)
    assert len(notes()) == 3 and all(has_ended(int(pid)) for *_, pid in notes())


@pytest.mark.parametrize("cores", [2, 5])
def test_compiling_ahead_takes_each_case_once_and_never_in_a_lasting_child(crew, notes, cores):
    sizes = range(10, 20)
    cells = [cell(name, size, block) for name in ("add", "where") for size in sizes for block in (1, 2)]
    crew.compile_ahead(cells, cores, never)
    compiled = [(name, int(pid)) for task, name, pid in notes() if task == "compile"]
    assert sorted(name for name, _ in compiled) == [f"{name} {n}" for name in ("add", "where") for n in sizes]
    assert all(has_ended(pid) for _, pid in compiled) and len({pid for _, pid in compiled}) <= cores
    assert [name for task, name, _ in notes() if task == "load for checks"] == ["add 10", "where 10"]
    assert not has_ended(crew.measurer.pid)

"""The diagnosis, on made-up facts and on the tables of real runs."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cells import ROOT
from kernelgrid.analysis.diagnosis import diagnose, gather_facts
from kernelgrid.analysis.profiles import read_counters, read_profiles
from kernelgrid.analysis.ranking import best_cases, rank_cells
from kernelgrid.analysis.run import load_run
from kernelgrid.pipeline.profiled import stored_tables
from kernelgrid.report.findings import examine
from kernelgrid.report.rivals import beside_rivals
from report.synthetic import cell, write_run

H100 = {"sms": 132, "sm_threads": 2048, "sm_registers": 65536, "sm_shared_bytes": 228 * 1024}
LAUNCH = {"kernels_per_call": 1, "main_kernel": "mine", "main_launches": 1, "main_share": 1.0}
LAUNCH |= {"main_programs": 132_000, "main_threads": 128, "main_registers": 32, "main_shared_bytes": 0}
BUILD = {"registers": 32, "spills": 0, "loads": {16: 2}, "bulk_loads": 0, "tensor_cores": False}


def slow_run(folder, build=None, **facts):
    """One case at half of its limit, with nothing to show for it unless the arguments say so."""
    usual = {"time_us": 200.0, "others": {"eager": 110.0, "copy": 100.0}, "bytes": 4 * 10**8}
    builds = {"builds_json": json.dumps({"mine": BUILD | (build or {}), "other": BUILD | {"spills": 500}})}
    return load_run(write_run(folder, [cell(**usual | H100 | LAUNCH | builds | facts)]))


def names(run):
    return [cause.name for causes in diagnose(run).values() for cause in causes]


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, ["unknown"]),
        ({"time_us": 105.0, "main_programs": 16}, []),
        ({"main_programs": 132}, ["few_programs"]),
        ({"main_programs": 132, "build": {"tensor_cores": True}, "main_threads": 128}, ["unknown"]),
        ({"main_registers": 255, "main_programs": 264}, ["unknown"]),  # no further program waits
        ({"build": {"spills": 8}}, ["unknown"]),
        ({"build": {"loads": {4: 6, 16: 2}}}, ["unknown"]),
        ({"build": {"loads": {4: 6}, "bulk_loads": 2}}, ["unknown"]),
        ({"build": {"loads": {}}}, ["unknown"]),
        ({"main_kernel": "cuBLAS's", "flops": 10**10, "flops_dtype": "float16"}, ["unknown"]),
        ({"main_kernel": "cuBLAS's", "main_programs": 16}, ["few_programs"]),
        ({"kernels_per_call": 40, "main_launches": 40}, ["extra_kernels"]),
        ({"kernels_per_call": 2, "main_share": 0.9}, ["unknown", "extra_kernels"]),
        ({"main_programs": 4, "build": {"loads": {2: 8}}}, ["few_programs", "narrow_loads"]),
        ({"others": {"eager": 100.0}, "main_programs": 16}, ["few_programs"]),
        ({"kernels_per_call": 2, "main_share": 0.5, "backward": True}, ["unknown"]),
        ({"time_us": 3.6, "others": {"copy": 1.4}, "main_programs": 6}, ["too_short"]),
        (
            {"by_provider": {"kernel": {"timer": "do_bench", "flags": "gaps", "span_us": 195.0}}},
            ["host_gaps"],
        ),
        ({"others": {}, "flags": "gaps", "span_us": 900.0}, ["host_gaps"]),
    ],
)
def test_a_cause_is_named_only_where_it_can_explain_the_loss(tmp_path, facts, expected):
    assert names(slow_run(tmp_path, **facts)) == expected


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "resident"),
    [(128, 32, 0, 16), (128, 33, 0, 12), (32, 16, 0, 32), (64, 168, 0, 6), (128, 32, 114 * 1024, 1)],
)
def test_the_programs_that_an_sm_holds(tmp_path, threads, registers, shared_bytes, resident):
    run = slow_run(tmp_path, main_threads=threads, main_registers=registers, main_shared_bytes=shared_bytes)
    assert gather_facts(run, best_cases(run, rank_cells(run)))["resident"].item() == resident


@pytest.mark.parametrize("ceilings", ["tests/report/slow-h100", "tests/formats/v1/h100"])
def test_each_slowed_kernel_of_a_real_run_gets_its_own_cause_and_no_other(ceilings):
    """examples/slow on an H100. Another process held down that run's own float32 ceiling."""
    run = replace(load_run(ROOT / "tests/report/slow-h100"), ceilings=load_run(ROOT / ceilings).ceilings)
    found = diagnose(run)
    assert list(run.validation["status"]) == ["ok"] * 17
    for row in run.validation.itertuples():
        flaw, named = json.loads(row.options_json)["flaw"], [each.name for each in found.get(row.cell, [])]
        healthy = ([], ["fewer_warps"], ["other_grid"])  # the two matmuls only differ from cuBLAS
        assert named in healthy if flaw.startswith("none") else named == [flaw], row.case


def test_an_earlier_releases_run_is_diagnosed_from_what_it_has(tmp_path):
    assert names(load_run(write_run(tmp_path, [cell(time_us=200.0, spills=64)]))) == ["spills"]
    run = load_run(ROOT / "tests/formats/v1/h100")
    tiny = run.validation.loc[run.validation["case"] == "2x150x24 float32", "cell"]
    assert [causes[0].name for key, causes in diagnose(run).items() if key in set(tiny)] == ["too_short"]


COUNTERS = """\
"ID","Kernel Name","dram__bytes_read.sum","dram__bytes_write.sum","gpu__time_duration.sum",\
"sm__throughput.avg.pct_of_peak_sustained_elapsed"
"","","Mbyte","Kbyte","us","%"
"0","fill","0","1,000","2.5","99"
"1","mine","{read}","199,000","1,200.5","{sm}"
"""


@pytest.mark.parametrize(
    ("text", "expected", "evidence"),
    [
        (COUNTERS.format(read=600, sm=20), "extra_traffic", "2.0 times"),
        (COUNTERS.format(read=200, sm=93), "saturated", "SMs at 93%"),
        (COUNTERS.format(read=200, sm="n/a"), "unknown", "Nothing measured"),
        (COUNTERS[:150], "unknown", "Nothing measured"),
        ("", "unknown", "Nothing measured"),
    ],
)
def test_nsights_counters_explain_what_the_launch_cannot(tmp_path, text, expected, evidence):
    run = slow_run(tmp_path)
    (path := tmp_path / f"1024-float16-{run.validation['cell'][0]}_2.ncu.csv").write_text(text)
    [[cause]] = diagnose(replace(run, counters=read_counters([path]))).values()
    assert cause.name == expected and evidence in cause.evidence
    assert read_profiles([path]) == ()


def test_a_rivals_counters_stand_beside_the_kernels():
    """Two matmuls that lose to cuBLAS on an H200, with the columns of Nsight's files that are read."""
    folder = ROOT / "tests/report/rival-h200"
    run, cell = replace(load_run(folder), counters=read_counters(folder.glob("*.csv"))), "66e91429c76df867"
    pairs = {("SM throughput", "55%", "69%"), ("L2 traffic", "677 MB", "592 MB")}
    assert pairs | {("Programs in a cluster", "1", "2")} <= set(beside_rivals(examine(run))[cell])
    [cause] = diagnose(run)[cell]
    assert cause.name == "no_clusters" and "1.14 times its traffic" in cause.evidence
    run.counters.loc[cell, "l2_bytes"] *= 2
    assert [each.name for each in diagnose(run)[cell]] == ["more_traffic"]


def test_the_report_is_given_only_the_counters_of_todays_cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "results/profiles/scale").mkdir(parents=True)
    for name in ("a-1f.ncu.csv", "a-1f_1.ncu.csv", "a-1f_1.ncu.txt"):
        (folder / name).touch()
    plan = SimpleNamespace(cells=[SimpleNamespace(path="results/cells/scale/a-1f_1.parquet")])
    assert stored_tables(SimpleNamespace(plan=plan)) == ["results/profiles/scale/a-1f_1.ncu.csv"]


def test_sixty_programs_for_each_sm_leave_no_last_wave():
    run = load_run(ROOT / "results/reference/h200/transformer")
    norms = set(run.validation.loc[run.validation["kernel"] == "rms_norm", "cell"])
    named = [each.name for key, causes in diagnose(run).items() if key in norms for each in causes]
    assert named and "last_wave" not in named


MATMUL = {"main_programs": 132, "main_threads": 384, "main_registers": 168, "main_shared_bytes": 200_000}


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ({}, {}, "inner_loop"),
        ({"main_programs": 130}, {}, "inner_loop"),
        ({"main_programs": 66}, {}, "few_programs"),
        ({"main_programs": 66}, {"main_programs": 66, "time_us": 190.0}, "inner_loop"),
        ({"main_threads": 256}, {}, "fewer_warps"),
        ({}, {"main_programs": 13_200}, "other_grid"),
        ({}, {"main_threads": 128}, "other_threads"),
        ({"main_shared_bytes": 100_000}, {}, "shorter_pipeline"),
        ({"main_cluster": 1}, {"main_cluster": 2}, "no_clusters"),
        ({"main_cluster": 2}, {"main_cluster": 2}, "inner_loop"),
        ({}, {"kernels_per_call": 3, "main_share": 0.5}, "other_steps"),
        ({"kernels_per_call": 2, "main_share": 0.5}, {}, "extra_kernels"),
        ({}, {"main_programs": None}, "unknown"),
    ],
)
def test_a_case_that_is_behind_is_explained_by_what_its_rival_does_not_share(
    tmp_path, ours, theirs, expected
):
    rival = {"eager": LAUNCH | MATMUL | {"main_kernel": "theirs"} | theirs}
    assert names(slow_run(tmp_path, {"tensor_cores": True}, by_provider=rival, **MATMUL | ours)) == [expected]


@pytest.mark.parametrize("gpu", ["h100", "h200"])
def test_every_losing_case_of_a_real_run_has_a_difference_from_its_rival(gpu):
    run = load_run(ROOT / "results/reference" / gpu / "transformer")
    cases, found = best_cases(run, rank_cells(run)), diagnose(run)
    for case in cases[cases["outcome"] == "behind"].itertuples():
        named = [cause.name for cause in found[case.cell]]
        assert named and "unknown" not in named
        assert "few_programs" not in named or case.main_programs < 128
        assert sum(cause.lost_us for cause in found[case.cell]) <= 2 * (case.time_us - case.baseline_us)

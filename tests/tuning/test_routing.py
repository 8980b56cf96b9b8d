import html
import json
import math
import re
import runpy

import numpy as np
import pytest

from kernelgrid.analysis.ranking import device_times
from kernelgrid.analysis.run import load_run
from kernelgrid.config.experiment import ShipSettings
from kernelgrid.store.spec import UNSEEN
from kernelgrid.tuning.advice import choose_shipping
from kernelgrid.tuning.dispatcher_file import read_dispatchers
from kernelgrid.tuning.export import export_dispatchers
from kernelgrid.tuning.routing import case_key
from report.runs import rendered, script
from report.synthetic import cell, write_run
from studies import ROOT

TRANSFORMER = ROOT / "results/reference/h200/transformer"


def timed(size, time_us, eager_us=100, host_us=1, **more):
    hosts = {"kernel": {"host_us": host_us}, "eager": {"host_us": 1}}
    others = {"eager": eager_us} if eager_us else {}
    return cell(dims={"M": size}, time_us=time_us, others=others, by_provider=hosts, **more)


# Each variant wins one size, and eager wins the third. At the fourth, the host is the limit.
RIVALS = [
    *(timed(1, 50, block=None), timed(1, 75, block=64, variant="tiled")),
    *(timed(16, 90, block=None), timed(16, 60, block=64, variant="tiled")),
    *(timed(256, 150, block=None), timed(256, 101, block=64, variant="tiled")),
    timed(4096, 25, block=None, host_us=200),
]


def shipping_of(folder, cells, **ship):
    return choose_shipping(load_run(write_run(folder, cells)), ShipSettings(**ship))


def exported(shipping, folder):
    return runpy.run_path(str(export_dispatchers(shipping, folder)[0]))


@pytest.mark.parametrize(("ship", "last"), [({}, None), ({"time": " Device"}, "kernel")])
def test_route_chooses_among_variants_and_eager_by_the_time_that_ship_names(tmp_path, ship, last):
    shipping = shipping_of(tmp_path, RIVALS, **ship)
    file = exported(shipping, tmp_path)
    routes = [file["route"]("scale", M=size) for size in (1, 16, 256, 4096)]
    assert routes == [("kernel", {}), ("tiled", {"block": 64}), (None, {}), (last, {})]
    assert file["route"]("scale", M=100) == (None, {})  # the kernel loses at one end of this gap
    assert file["pick"]("scale.tiled", M=256) == {"block": 64}
    assert ("CUDA graph" if last else "from Python") in file["__doc__"]
    speedups = [each.speedup for each in shipping.routes["scale"].cases]
    assert speedups == pytest.approx([2, 100 / 60, 1, 4 if last else 1])
    assert read_dispatchers(tmp_path / "dispatcher.py").routers == {"scale": shipping.routes["scale"].router}


def test_every_cost_is_against_the_best_of_all_variants_and_eager(tmp_path):
    shipping = shipping_of(tmp_path, RIVALS)
    plain, tiled = shipping.advice["scale"], shipping.advice["scale.tiled"]
    assert (plain.single.tuning, plain.single.worst_cost) == ("default", pytest.approx(0.5))
    assert plain.beaten == ("M=16 float16", "M=256 float16")
    assert (tiled.beaten, tiled.single.missing) == (("M=1 float16",), ("M=4096 float16",))
    assert tiled.shortlist_cost == pytest.approx(0.5)
    assert [pick.cost for pick in shipping.dispatches["scale.tiled"].fitted] == pytest.approx([0.5, 0, 0.01])


def test_export_prints_and_stores_what_route_picks(tmp_path):
    write_run(tmp_path / "results", RIVALS)
    lines = [" ".join(line.split()) for line in script("export", cwd=tmp_path).stdout.splitlines()]
    assert {"default 1 2.00× 2.00×", "eager 2 1.00× 1.00×", "in all 4 1.35× 1.00×"} <= set(lines)
    assert "(ship.time: python)" in "".join(lines) and "ahead in 1 of eager's cases" in "".join(lines)
    stored = json.loads((tmp_path / "results/tunings/best.json").read_text())["kernels"]["scale"]["route"]
    assert [each["variant"] for each in stored] == ["kernel", "tiled", None, None]


def test_the_page_advises_the_route_and_gives_each_variant_its_true_cost(tmp_path):
    cells = [*RIVALS, timed(1, 80, block=32, variant="tiled")]
    page = (rendered(tmp_path, cells) / "index.html").read_text()
    said = " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())
    assert "from Python, it picks eager in 2 cases, kernel in 1 case, tiled in 1 case. That is 1.35×" in said
    assert "tiled wins 2 of 3 cases in which it ran" in said
    plain, tiled = said.partition("Only kernel:")[2].split("Only tiled:")
    assert "+50.0% at worst (M=16 float16)" in plain and "+50.0% at worst (M=1 float16)" in tiled
    assert "not timed in 1 of the 4 cases, such as M=4096 float16" in tiled
    assert "faster in 1 of them, and the list costs up to +50.0%" in tiled and "of the best, or" not in said


def test_the_page_still_advises_where_the_default_tuning_wins(tmp_path):
    page = (rendered(tmp_path, [timed(1, 50, block=None), timed(1, 75, block=64)]) / "index.html").read_text()
    assert "it picks kernel in 1 case" in page and re.search(r"default</code>\s+is the best single", page)


@pytest.mark.parametrize("limit", [1, 2, 8])
def test_no_limit_or_merged_range_puts_route_behind(tmp_path, limit):
    random = np.random.default_rng(limit)
    times = {(size, block): random.uniform(97, 104) for size in range(1, 80, 2) for block in (1, 2, 4)}
    cells = [
        timed(size, time_us, block=block, experiment=UNSEEN if size % 7 == 0 else "")
        for (size, block), time_us in times.items()
    ]
    route = exported(shipping_of(tmp_path, cells, tunings=limit), tmp_path)["route"]
    picks = {size: route("scale", M=size)[1].get("block") for size, _ in times}
    assert all(times[size, block] <= 100 for size, block in picks.items() if block)
    assert 0 < len(set(picks.values()) - {None}) <= limit


def test_eager_gets_the_cases_that_no_safe_tuning_serves(tmp_path):
    cells = [timed(1, 10, block=1), timed(2, 10, block=1, status="skipped"), timed(3, 10, block=2)]
    cells += [timed(4, 10, block=2, status="wrong"), timed(5, 10, eager_us=None, block=1)]
    cases = shipping_of(tmp_path, cells).routes["scale"].cases
    assert [each.tuning for each in cases] == ["1", "", "", "", "1"]
    assert math.isnan(cases[-1].speedup)


@pytest.mark.parametrize(("time_us", "variant"), [(19, "kernel"), (21, None)])
def test_cases_that_route_cannot_tell_apart_get_the_kernel_only_if_it_wins_them_all(
    tmp_path, time_us, variant
):
    cells = [cell(shape=(1,), time_us=1), cell(shape=(2,), time_us=time_us)]
    assert exported(shipping_of(tmp_path, cells, time="device"), tmp_path)["route"]("scale")[0] == variant


def test_a_file_without_route_is_still_read():
    shipped = read_dispatchers(ROOT / "tests/tuning/dispatcher_0_1.txt")
    assert (shipped.dispatchers["linear"].pick({}), shipped.routers) == ({}, {})


@pytest.mark.parametrize("time", ["python", "device"])
def test_nothing_that_a_stored_run_ships_is_behind_eager(tmp_path, time):
    run = load_run(TRANSFORMER)
    route = exported(shipping := choose_shipping(run, ShipSettings(time=time)), tmp_path)["route"]
    rows = device_times(run)
    rows = rows.assign(paid_us=rows[["time_us", "host_us"] if time == "python" else ["time_us"]].max(axis=1))
    eager_us = rows[rows["provider"] == "eager"].set_index("cell")["paid_us"]
    picked = [
        row
        for row in rows[rows["provider"] == "kernel"].itertuples()
        if route(row.kernel, **case_key(row)) == (row.variant, json.loads(row.tuning_json))
    ]
    routed = [each.case for routing in shipping.routes.values() for each in routing.cases if each.variant]
    assert sorted(row.case for row in picked) == sorted(routed)
    assert picked and all(row.paid_us <= eager_us[row.cell] for row in picked)
    if time == "python":
        assert (tmp_path / "dispatcher.py").read_text() == (
            ROOT / "examples/transformer/dispatcher.py"
        ).read_text()

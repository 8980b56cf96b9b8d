"""The page in a real browser."""

import io
import json

import pytest
from matplotlib.image import imread

from kernelgrid.analysis.run import load_run
from kernelgrid.config.comparison import Comparison
from kernelgrid.report.findings import examine
from kernelgrid.report.page import render_page
from kernelgrid.report.sentences import Conclusion
from report.runs import MARKUP, ROOT, findings_of, rendered
from report.synthetic import CPU, GPU, cell, write_run


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    cells = [
        cell(shape=(size,), time_us=time_us, dtype=dtype)
        for size, time_us, dtype in [(128, 9.0, "float16"), (1024, 1200.0, "float16"), (32, 80.0, "bfloat16")]
    ]
    where = json.dumps({"output": MARKUP, "shape": [3, 4], "rows": ["0000", "0000", "0099"]})
    wide = {"axes": {"a_long_axis": 1, "another_axis": 2}, "time_us": 2000.0}
    cells += [cell(shape=(128,), block=(4096, 1024 + block), **wide) for block in range(6)]
    cells += [cell(shape=(7,), status="error"), cell(shape=(8,), flags="beats_limit", time_us=0.1)]
    cells += [cell(MARKUP, others={MARKUP: 5.0}, options={"mode": MARKUP}, notes=MARKUP, flags="noisy")]
    cells += [cell(MARKUP, block=4, status="wrong", reason=MARKUP, command=MARKUP, error_map=where)]
    baseline = Comparison(baseline=str(write_run(folder / "before", [cell(shape=(128,), time_us=5.0)])))
    return rendered(folder, cells, baseline, environment=GPU | {"gpu": MARKUP}, launch=True)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A page with no figures, which take most of a rendering's time."""
    folder = tmp_path_factory.mktemp("plain")
    shapes = [(8, 1024), (128, 1024), (8, 10240), (2, 8, 1024), (4096, 4096)]
    cells = [cell(shape=shape, time_us=8.0, precision="working") for shape in shapes]
    cells += [cell("mixed", (size,), time_us=time_us) for size, time_us in enumerate((2.0, 18.0))]
    cells += [cell("mixed", (2,), time_us=27.0, registers=255, spills=200)]
    cells += [cell(name, status="error") for name in ("gate", "scaled_gate", "gate_fp8")]
    cells += [cell("upcast", time_us=1.0, by_provider={"compile": {"flags": "upcast"}})]
    cells += [cell("unchecked", status="skipped")]
    (folder / "figures.json").write_text('{"figures": []}')
    page = render_page(Conclusion(findings_of(folder, cells)), folder)
    (folder / "index.html").write_text(page, encoding="utf-8")
    (folder / "other.html").write_text("")
    return folder


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test on any request, dialog or console message."""
    context = browser.new_context(offline=True)
    trouble = []

    def open_page(folder, width=1280):
        address = (folder / "index.html").as_uri()
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", lambda sent: sent.is_navigation_request() or trouble.append(sent.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert trouble == []


def column(listing, index):
    return listing.locator(f"tbody tr:visible td:nth-child({index})").all_inner_texts()


def cases_of_scale(page):
    listing = page.locator("#kernel-scale .listing").first
    listing.locator("summary").click()
    return listing


def test_the_first_screen_has_the_verdict_the_failures_and_the_losses(visit, mixed):
    page = visit(mixed)
    assert page.inner_text("h1") == "2 of 13 cells fail"
    assert "made-up reason for error" in page.locator(".failure").first.inner_text()
    assert "snakemake --cores 1" in page.locator(".failure code").first.inner_text()
    score = page.locator(".scores tbody tr").last
    assert "1 ahead · 2 behind" in score.inner_text()
    assert score.bounding_box()["y"] + score.bounding_box()["height"] < 800
    assert "1 timing flagged beats_limit" in page.inner_text("#overview")
    assert "1 slower" in page.inner_text(".callout") and "different conditions" in page.inner_text(".callout")


def test_a_failure_has_a_map_of_its_wrong_elements(visit, mixed):
    drawn = visit(mixed).locator("#overview .map path")
    box = drawn.evaluate("path => (({x, y, width, height}) => [x, y, width, height])(path.getBBox())")
    assert drawn.is_visible() and box == [2, 2, 2, 1]


def test_every_figure_loads_and_has_a_text_alternative(visit, mixed):
    images = visit(mixed).evaluate("[...document.images].map(image => [image.naturalWidth, image.alt])")
    assert len(images) == len(list(mixed.glob("figures/*.svg"))) > 10
    assert all(width > 0 and len(alt) > 40 for width, alt in images)


def test_every_link_leads_somewhere_on_the_page(visit, mixed):
    found = visit(mixed).evaluate(
        "[...document.links].map(link => document.querySelectorAll(link.hash).length)"
    )
    assert set(found) == {1}


def test_tables_sort_by_value(visit, mixed):
    listing = cases_of_scale(visit(mixed))
    listing.get_by_role("button", name="Time (µs)").click()
    assert column(listing, 3) == ["9.00", "80.0", "1,200"]
    listing.get_by_role("button", name="Time (µs)").press("Enter")
    assert column(listing, 3) == ["1,200", "80.0", "9.00"]
    listing.get_by_role("button", name="Case").click()
    assert column(listing, 1) == ["32 bfloat16", "128 float16", "1024 float16"]


def test_tables_filter_by_all_words(visit, mixed):
    listing = cases_of_scale(visit(mixed))
    for words, cases in {"float16": 2, "FLOAT16 behind": 1, "(": 0, "": 3}.items():
        listing.locator("input").fill(words)
        assert len(column(listing, 1)) == cases


def test_a_filter_finds_that_shape_or_kernel_and_no_other(visit, plain):
    page = visit(plain)
    listing = cases_of_scale(page)
    for words, shapes in {
        "8x1024": ["8x1024"],
        "4096×4096": ["4096x4096"],
        "8 x 1024 flo": ["8x1024"],
        "8": ["2x8x1024", "8x1024", "8x10240"],  # and not every row, though each takes 8.00 µs
        "2x8": ["2x8x1024"],
        "28x1024": [],
    }.items():
        listing.locator("input").fill(words)
        assert column(listing, 1) == [f"{shape} float16" for shape in shapes]
    failures = page.locator("#overview .listing")
    failures.locator("summary").click()
    for words, kernels in {"gate": ["gate"], "scaled": ["scaled_gate"], "fp8": ["gate_fp8"]}.items():
        failures.locator("input").fill(words)
        assert column(failures, 1) == kernels


def test_a_filter_is_still_applied_after_going_back(visit, plain):
    page = visit(plain)
    listing = cases_of_scale(page)
    listing.locator("input").fill("8x1024")
    page.goto((plain / "other.html").as_uri())
    page.go_back()
    listing.get_by_text("1 of 5").wait_for(timeout=5000)
    assert column(listing, 1) == ["8x1024 float16"]


@pytest.mark.parametrize("width", [390, 1280])
def test_the_overview_sorts_and_marks_what_is_behind_or_unchecked(visit, plain, width):
    scores = visit(plain, width).locator(".scores")
    scores.get_by_role("button", name="Speed-up").click()
    assert scores.locator("tbody th").all_inner_texts()[:2] == ["mixed", "scale"]
    rows = scores.locator("tbody tr")
    assert rows.first.locator(".meter .bad").first.inner_text() == "1.51×"
    assert rows.nth(1).locator(".meter .good").inner_text() == "1.88×"
    assert rows.nth(2).locator(".meter .warn").inner_text() == "15.0×"  # over a float32 baseline
    assert "5 at working precision" in rows.nth(1).inner_text()
    assert "nothing checked" in rows.last.inner_text() and "0 of 0" not in scores.inner_text()


def test_a_slow_case_has_its_cause_in_its_row_and_the_evidence_a_click_away(visit, plain):
    page = visit(plain)
    page.locator(".scores tr", has_text="mixed").get_by_role("link", name="register spills").click()
    said = page.locator(":target").inner_text()
    assert "Why 2 float16 is behind: register spills" in said and "800 bytes" in said and "Next step" in said
    cases, causes = (page.locator("#kernel-mixed .listing").nth(index) for index in (0, 1))
    for listing in (cases, causes):
        listing.locator("summary").click()
    assert column(cases, 6) == ["", "unknown", "register spills"]
    assert column(causes, 1) == ["2 float16", "1 float16"]


def test_a_tuning_with_no_rival_is_not_called_the_best(visit, plain):
    said = visit(plain).locator("#kernel-scale").text_content()
    assert "untested against any other tuning" in said and "best single" not in said


def test_a_phone_keeps_a_case_beside_its_numbers(visit, mixed):
    page = visit(mixed, 390)
    listing = cases_of_scale(page)
    page.evaluate("document.querySelectorAll('.scroll, .picture').forEach(part => part.scrollLeft = 9999)")
    cells = listing.locator("tbody tr").first.locator("td")
    name, last = cells.first.bounding_box(), cells.last.bounding_box()
    assert 0 <= name["x"] < name["x"] + name["width"] <= last["x"] < 390
    figure = page.locator("#kernel-scale .heatmap").first
    assert figure.locator("img").bounding_box()["x"] < 0 < figure.locator(".labels").bounding_box()["x"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_and_its_figures_follow_the_colour_scheme(visit, mixed, scheme):
    page = visit(mixed)
    page.emulate_media(color_scheme=scheme)
    for part in (page, page.locator("img").first):
        lightness = imread(io.BytesIO(part.screenshot()))[..., :3].mean()
        assert lightness > 0.8 if scheme == "light" else lightness < 0.2


def test_markup_in_names_and_messages_stays_text(visit, mixed):
    page = visit(mixed)
    assert page.locator("script").count() == 1
    assert page.locator("img:not(figure img)").count() == 0
    assert MARKUP in page.locator("h2").all_inner_texts()
    assert page.locator("#overview .failure").last.inner_text().count(MARKUP) == 4


@pytest.mark.parametrize("width", [360, 800])
def test_a_narrow_screen_never_scrolls_sideways(visit, mixed, width):
    page = visit(mixed, width)
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_cpu_run_shows_correctness_only(visit, tmp_path):
    cells = [cell(time_us=4321.0), cell(block=4, status="skipped")]
    page = visit(rendered(tmp_path, cells, environment=CPU, launch=True))
    assert "Correctness only" in page.locator(".notice").last.inner_text()
    text = page.locator("main").text_content()
    assert "made-up reason for skipped" in text
    assert not any(word in text for word in ("µs", "×", "4,321", "Speed-up"))


def test_a_run_where_everything_failed_lists_every_failure(visit, tmp_path):
    statuses = ["wrong", "error", "timeout"] * 4
    page = visit(
        rendered(tmp_path, [cell(block=block, status=status) for block, status in enumerate(statuses)])
    )
    assert page.inner_text("h1") == "All 12 cells fail"
    page.locator("#overview summary").click()
    assert column(page.locator("#overview .listing"), 4) == statuses
    assert "×" not in page.locator("main").text_content()


@pytest.mark.parametrize("width", [390, 1280])
def test_the_first_screen_says_which_kernel_is_furthest_behind(visit, mixed, width):
    standing = visit(mixed, width).locator(".standing")
    assert standing.inner_text() == (
        "scale is furthest behind: it loses 2 of 3 cases, "
        "and runs at 0.0125× the speed of compile at 1024 float16."
    )
    box = standing.bounding_box()
    assert box["y"] + box["height"] < 500 and box["x"] + box["width"] <= width


@pytest.mark.parametrize("width", [390, 1280])
def test_a_real_losing_case_stands_beside_its_rival(visit, tmp_path, width):
    findings = examine(load_run(ROOT / "results/reference/h200/transformer"))
    (tmp_path / "figures.json").write_text('{"figures": []}')
    (tmp_path / "index.html").write_text(render_page(Conclusion(findings), tmp_path), encoding="utf-8")
    page = visit(tmp_path, width)
    assert "unknown" not in page.inner_text(".scores")
    rows = [row.split("\t") for row in page.locator("#why-linear .rivals tr").all_inner_texts()]
    titles = {"Launches", "Programs", "Threads", "Registers", "Shared memory (KiB)", "Occupancy"}
    titles |= {"Programs in a cluster"}
    assert titles <= {row[0] for row in rows} and {len(row) for row in rows} == {3}
    assert float(rows[1][1]) > float(rows[1][2])
    assert page.inner_text("#why-linear .command").startswith("snakemake --cores ")
    listing = page.locator("#kernel-linear .listing", has_text="the kernel / its rival")
    assert listing.locator("tbody tr").count() == (findings.cases["outcome"] == "behind").sum()
    assert page.evaluate("document.documentElement.scrollWidth") == width

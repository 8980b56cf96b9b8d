"""What the manual points to exists, and the README's figures are the stored run's."""

import json
import re
import statistics
from itertools import pairwise

import pytest

from docs.manual import PAGES, inline, tokens
from kernelgrid.analysis.ranking import best_cases, rank_cells
from kernelgrid.analysis.run import load_run
from kernelgrid.config.comparison import Comparison
from kernelgrid.report import markdown
from kernelgrid.report.findings import examine
from kernelgrid.report.publish import judge
from studies import ROOT

# Llama-3-8B's layers and head, and 1,024 cached tokens, in bfloat16.
LLAMA_STEP_BYTES = 2 * (32 * 4096 * (6144 + 4096 + 3 * 14336) + 128256 * 4096 + 32 * 2 * 8 * 1024 * 128)


def links(page):
    return [each.attrs.get("href") or each.attrs["src"] for each in inline(page, "link_open", "image")]


def anchors(page):
    """As GitHub makes them."""
    titles = [text.content for before, text in pairwise(tokens(page)) if before.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    for link in links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}


def test_the_architecture_names_files_that_exist_and_every_package():
    spans = [each.content for each in inline("docs/architecture.md", "code_inline")]
    paths = {each for each in spans if "/" in each or each.endswith(".py")}
    package = ROOT / "src/kernelgrid"
    assert [each for each in paths if not (package / each).exists() and not (ROOT / each).exists()] == []
    assert {f"{each.parent.name}/" for each in package.glob("*/__init__.py")} - paths == set()


def figures_of(run):
    """For each kernel, its figures as the summary gives them, by the titles of their columns."""
    summary = markdown.summary(judge(examine(load_run(run)), Comparison(), run))
    titles, _, *rows = (
        line.strip("| ").split(" | ") for line in summary.splitlines() if line.startswith("|")
    )
    return {row[0]: dict(zip(map(str.lower, titles), row, strict=True)) for row in rows}


def assert_shown(rows, *pages):
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    for page in pages:
        assert table in (ROOT / page).read_text(encoding="utf-8"), table


def test_the_kernels_figures_are_the_reference_runs():
    h100, h200 = (ROOT / "results/reference" / each for each in ("h100", "h200"))
    own, fresh = figures_of(h200) | figures_of(h200 / "transformer"), figures_of(h100 / "fresh")
    columns = [(own, "speed-up"), (own, "worst"), (own, "of limit"), (fresh, "speed-up"), (fresh, "worst")]
    assert_shown(
        [(name, *(run[name][title] if name in run else "–" for run, title in columns)) for name in own],
        "docs/performance.md",
    )


def test_the_figures_of_the_hardest_matmuls_are_the_stored_ones():
    run = load_run(ROOT / "results/reference/h100/matmuls")
    cases = best_cases(run, rank_cells(run))
    speedups = cases.groupby([cases["kernel"] != "linear", cases["case"].str.contains("tf32")])["speedup"]
    titles = ["`linear`, from 17 to 1,024 rows"]
    titles += [f"`batch_matmul`, aligned, {each}" for each in ("in half precision", "under TF32")]
    figures = [(f"{statistics.geometric_mean(each):.2f}×", f"{each.min():.2f}×") for _, each in speedups]
    assert_shown([(title, *each) for title, each in zip(titles, figures, strict=True)], "docs/performance.md")


def test_the_figures_of_a_models_steps_are_the_stored_ones():
    stored = json.loads((ROOT / "results/reference/h100/in_a_model.json").read_text())
    rows = []
    for name, step in stored["steps"].items():
        called, graph = step["called_us"], step["graph_us"]
        ratios = [
            rival_us / times["bundled"]
            for times in (called, graph)
            for rival_us in (times["torch"], min(times["compile"], times["max_autotune"]))
        ]
        rows.append((name, f"{graph['bundled'] / 1e3:.2f} ms", *(f"{each:.2f}×" for each in ratios)))
    assert_shown(rows, "docs/performance.md")
    hosts = [(name, f"{ours:.1f}", f"{theirs:.1f}") for name, (theirs, ours) in stored["host_us"].items()]
    assert_shown(hosts, "docs/performance.md")


def test_the_figures_of_the_patched_llama_are_the_stored_ones():
    run = load_run(ROOT / "results/reference/h200/llama")
    times = run.measurements[run.measurements["variant"] == "bundled"].set_index("provider")
    rows = []
    for title, provider in (("as it comes", "eager"), ("with the bundled kernels", "kernel")):
        rates = [1e6 / times.loc[provider, each] for each in ("host_us", "time_us")]
        share = rates[1] * LLAMA_STEP_BYTES / 1e9 / run.ceiling("memory_peak")
        rows.append((title, *(f"{each:.0f} tokens/s" for each in rates), f"{share:.0%}"))
    assert_shown(rows, "README.md", "docs/performance.md")

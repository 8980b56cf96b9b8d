"""From a results folder to the page and the three text files beside it."""

from pathlib import Path

from kernelgrid.analysis.findings import Findings
from kernelgrid.analysis.run import load_run
from kernelgrid.compare.changes import compare_runs
from kernelgrid.compare.settings import Comparison, RunNotFoundError, find_run
from kernelgrid.report import markdown, terminal
from kernelgrid.report.page import render_page
from kernelgrid.report.verdict import Verdict
from kernelgrid.store import StoreError, replacing


def judge(findings: Findings, comparison: Comparison, shelf: Path, stored_in: str = "") -> Verdict:
    """A baseline that cannot be read costs the comparison, not the report. `shelf` holds the named runs."""
    if not comparison.baseline:
        return Verdict(findings, stored_in=stored_in)
    try:
        baseline = load_run(find_run(comparison.baseline, shelf))
    except (RunNotFoundError, StoreError) as error:
        return Verdict(findings, comparison_problem=str(error), stored_in=stored_in)
    return Verdict(findings, compare_runs(baseline, findings.run, comparison), stored_in=stored_in)


def publish(
    verdict: Verdict, *, figures: Path, templates: Path, page: Path, summaries: Path, fail_on_regression: bool
) -> None:
    files = {
        page: render_page(verdict, figures, templates),
        summaries / "summary.txt": terminal.summary(verdict, page),
        summaries / "summary.md": markdown.summary(verdict),
        summaries / "failed.txt": terminal.reasons_to_fail(verdict, fail_on_regression),
    }
    for path, text in files.items():
        with replacing(path) as scratch:
            scratch.write_text(text, encoding="utf-8", newline="\n")

"""What the stages after measuring depend on beside their input files, as one hash each."""

from pathlib import Path

from kernelgrid.compare.settings import Comparison, RunNotFoundError, find_run
from kernelgrid.plan.layout import LIBRARY, RESULTS
from kernelgrid.spec import Plan, digest, digest_files

# Not `.html`: in a checkout, generated pages lie beside their templates.
_TEMPLATES = (".j2", ".css", ".js")


def stage_digests(plan: Plan, comparison: Comparison, workflow: Path) -> dict[str, str]:
    def code(script: str, *packages: str) -> str:
        modules = (file for package in packages for file in (LIBRARY / package).rglob("*.py"))
        return digest_files([*workflow.glob(f"scripts/{script}.py"), *LIBRARY.glob("*.py"), *modules])

    templates = digest_files(file for file in (workflow / "report").rglob("*") if file.suffix in _TEMPLATES)
    cells = sorted((each.cell.key, each.experiment, each.status, each.reason) for each in plan.cells)
    aggregate = digest([cells, plan.tasks, plan.environment, code("aggregate", "tables")])
    validate = digest([aggregate, plan.tolerances, code("validate", "tables")])
    plot = digest([validate, code("plot", "analysis", "report")])
    report = digest(
        [plot, code("report", "compare"), templates, comparison.model_dump(), _baseline(comparison)]
    )
    return {"aggregate": aggregate, "validate": validate, "plot": plot, "report": report}


def _baseline(comparison: Comparison) -> str:
    if not comparison.baseline:
        return ""
    try:
        return digest_files(find_run(comparison.baseline, Path(RESULTS)).glob("*.parquet"))
    except RunNotFoundError as error:  # The report shows this message in place of the comparison.
        return str(error)

"""What the stages after measuring depend on beside their input files, as one hash each."""

from pathlib import Path
from typing import Any

from kernelgrid.plan.layout import LIBRARY
from kernelgrid.spec import Plan, digest, digest_files

_BEFORE_THE_REPORT = {"plan", "worker", "measure", "launch", "tables"}


def stage_digests(plan: Plan, report_settings: Any, workflow: Path) -> dict[str, str]:
    def code(script: str, files: list[Path]) -> str:
        return digest_files([*(workflow / "scripts").glob(f"{script}.py"), *files])

    shared = list(LIBRARY.glob("*.py"))
    tables = shared + _files(LIBRARY / "tables")
    folders = (each for each in LIBRARY.iterdir() if each.is_dir() and each.name not in _BEFORE_THE_REPORT)
    drawing = shared + [file for folder in folders if folder.name != "workflow" for file in _files(folder)]
    page = workflow / "report"
    templates = [
        file for file in _files(page) if file.relative_to(page).parts[0] not in ("figures", "index.html")
    ]
    cells = sorted((each.cell.key, each.experiment, each.status, each.reason) for each in plan.cells)
    aggregate = digest([cells, plan.tasks, plan.environment, code("aggregate", tables)])
    validate = digest([aggregate, plan.tolerances, code("validate", tables)])
    plot = digest([validate, report_settings, code("plot", drawing)])
    report = digest([plot, code("report", templates)])
    return {"aggregate": aggregate, "validate": validate, "plot": plot, "report": report}


def _files(folder: Path) -> list[Path]:
    files = (file for file in folder.rglob("*") if file.suffix != ".pyc" and not file.name.startswith("."))
    return [file for file in files if file.is_file() and "__pycache__" not in file.parts]

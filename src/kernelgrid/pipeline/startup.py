"""Opening the study as the Snakefile is parsed, and preparing for its jobs."""

import os
import sys
from pathlib import Path
from typing import Any

from snakemake.logging import logger

from kernelgrid.atomic import has_room
from kernelgrid.compat import snakemake_scheduler as scheduling
from kernelgrid.compat import snakemake_workflow as snakemake
from kernelgrid.config.document import as_typed
from kernelgrid.paths import CELLS, RESULTS
from kernelgrid.pipeline import searching
from kernelgrid.pipeline.progress import ProgressFilter
from kernelgrid.pipeline.submissions import keep_cases_together
from kernelgrid.pipeline.targets import CLOSING_RULES
from kernelgrid.planning import damage
from kernelgrid.planning.environment import Software, absent_gpu, installed_software, pinned_software
from kernelgrid.planning.prune import prune
from kernelgrid.planning.remembered import remember_config
from kernelgrid.planning.stamps import drop_stamps
from kernelgrid.planning.study import Study, load_study, plan_study, plan_unsaved, save_study
from kernelgrid.prerequisites import check_build_tools, check_versions
from kernelgrid.user_errors import UserError, exit_on_error

# Cluster jobs parse the Snakefile again, on other hardware and maybe after the user's next edit.
# They get the submitter's plan through this config key, which Snakemake passes on to them.
_HANDOVER = "planned_study"
# Each compiling process takes some seconds to start, and holds a GPU context and one case's tensors.
_MANY_JOBS, _MOST_SPARE_CORES = 30, 15
# A worker serves these one at a time, however many have been started.
_SERVED_IN_TURN = frozenset({"measure", "ceilings", "launch"})


@exit_on_error()
def open_study(workflow: Any, home: Path) -> Study:
    """The study of the working directory. Ends the process with one message if it cannot be planned."""
    if handed_over := snakemake.given_config(workflow)[0].get(_HANDOVER):
        study = load_study(handed_over)
    else:
        for note in [] if snakemake.uses_conda(workflow) else check_versions():
            logger.warning(f"Note: {note}")
        request = _request(workflow, home)
        # Snakemake can start no job on a full disk, so this cannot wait for the rule.
        if "prune" in sys.argv and _disk_is_full() and "prune" in snakemake.command_line_targets():
            print(prune(plan_unsaved(*request), dry_run=snakemake.is_dry_run(workflow)), flush=True)
            if snakemake.command_line_targets() == {"prune"}:
                os._exit(0)  # Snakemake would fail to write its log.
        tuning = "tune" in sys.argv and "tune" in snakemake.command_line_targets()
        study = plan_study(*request, logger.warning, tuning)
        snakemake.hand_to_jobs(workflow, _HANDOVER, save_study(study))
    # Here and not in a profile, where any --resources would drop it and let timings overlap.
    snakemake.limit_resource(workflow, "gpu", study.gpus)
    snakemake.limit_resource(workflow, "turn", 1)
    if snakemake.is_main_process(workflow):
        snakemake.filter_terminal(workflow, ProgressFilter(logger.info, _progress_interval_s()))
        keep_cases_together(study)
    elif snakemake.is_on_a_node(workflow):
        # No hook runs on a node, and an inherited value would name a process of another host.
        os.environ["KERNELGRID_RUN"] = str(os.getpid())
        snakemake.run_as_one_step(workflow)
    return study


@exit_on_error()
def after_searches(workflow: Any, before: Study, home: Path) -> Study:
    """Plans again, now with the finalists, and prepares for their jobs as `start_run` does."""
    study = plan_study(*_request(workflow, home), lambda _: None, tuning=True)
    if study.searches != before.searches:
        raise UserError("a kernel or the config changed during the search; run `tune` again")
    snakemake.hand_to_jobs(workflow, _HANDOVER, save_study(study))
    for line in searching.summary(study):
        logger.info(line)
    keep_cases_together(study)
    forced = snakemake.is_forced(workflow, "measure", ())
    missing = [path for path in study.outputs if forced or not Path(path).exists()]
    count = sum(path.startswith(CELLS) for path in missing)
    logger.info(f"Check and time {count} cells", extra={"cells_to_come": count})
    if snakemake.runs_here(workflow):
        _use_spare_cores(workflow, study, ["measure"] * len(missing))
    _remember(workflow, study)
    damage.set_aside(filter(damage.is_truncated, study.damaged))
    drop_stamps((), measuring=True)
    return study


def start_run(workflow: Any, study: Study, home: Path) -> None:
    """Called once jobs are about to run, so never in a dry run."""
    jobs = snakemake.jobs_to_run(workflow)
    measures = [job for job in jobs if job.on_gpu]
    if measures and snakemake.runs_here(workflow):
        _require_this_host(study, _software(workflow, home))
        _use_spare_cores(workflow, study, [job.rule for job in measures])
    if not snakemake.targets(workflow) <= {"prune", "save", "render", "history"}:
        _remember(workflow, study)
    if searches := [job for job in jobs if job.rule == "search"]:
        searching.forget(study, [job.outputs[0] for job in searches if job.forced])
        searching.follow_progress(study, logger.info, _progress_interval_s())
    remade = [path for job in measures for path in job.outputs]
    drop_stamps({job.rule for job in jobs}, measuring=not set(remade).isdisjoint(study.outputs))
    damage.set_aside(filter(damage.is_truncated, {*study.damaged, *(p for p in remade if ".parquet" in p)}))
    # A spare is only for a result that Snakemake deleted along with a cancelled submission.
    lost = [path for job in measures if not job.forced for path in job.outputs]
    damage.drop_spares(but_for=() if snakemake.runs_here(workflow) else lost)
    scheduling.survive_sigterm(snakemake.scheduler(workflow))
    scheduling.go_on_after(snakemake.scheduler(workflow), CLOSING_RULES)
    if snakemake.runs_here(workflow):
        os.environ["KERNELGRID_RUN"] = str(os.getpid())
        scheduling.speed_up_local_jobs(snakemake.scheduler(workflow))


def end_run(study: Study) -> None:
    """So that a result which the user deletes is measured again."""
    for path in study.outputs:
        if Path(path).exists():
            damage.drop_spare(path)


def _request(workflow: Any, home: Path) -> tuple[list[Path], Any, Software, Path]:
    return _config_files(workflow), as_typed(*_given_by_the_user(workflow)), _software(workflow, home), home


def _given_by_the_user(workflow: Any) -> tuple[dict[str, Any], list[str]]:
    overrides, words = snakemake.given_config(workflow)
    return overrides, [word for word in words if not word.startswith(f"{_HANDOVER}=")]


def _remember(workflow: Any, study: Study) -> None:
    remember_config(_config_files(workflow), *_given_by_the_user(workflow), study.plan_path)
    searching.publish_accounts(study)


def _progress_interval_s() -> float:
    return 2 if sys.stderr.isatty() else 10


def _disk_is_full() -> bool:
    return not all(has_room(folder) for folder in (".", RESULTS) if Path(folder).is_dir())


@exit_on_error()
def _require_this_host(study: Study, software: Software) -> None:
    """Otherwise every cell would be stored as the kernel's error."""
    if problem := absent_gpu(study.config, software):
        raise UserError(problem)
    if study.plan.environment.device != "cpu" and not software.conda:
        check_build_tools()


def _use_spare_cores(workflow: Any, study: Study, rules: list[str]) -> None:
    spare_cores = min(snakemake.cores(workflow) // study.gpus - 1, _MOST_SPARE_CORES)
    if spare_cores > 0 and len(rules) >= _MANY_JOBS and _SERVED_IN_TURN.issuperset(rules):
        scheduling.queue_a_second_job(snakemake.scheduler(workflow))
        if study.plan.environment.device != "cpu":
            os.environ["KERNELGRID_SPARE_CORES"] = str(spare_cores)


def _config_files(workflow: Any) -> list[Path]:
    (given, replaces), default = snakemake.given_config_files(workflow), Path("config.yaml")
    if (given or "experiments" in snakemake.given_config(workflow)[0]) and (replaces or not default.exists()):
        return given
    return [default, *given]


def _software(workflow: Any, home: Path) -> Software:
    conda = snakemake.uses_conda(workflow)
    return pinned_software(home / "envs" / "measure.yaml") if conda else installed_software()

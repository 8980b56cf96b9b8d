"""Filling Triton's and torch.compile's disk caches on several cores, before anything is timed.

Nothing here is a result. A case that fails is passed over, and its own job then says why.
"""

import copy
import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Any

from kernelgrid.measure.cell import Report, Session, bare_kernel, draw, open_operator
from kernelgrid.measure.providers import baselines
from kernelgrid.spec import Cell
from kernelgrid.worker.child import die_with_parent


def compile_ahead(perform: Callable[..., None], cells: list[Cell], processes: int, timeout_s: float) -> None:
    """Must run in a process that has not touched the GPU, since it forks."""
    # An autotuned kernel has no tuning here, and must not choose its own while others load the GPU.
    cases = [
        list(same) for _, same in groupby((each for each in cells if each.tuning), lambda each: each.case)
    ]
    context = multiprocessing.get_context("fork")
    taken = context.Value("i", 0)

    def take_cases() -> None:
        die_with_parent()
        fields: dict[str, Any] = {}
        while not fields.get("retire"):
            with taken.get_lock():
                taken.value = count = taken.value + 1
            if count > len(cases):
                return
            signal.setitimer(signal.ITIMER_REAL, timeout_s)  # ends this process if the case hangs
            perform("compile", cases[-count], 1, fields.update)

    helpers = [context.Process(target=take_cases) for _ in range(min(processes, len(cases)))]
    for helper in helpers:
        helper.start()
    for helper in helpers:
        helper.join()


def compile_case(session: Session, cells: list[Cell], report: Report) -> None:
    session.turn_to(cells[0])
    with suppress(Exception, SystemExit):
        operator = open_operator(cells[0])
        with operator.file.running(operator.case):
            inputs = draw(operator, cells[0].seed)
            for cell in cells:
                with suppress(Exception):
                    bare_kernel(operator, cell, inputs)[0]()
            baselines(operator, session.case_key, inputs, backend=_compile_but_run_eagerly)
    session.tainted = not session.device.is_alive()


def _compile_but_run_eagerly(graph: Any, example_inputs: list[Any]) -> Any:
    """Inductor tunes a kernel on its first run and keeps the choice, which a busy GPU would spoil."""
    from torch._inductor.compile_fx import compile_fx

    eager = copy.deepcopy(graph)
    compile_fx(graph, example_inputs)
    return eager.forward

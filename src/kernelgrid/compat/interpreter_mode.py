"""The interpreter for kernels that were defined while it was off. Triton itself decides at the definition."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from kernelgrid.compat.private import require

_KEPT = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
# By id, because a JITFunction's hash would be computed, and kept, from the interpreter's language.
_twins: dict[int, tuple[JITFunction, InterpretedFunction]] = {}
_open: list[tuple[ExitStack, set[Autotuner]]] = []


@contextmanager
def switched_on() -> Iterator[None]:
    """Inside, every kernel is interpreted. Afterwards each compiles and autotunes as if it had never run."""
    if _open or (triton.knobs.runtime.interpret and isinstance(tl.sum, InterpretedFunction)):
        yield
        return
    tune = Autotuner.run

    def tune_aside(tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        set_aside(tuner)
        return tune(tuner, *args, **kwargs)

    methods = {name: each for name, each in vars(tl.tensor).items() if isinstance(each, JITFunction)}
    with ExitStack() as stack:
        stack.enter_context(triton.knobs.runtime.scope())
        triton.knobs.runtime.interpret = True
        for owner, name, value in (
            (JITFunction, "run", lambda self, *args, **kwargs: _twin(self).run(*args, **kwargs)),
            (JITFunction, "__call__", lambda self, *args, **kwargs: _twin(self)(*args, **kwargs)),
            (Autotuner, "run", tune_aside),
            (interpreter, "InterpretedFunction", JITFunction),  # for kernels that are defined meanwhile
            *((tl.tensor, name, partialmethod(each)) for name, each in methods.items()),
        ):
            stack.enter_context(patch.object(owner, name, value))
        _open.append((stack, set()))
        stack.callback(_open.clear)
        yield


def set_aside(tuner: Autotuner) -> None:
    """Keeps what the interpreter chooses apart from what the autotuner has measured on a GPU."""
    for stack, known in _open:
        if tuner not in known:
            known.add(tuner)
            own = {"cache": {}, "cache_results": False, "do_bench": lambda call, quantiles: [0.0, 0.0, 0.0]}
            stack.enter_context(patch.dict(vars(tuner), own))


def _twin(function: JITFunction) -> InterpretedFunction:
    if id(function) not in _twins:
        twin = InterpretedFunction(function.fn, **{name: require(function, name) for name in _KEPT})
        twin.pre_run_hooks = require(function, "pre_run_hooks")
        _twins[id(function)] = function, twin
    return _twins[id(function)][1]

"""What a kernel is timed against. A baseline that fails, or is too slow, is left out with a note."""

import gc
import signal
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch

from kernelgrid.compat.inductor import Declined, compiled, compiling
from kernelgrid.contract.operator import Operator
from kernelgrid.device import open_device
from kernelgrid.failures import FileError, describe
from kernelgrid.tensors import Home, Inputs
from kernelgrid.timing import copies
from kernelgrid.timing.providers import cause, not_timed
from kernelgrid.timing.survey import MOST_OPERATORS, Survey, survey
from kernelgrid.timing.timers import Call

COMPILED = {"compile": "default", "max_autotune": "max-autotune-no-cudagraphs"}
_RESERVED = ("kernel", "eager", "compile", *copies.NAMES)
# These keep a cell inside the default timeout. The first call may compile and tune.
FIRST_CALL_S, CALL_S = 50.0, 2.0


class _TooSlow(BaseException):
    """Not an Exception, which the interrupted code might swallow."""


@dataclass
class _Known:
    """What the cells of one case need not find out again."""

    survey: Survey | None = None
    survey_s: float = 0
    too_slow: dict[str, str] = field(default_factory=dict)


@lru_cache(maxsize=1)
def _known(case_key: str) -> _Known:
    return _Known()


@dataclass
class Baselines:
    calls: dict[str, Call] = field(default_factory=dict)  # warmed up
    lost: dict[str, str] = field(default_factory=dict)  # why each of the others is missing

    @property
    def notes(self) -> list[str]:
        return [not_timed(*each) for each in self.lost.items()]


def surveyed(operator: Operator, case_key: str, inputs: Inputs) -> Survey:
    """Once for each case, it runs the eager baseline on these inputs."""
    known = _known(case_key)
    if known.survey is None:
        known.survey, start = Survey(), time.perf_counter()
        try:
            with _limited(FIRST_CALL_S):
                known.survey = survey(operator.as_called(operator.baseline), inputs, operator.case.dtype)
        except _TooSlow as error:
            known.too_slow["eager"] = str(error)
        known.survey_s = time.perf_counter() - start
    return known.survey


def load_baselines(operator: Operator, case_key: str, inputs: Inputs, wanted: Collection[str]) -> None:
    """The slow part of `baselines`, for a GPU that others use: nothing runs that might tune itself."""
    if "compile" in wanted and not operator.file.optional("baseline"):
        baselines(operator, case_key, inputs, ["compile"])
        open_device(operator.case.device.type).release_surplus()
    if "peers" in wanted:
        with suppress(Exception):
            _peers(operator, inputs)


def _peers(operator: Operator, inputs: Inputs) -> dict[Any, Any]:
    return operator.file.optional("peers", lambda *_: {})(*inputs[: len(inputs) - operator.case.backward])


def baselines(
    operator: Operator,
    case_key: str,
    inputs: Inputs,
    wanted: Collection[str],
    restore: Call | None = None,
    home: Home = nullcontext,
) -> Baselines:
    found, too_slow, plain = Baselines(), _known(case_key).too_slow, operator.baseline
    functions = {"eager": plain} if "eager" in wanted else {}
    if modes := {name: mode for name, mode in COMPILED.items() if name in wanted}:
        if surveyed(operator, case_key, inputs).operators > MOST_OPERATORS:
            too_slow |= dict.fromkeys(modes, f"it would unroll over {MOST_OPERATORS:,} operators")
        try:
            functions |= {name: compiled(plain, case_key, mode) for name, mode in modes.items()}
        except Exception as error:
            found.lost |= dict.fromkeys(modes, cause(error))
    try:
        with home():
            peers = _peers(operator, inputs) if "peers" in wanted else {}
    except Exception as error:
        peers, found.lost["peers"] = {}, f"peers() raised {describe(error)}"
    if taken := [name for name in peers if name in (*_RESERVED, *modes)]:
        raise FileError(f"a peer is named {taken[0]!r}; {', '.join(_RESERVED)} are taken")

    for name, function in (functions | {str(name): peer for name, peer in peers.items()}).items():
        if name in modes and "eager" in too_slow:
            too_slow.setdefault(name, "eager is too slow to be compiled")
        if name in too_slow:
            found.lost[name] = too_slow[name]
            continue
        call = partial(operator.as_called(function), *inputs)
        try:
            with compiling(plain, case_key, modes[name]) if name in modes else nullcontext():
                earlier_s = _known(case_key).survey_s if name == "eager" else 0
                _warm_up(call, restore, operator.case.device, earlier_s)
            found.calls[name] = call
            continue
        except _TooSlow as error:
            found.lost[name] = too_slow[name] = str(error)
        except Declined as error:
            found.lost[name] = str(error)
        except Exception as error:
            found.lost[name] = cause(error)
        if operator.case.device.type != "cpu":
            gc.collect()
            torch.get_device_module(operator.case.device).empty_cache()
    return found


def _warm_up(call: Call, restore: Call | None, device: torch.device, earlier_s: float) -> None:
    """Only a second slow call shows that the time does not go into compiling."""

    def seconds(limit_s: float) -> float:
        if restore:
            restore()
        start = time.perf_counter()
        with _limited(limit_s):
            call()
            torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    if (earlier_s > CALL_S or seconds(FIRST_CALL_S) > CALL_S) and seconds(2 * CALL_S) > CALL_S:
        raise _TooSlow(f"a call takes over {CALL_S:g} s")


@contextmanager
def _limited(seconds: float) -> Iterator[None]:
    """By the processor's time, so that waiting for one's turn does not count."""

    def interrupt(*_: Any) -> None:
        raise _TooSlow(f"it was stopped after {seconds:g} s")

    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    before = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)

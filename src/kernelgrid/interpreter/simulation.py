"""Without a GPU, what a GPU would show: autotuning, the compiler's verdict, and races between programs."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from triton import Config
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import InterpreterError

from kernelgrid.backend.tensors import extent
from kernelgrid.contract.failures import SMALL_DOT, KernelFault, Unsuitable, describe, innermost
from kernelgrid.interpreter import compile_check, hooks, repairs
from kernelgrid.interpreter.fallbacks import FallbackWatch
from kernelgrid.interpreter.races import Race, Waiting, watch_launch

MOST_CONFIGS = 16
MOST_ACCESSES = 30_000  # loads and stores over all configs, each about a millisecond in the interpreter
_TARGET = "gfx942" if torch.version.hip else "sm_90"
_ASKS_FOR_A_GPU = re.compile(
    "0 active drivers|not compiled with CUDA|no NVIDIA driver|No (CUDA|HIP) GPUs|Expected a cuda device"
)
_KERNELS_OWN = (AssertionError, MemoryError)  # any other error in code that compiles is the interpreter's


@dataclass
class Simulation:
    """What `watching` has found during one call of a kernel."""

    notes: list[str] = field(default_factory=list)
    configs: int = 0  # the most that any autotuner has to be tried with
    distinct: int = 0  # the most that any has
    accesses: int = 0
    chosen: list[str] = field(default_factory=list)  # the config that each autotuner was given

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@contextmanager
def watching(config: int = 0) -> Iterator[Simulation]:
    """Around a kernel's call in the interpreter. Each autotuner benchmarks and takes its config `config`.

    Raises KernelFault for what would fail on a GPU, and Unsuitable for right code that only a GPU can run,
    which includes a wrapper that falls back to torch on a CPU.
    """
    if failure := repairs.repair():
        raise Unsuitable(failure)
    seen, fallbacks = Simulation(), FallbackWatch()

    def launch(*args: Any, **kwargs: Any) -> _NoBinary:
        with fallbacks.launching():
            return _launch(seen, *args, **kwargs)

    try:
        with (
            hooks.launches(launch),
            hooks.autotuning(partial(_in_turn, seen, config), remember=config == 0),
            fallbacks,
        ):
            yield seen
    except (RuntimeError, AssertionError, ValueError) as error:
        if _ASKS_FOR_A_GPU.search(str(error)):
            raise Unsuitable(
                f"needs a GPU: the kernel's host code asks for one ({describe(error)})"
            ) from error
        raise
    if reason := fallbacks.fallback():
        raise Unsuitable(f"needs a GPU: {reason}")
    seen.configs = min(seen.distinct, MOST_CONFIGS, max(MOST_ACCESSES // (seen.accesses + 1), 2))
    if config == 0 and seen.configs < seen.distinct:
        seen.note(f"{seen.configs} of {seen.distinct} autotune configs were checked")


def _in_turn(seen: Simulation, index: int, configs: list[Config]) -> list[Config]:
    """The configs, starting at number `index`. Of those that differ only in warps or stages, one."""
    firsts: dict[str, Config] = {}
    for each in configs:
        firsts.setdefault(repr((each.kwargs, each.pre_hook)), each)
    distinct = list(firsts.values())
    count = min(len(distinct), MOST_CONFIGS)
    seen.distinct = max(seen.distinct, len(distinct))
    start = index % count * (len(distinct) - 1) // max(count - 1, 1)
    seen.chosen.append(", ".join(f"{name}={value}" for name, value in distinct[start].kwargs.items()))
    return distinct[start:] + distinct[:start]


class _NoBinary:
    """In place of the compiled kernel that a launch returns."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unsuitable(f"needs a GPU: the kernel's host code reads `{name}` of a compiled kernel")


def _launch(
    seen: Simulation,
    run: Callable[..., Any],
    function: Any,
    /,
    *args: Any,
    grid: Any,
    warmup: bool,
    **kwargs: Any,
) -> _NoBinary:
    """Compiles one launch for a GPU, and runs it in the interpreter while looking for races."""
    name = function.__name__
    compiles, refusal = _compile(seen, function, args, kwargs)
    if isinstance(refusal, CompileTimeAssertionFailure):  # the author's own check, which autotuning expects
        raise refusal
    try:
        launch = partial(run, function, *args, grid=grid, warmup=warmup, **kwargs)
        watched = watch_launch(launch)
    except Exception as error:
        cause = innermost(error)
        if refusal:
            raise refusal from refusal.__cause__
        if isinstance(cause, Waiting):
            reason = f"a program of {name} waits for a later one, and the interpreter runs them in turn"
            raise Unsuitable(f"needs a GPU: {reason}") from error
        is_interpreters = isinstance(error, InterpreterError) and not isinstance(cause, _KERNELS_OWN)
        if compiles and is_interpreters:
            reason = f"{name} compiles, but the interpreter cannot run it ({describe(cause)})"
            raise Unsuitable(f"needs a GPU: {reason}") from error
        raise
    if refusal:
        raise KernelFault(f"{name} does not compile for {_TARGET}: {_explain(refusal)}") from refusal
    seen.accesses += watched.accesses
    if not watched.whole:
        seen.note(f"{name} loads too much to keep, so only its first loads were watched for races")
    if watched.race:
        named = dict(zip(function.arg_names, args, strict=False)) | kwargs
        raise KernelFault(f"a race in {name}: {_describe_race(watched.race, named)}")
    return _NoBinary()


def _compile(
    seen: Simulation, function: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[bool, Exception | None]:
    """Whether the launch compiles for some GPU, and the error if that is the kernel's fault."""

    def failure(target: str) -> Exception | None:
        try:
            compile_check.compile_launch(function, target, args, kwargs)
        except Exception as error:
            return error
        return None

    if (error := failure(_TARGET)) is None:
        return True, None
    ours = "it calls a jit function in a way that we cannot follow" * ("Interpreted" in str(innermost(error)))
    if reason := ours or compile_check.unusable(_TARGET):
        seen.note(f"{function.__name__} was not compiled for a GPU: {reason}")
        return False, None
    # AMD's compiler pads a small tl.dot, which does not make such a kernel one for AMD.
    if SMALL_DOT not in describe(error):
        for target in compile_check.TARGETS:
            if target != _TARGET and failure(target) is None:
                seen.note(
                    f"{function.__name__} compiles for {target} and not for {_TARGET}: {describe(error)}"
                )
                return True, None
    return False, error


def _explain(error: BaseException) -> str:
    """The compiler's message, and the line that it is about."""
    line, cause = "", error
    while hasattr(cause, "src") and hasattr(node := getattr(cause, "node", None), "lineno"):
        line = f", in `{cause.src.splitlines()[node.lineno - 1].strip()}`"  # type: ignore[union-attr]
        cause = cause.__cause__ or Exception()
    constant = "'int' object has no attribute" in describe(error) or "'constexpr' object" in describe(error)
    return describe(error) + line + "; an integer argument of 1 is compiled as a constant" * constant


def _describe_race(race: Race, arguments: dict[str, Any]) -> str:
    place = "one address"
    for name, tensor in arguments.items():
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            offset = (race.address - tensor.data_ptr()) // tensor.itemsize
            if 0 <= offset < extent(tensor):
                place = f"{name} + {offset}"
    one, other = race.programs
    if race.both_store:
        return f"programs {one} and {other} store different values to {place}, in no fixed order on a GPU"
    return (
        f"program {one} stores to {place}, which program {other} reads, and the result depends on their order"
    )

"""A problem and a solution in KernelBench's format, as what a kernel file defines."""

import copy
import fcntl
import math
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kernelgrid.backend.settings import MATMUL, apply_settings
from kernelgrid.backend.tensors import (
    Inputs,
    copy_of,
    floats_in,
    generator_states,
    map_tensors,
    same_bits,
    tensors_in,
)
from kernelgrid.compat.torch_dispatch import OperatorMode, traits_of
from kernelgrid.contract.failures import FileError, Unsuitable, UsageError, classify
from kernelgrid.contract.kernel_file import Case, KernelFile, run_file
from kernelgrid.contract.modules import is_dense, values_restored
from kernelgrid.contract.solution_patches import Patches
from kernelgrid.contract.weights import Copies, WeightMatch, constant_of, match_weights, vary_constants
from kernelgrid.store.spec import digest, label
from kernelgrid.text import spelling

_WEIGHTS_SEED = 42  # not a cell's seed, or the inputs would repeat the weights
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_DROPPING = (*_DROPOUTS, nn.AlphaDropout, nn.FeatureAlphaDropout, nn.RNNBase, nn.MultiheadAttention, nn.RReLU)

# A check takes about 13 times as much memory as the inputs.
_MOST_BYTES_ON_CPU = 512 << 20
_FACTORIES = (torch.rand, torch.randn, torch.randint, torch.empty, torch.zeros, torch.ones, torch.full)

_SCALE = 16  # takes [0, 1) past the bends of the usual activations, and stays in the range of exp
# From the widest. The zero is off centre, or sums would cancel.
_SPREADS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "signed and scaled": lambda x: (x - x.max() * 0.4) * _SCALE,
    "scaled": lambda x: x * _SCALE,
    "signed": lambda x: x - x.max() * 0.4,
}
# On a GPU these end the process for a value outside their range, where others give NaN.
_ASSERTING = ("binary_cross_entropy", "bernoulli", "multinomial", "poisson", "normal", "_assert_async")

_READS_VALUES = ("item", "tolist", "numpy", "data_ptr", "__array__", "__float__", "__int__", "__bool__")


@dataclass(frozen=True)
class _Models:
    problem: nn.Module
    solution: nn.Module
    reference: nn.Module  # the problem's model, which leaves its inputs alone
    overwritten: tuple[int, ...]  # the inputs that the problem's model updates in place
    match: WeightMatch
    spreads: dict[int, str]  # by the position of an input tensor, how its later draws are changed
    buffers: list[tuple[torch.Tensor, torch.Tensor]]  # those that both models have, each with its memory


class Pair:
    """The files are run when a case begins, and the models are made when it first needs them."""

    def __init__(
        self, problem: str | os.PathLike[str], solution: str | os.PathLike[str], evaluate: bool
    ) -> None:
        self.paths = _absolute(problem), _absolute(solution)
        self.evaluate = evaluate
        self.files: list[KernelFile] = []  # the problem, and then the solution
        self.shared_names: dict[str, Any] = {}  # the problem's, as it defines them
        self.case: Case | None = None
        self.models: _Models | None = None
        self.patches = Patches()
        self.own_sizes: dict[tuple[ModuleType, str], int] = {}
        self.first_seed: int | None = None

    @property
    def problem(self) -> ModuleType:
        return self.files[0].module

    def declared(self, name: str) -> Any:
        """A kernel file's module-level `__getattr__`."""
        match name:
            case "context" | "inputs":
                return getattr(self, name)
            case "kernel":
                return self._built().solution
            case "reference":
                return self._built().reference
            case "baseline" if self._built().overwritten:
                return self._built().problem
            case "IN_PLACE":
                return self._built().overwritten
            case "weight_match":
                return self._built().match
            case "kernelbench_notes":
                ways = dict.fromkeys(self._built().spreads.values())
                return [f"the fresh inputs are {', or '.join(ways)}"] if ways else []
        raise AttributeError(name)

    @contextmanager
    def context(self, case: Case) -> Iterator[None]:
        with _GpuOnCpu(self.paths) if case.device.type == "cpu" else nullcontext():
            self._load_problem(case)
            if case != self.case:
                if case.device.type == "cpu":  # before the solution, which may take minutes to compile
                    with torch.random.fork_rng([]), _Budget(self.problem):
                        self.problem.get_inputs()
                self.case, self.models = case, None
            self._load_solution(case)
            # The constructor's extensions may depend on the sizes.
            with _own_build_folder(*self.paths, dict(case.dims)), torch.no_grad():
                try:
                    yield
                finally:  # a check moves them into memory of its own
                    for buffer, memory in self.models.buffers if self.models else ():
                        buffer.data = memory

    def inputs(self, case: Case) -> Inputs:
        """Under the first seed, whose values are timed, the problem's own. Under any other, spread out."""
        self.first_seed = torch.initial_seed() if self.first_seed is None else self.first_seed
        is_first = torch.initial_seed() == self.first_seed
        inputs = self._drawn(self.problem.get_inputs)
        first = next((tuple(each.shape) for each in tensors_in(inputs)), None)
        if first is None:
            raise FileError("get_inputs() returns no tensor")
        if case.shape and not case.dims and case.shape != first:
            raise ValueError(
                f"get_inputs() gives {label(first)}, not {label(case.shape)}; "
                "to change a size, name the problem's constant under `dims`"
            )
        return inputs if is_first else _spread_out(inputs, self._built().spreads)

    def _load_problem(self, case: Case) -> None:
        if not self.files:
            try:
                self.files.append(_run(self.paths[0], {}, "Model", "get_inputs"))
            except FileError as error:
                raise UsageError(f"the problem is unusable: {error}") from error.__cause__
            names = vars(self.problem).items()
            self.shared_names = {k: v for k, v in names if not k.startswith("__") and k != "ModelNew"}
        apply_settings(self.files[0].settings)
        if unknown := [name for name in case.dims if name not in _sizes_of(self.problem)]:
            sentence = spelling.unknown("size", unknown[0], list(_sizes_of(self.problem)))
            raise UsageError(f"the problem's sizes: {sentence}", "dims")
        self._resize(case)

    def _load_solution(self, case: Case) -> None:
        if len(self.files) == 1:
            with _own_build_folder(*self.paths, {}), self.patches.watched():
                self.files.append(_run(self.paths[1], self.shared_names, "ModelNew"))
                apply_settings({MATMUL: self.files[1].settings[MATMUL]})  # which loading has undone
            self._resize(case)

    def _resize(self, case: Case) -> None:
        """A named size replaces the constant of that name in both files."""
        for (module, name), size in self.own_sizes.items():
            setattr(module, name, size)
        for name, size in case.dims.items():
            for module in (each.module for each in self.files if name in _sizes_of(each.module)):
                self.own_sizes.setdefault((module, name), getattr(module, name))
                setattr(module, name, size)

    def _built(self) -> _Models:
        if self.models is None:
            assert self.case
            with torch.random.fork_rng([0] if self.case.device.type == "cuda" else []):
                self.models = self._build(self.case)
        return self.models

    def _build(self, case: Case) -> _Models:
        with _Budget(self.problem) if case.device.type == "cpu" else nullcontext():
            problem = self._constructed(self.problem.Model)
        if any(map(nn.parameter.is_lazy, (*problem.parameters(), *problem.buffers()))):
            raise UsageError("the problem is unusable: a lazy module has no weights to seed; give its sizes")
        with _blamed(self.paths[1], "ModelNew's constructor"), self.patches.watched(), _CopyWatch() as watch:
            solution = self._constructed(self.files[1].module.ModelNew)
        self.patches.confine(solution)
        _make_repeatable(problem, solution, self.evaluate)
        match = match_weights(problem, solution, watch.copies(solution))
        vary_constants(match)
        for model in (problem, solution):
            model.to(case.device, None if case.dtype == torch.float32 else case.dtype)
        inputs = self._drawn(self.problem.get_inputs)
        overwritten, is_random, needs_its_range = _habits(problem, inputs, case.device)
        spreads = {} if needs_its_range else _defined_spreads(problem, inputs)
        for model in (problem, solution) * is_random:  # as recurrent ones, which draw their first state
            model.register_forward_pre_hook(_reseed)
        if solution.training and not is_random and any(isinstance(m, _DROPOUTS) for m in problem.modules()):
            # `training` is true for the batch norms' sake, and a solution may pass it on.
            self.patches.names |= {(nn.functional, f"dropout{n}"): _kept for n in ("", "1d", "2d", "3d")}
        reference = _on_copies(problem) if overwritten else problem
        shared = [*map(problem.get_buffer, match.buffers), *map(solution.get_buffer, match.buffers.values())]
        buffers = [(each, each.data) for each in shared]
        return _Models(problem, solution, reference, overwritten, match, spreads, buffers)

    def _constructed(self, model: Callable[..., Any]) -> nn.Module:
        torch.manual_seed(_WEIGHTS_SEED)
        arguments = self._drawn(getattr(self.problem, "get_init_inputs", list))
        torch.manual_seed(_WEIGHTS_SEED)
        if not isinstance(made := model(*arguments), nn.Module):
            raise FileError(f"{type(made).__name__} must be a torch.nn.Module")
        return made

    def _drawn(self, draw: Callable[[], Any]) -> Inputs:
        """On the case's device, and what is float32 in the case's dtype."""
        assert self.case
        device, dtype, drawn = self.case.device, self.case.dtype, draw()
        values = tuple(drawn) if isinstance(drawn, tuple | list) else () if drawn is None else (drawn,)
        return map_tensors(
            lambda x: x.detach().to(device, dtype if x.dtype == torch.float32 else None), values
        )


def _absolute(path: str | os.PathLike[str]) -> str:
    return str(Path(path).expanduser().absolute())


def _run(path: str, given: dict[str, Any], *required: str) -> KernelFile:
    with _blamed(path, f"importing {Path(path).name}"):
        Path(path).open("rb").close()  # a study's reruns follow the files that are opened from here
        file = run_file(path, given)
    for name in required:
        if not callable(file.optional(name)):
            raise FileError(f"{Path(path).name} defines no `{name}`")
    return file


def _sizes_of(module: ModuleType) -> dict[str, int]:
    return {name: value for name, value in vars(module).items() if type(value) is int}


@contextmanager
def _own_build_folder(problem: str, solution: str, sizes: dict[str, int]) -> Iterator[None]:
    """Inside, extensions are built where only an equal pair's are, since torch tells them apart by name."""
    with _blamed(solution, f"reading {Path(solution).name}"):
        texts = [Path(each).read_bytes() for each in (problem, solution)]
    place = "" if b"load_inline" in texts[1] else solution  # or its sources are files beside it
    key = digest([[each.hex() for each in texts], place, sizes, torch.__version__, sys.version])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "torch_extensions"
    before = os.environ.get("TORCH_EXTENSIONS_DIR")
    folder = Path(before or cache, "kernelgrid", key)
    with ExitStack() as stack:
        with suppress(OSError):  # a solution that builds nothing needs no folder
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            # This lock dies with its process. torch's is a file, which a killed build leaves behind.
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for stale in folder.glob("*/lock"):
                    stale.unlink()
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
        stack.callback(os.environ.update, {"TORCH_EXTENSIONS_DIR": before} if before else {})
        stack.callback(os.environ.pop, "TORCH_EXTENSIONS_DIR", None)
        yield


@contextmanager
def _blamed(path: str, stage: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise FileError(classify(error, stage, [path])[1]) from error


def _make_repeatable(problem: nn.Module, solution: nn.Module, evaluate: bool) -> None:
    """Dropout is off. Batch norms use the batch's statistics, or a new one would do next to nothing."""
    normalises = any(getattr(each, "track_running_stats", False) for each in problem.modules())
    for each in (*problem.modules(), *solution.modules()):
        if evaluate or not normalises or isinstance(each, _DROPPING):
            each.eval()


def _kept(input: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return input


def _try(model: nn.Module, inputs: Inputs) -> Any:
    with values_restored(model.buffers()):
        return model(*inputs)


def _habits(model: nn.Module, inputs: Inputs, device: torch.device) -> tuple[tuple[int, ...], bool, bool]:
    """The inputs that a call overwrites, whether it draws random numbers, and if it limits their range."""
    after, before = copy_of(inputs), generator_states(device)
    with _RangeWatch() as watch:
        _try(model, after)
    changed = (at for at, pair in enumerate(zip(inputs, after, strict=True)) if not same_bits(*pair))
    return tuple(changed), before != generator_states(device), watch.is_limited


def _defined_spreads(model: nn.Module, inputs: Inputs) -> dict[int, str]:
    """For each input tensor without a negative value, the widest spread that leaves the result finite."""

    def count_undefined(spreads: dict[int, str]) -> float:
        try:
            results = floats_in(_try(model, copy_of(_spread_out(inputs, spreads))))
        except Exception:
            return math.inf
        return sum(int((~each.isfinite()).sum()) for each in results)

    found: dict[int, str] = {}
    if positions := [at for at, each in enumerate(tensors_in(inputs)) if _is_unsigned(each)]:
        usual = count_undefined({})
        for at in positions:
            tried = (found | {at: name} for name in _SPREADS)
            found = next((each for each in tried if count_undefined(each) <= usual), found)
    return found


def _is_unsigned(x: torch.Tensor) -> bool:
    """Whole numbers are masks, labels or counts, and a single number is a setting."""
    return x.is_floating_point() and x.numel() > 1 and bool(x.min() >= 0) and not x.equal(x.round())


def _spread_out(inputs: Inputs, spreads: dict[int, str]) -> Inputs:
    """Zeros stay, since a solution may count on them, as in a triangular matrix."""
    changes = {id(each): _SPREADS[spreads[at]] for at, each in enumerate(tensors_in(inputs)) if at in spreads}
    return map_tensors(lambda x: changes[id(x)](x).where(x != 0, x) if id(x) in changes else x, inputs)


def _reseed(*_: Any) -> None:
    torch.manual_seed(_WEIGHTS_SEED + 1)


def _on_copies(model: nn.Module) -> nn.Module:
    """Only results count, so a solution may overwrite what the problem does, and need not."""
    twin = copy.deepcopy(model)
    twin.register_forward_pre_hook(lambda _, inputs: map_tensors(torch.clone, inputs))
    return twin


class _CopyWatch(TorchFunctionMode):
    """Finds the tensors that a constructor computes others from."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[int, torch.Tensor] = {}  # kept alive, so that no other gets the address

    def copies(self, model: nn.Module) -> Copies:
        weights = (*model.named_parameters(), *model.named_buffers())
        names = {name for name, each in weights if _memory(each) in self.sources}
        return Copies(names, set(filter(None, map(constant_of, self.sources.values()))))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        given, made = tensors_in([args, kwargs]), tensors_in(result)
        if sys._getframe(1).f_globals is vars(nn.modules.module):  # which only moves and casts them
            sources = made if any(_memory(each) in self.sources for each in given) else []
        elif name == "__setitem__":
            sources = given[1:]
        elif made or name in _READS_VALUES:  # A view or an update in place returns the same memory.
            sources = [each for each in given if _memory(each) not in map(_memory, made)]
        else:
            sources = []
        self.sources |= {at: each.detach() for each in sources if (at := _memory(each))}
        return result


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_dense(tensor) else 0


class _RangeWatch(OperatorMode):
    """Sees whether a value must lie in some range: as a probability, or to become an index."""

    is_limited = False

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, to = traits_of(operator).name, kwargs.get("dtype")
        is_index = name == "_to_copy" and to in (torch.int32, torch.int64) and args[0].is_floating_point()
        self.is_limited |= is_index or (name in _ASSERTING and bool(floats_in(args)))
        return operator(*args, **kwargs)


class _Budget(TorchFunctionMode):
    """Refuses, before it is made, the tensor that takes a problem past what a CPU can check."""

    def __init__(self, problem: ModuleType) -> None:
        super().__init__()
        self.problem, self.total_bytes = problem, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        make = partial(func, *args, **kwargs or {})
        if func in _FACTORIES:
            self.total_bytes += make(device="meta").nbytes
        if self.total_bytes > _MOST_BYTES_ON_CPU:
            sizes = ", ".join(f"{name}={size}" for name, size in _sizes_of(self.problem).items() if size > 1)
            advice = (
                f"lower its sizes with --dim, or `dims` in a study: {sizes}" if sizes else "make it smaller"
            )
            raise Unsuitable(
                f"the problem's tensors take at least {self.total_bytes >> 20:,} MiB, and the limit without "
                f"a GPU is {_MOST_BYTES_ON_CPU >> 20} MiB; {advice}"
            )
        return make()


class _GpuOnCpu(TorchFunctionMode):
    """What is sent to a GPU stays on the CPU, and the two files are told that it is on a GPU."""

    def __init__(self, files: Collection[str]) -> None:
        super().__init__()
        self.files = files

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        # Solutions assert it, or fall back to torch without it, which would leave their kernel unchecked.
        asks = getattr(func, "__self__", None) is torch.Tensor.is_cuda
        if asks and sys._getframe(1).f_code.co_filename in self.files:
            return True
        if func is torch.Tensor.to:
            args = tuple(map(_on_cpu, args))
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": _on_cpu(kwargs["device"])}
        return func(*args, **kwargs or {})


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

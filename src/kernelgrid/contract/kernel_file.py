"""Loading a kernel file, and the `case` that its functions receive."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelgrid.backend.settings import MATMUL, apply_settings, read_settings, switches_restored
from kernelgrid.contract.failures import FileError, UsageError
from kernelgrid.contract.weights import WeightMatch, constants_varied, match_weights
from kernelgrid.paths import WORKFLOW
from kernelgrid.store.spec import DEFAULT_VARIANT, CaseSpec, digest
from kernelgrid.text.wording import STUDY, Wording

# The settings of torch that belong to a kernel file: few, because a search sets them around each call.
_OWN_SETTINGS = ("dtype", "device", "grad", MATMUL)


class _Named(dict[str, Any]):
    """Values by name. A missing name gets the default if there is one, and else a message."""

    def __init__(self, values: Mapping[str, Any], field: str, wording: Wording, default: Any = None) -> None:
        super().__init__(values)
        self.field, self.wording, self.default = field, wording, default

    def __missing__(self, name: str) -> Any:
        if self.default is None:
            given = f"{self.wording.names} {', '.join(self)}" if self else self.wording.no_names
            raise UsageError(f"case.{self.field} has no {name!r}; {given}", self.field)
        return self.default


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    backward: bool = False
    dims: Mapping[str, int] = field(default_factory=dict)  # `shape` holds the same sizes, in order
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # by input


@dataclass(frozen=True)
class KernelFile:
    module: ModuleType
    settings: dict[str, Any]  # as the file's import left them
    variant: str = DEFAULT_VARIANT
    matches: dict[str, WeightMatch] = field(default_factory=dict)  # by variant, from its latest `running`

    def function(self, name: str) -> Callable[..., Any]:
        """One that the file must define. `kernel` stands for the variant."""
        name = self.variant if name == DEFAULT_VARIANT else name
        if not callable(function := self.optional(name)):
            raise FileError(f"the kernel file defines no function `{name}`")
        return function

    def optional(self, name: str, default: Any = None) -> Any:
        return getattr(self.module, name, default)

    def case(self, spec: CaseSpec, device: str, wording: Wording = STUDY) -> Case:
        defaults = self.optional("OPTIONS", {})
        options = defaults | {
            name: list(value) if isinstance(defaults.get(name), list) and value is not None else value
            for name, value in spec.options.items()
        }
        dtype = getattr(torch, spec.dtype)
        named = {name: getattr(torch, each) for name, each in spec.input_dtypes}
        dims = _Named(spec.dims, "dims", wording)
        # Once some inputs are named, a missing name is more likely a misspelling than a wish for the default.
        dtypes = _Named(named, "dtypes", wording, None if named else dtype)
        return Case(
            spec.shape, dtype, torch.device(device), spec.strides, options, spec.backward, dims, dtypes
        )

    @contextmanager
    def running(self, case: Case) -> Iterator[None]:
        """Inside, this file's and this case's settings hold, and its modules' constants are varied."""
        with switches_restored(_OWN_SETTINGS):
            apply_settings(self.settings)
            with self.optional("context", nullcontext)(case), self._with_varied_constants():
                yield

    def _with_varied_constants(self) -> AbstractContextManager[None]:
        """Only for the file's own globals: a KernelBench pair varies its models when it makes them."""
        reference, kernel = map(vars(self.module).get, ("reference", self.variant))
        if (match := match_weights(reference, kernel)).ours is not None:
            self.matches[self.variant] = match
        return constants_varied(match)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        if isinstance(function, torch.nn.Module):
            return inspect.signature(function.forward)
        return inspect.signature(function)
    except (TypeError, ValueError):  # built-ins such as torch.sigmoid have no signature
        return inspect.signature(lambda *args, **kwargs: None)


def parameter_names(function: Callable[..., Any]) -> list[str]:
    parameters = signature_of(function).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


@cache
def load(path: str) -> KernelFile:
    """The file as a module, run once in each process."""
    return run_file(path, {})


def run_file(path: str, names: Mapping[str, Any]) -> KernelFile:
    """Runs it with these global names. It can import from its folder, the study and the bundled kernels."""
    for folder in (str(Path.cwd()), str(Path(path).parent)):
        if folder in sys.path:
            sys.path.remove(folder)
        sys.path.insert(0, folder)
    if (bundled := str(WORKFLOW / "kernels")) not in sys.path:  # a copy of a bundled kernel needs its parts
        sys.path.append(bundled)
    spec = importlib.util.spec_from_file_location(f"kernelgrid_{digest(path)}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(module).update(names)
    with switches_restored(_OWN_SETTINGS):
        # Not through the loader, whose bytecode cache misses an edit of equal length within one second.
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
        return KernelFile(module, read_settings(_OWN_SETTINGS))

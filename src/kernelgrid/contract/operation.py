"""The one way to call a kernel and its reference, whether a file or a Python call defines them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from triton.runtime.jit import KernelInterface

from kernelgrid.backend.tensors import (
    Inputs,
    copy_of,
    floats_in,
    host_restorers,
    layout_of,
    map_tensors,
    same_bits,
    tensors_in,
)
from kernelgrid.compat.triton_autotune import names_a_config, pinned
from kernelgrid.contract.backward import forward_and_backward, labelled_upstream
from kernelgrid.contract.failures import FileError, KernelFault, UsageError, is_out_of_memory
from kernelgrid.contract.kernel_file import Case, KernelFile, parameter_names, signature_of
from kernelgrid.contract.modules import (
    Buffer,
    WithBuffers,
    WithParameters,
    buffer_places,
    count_buffers,
    modules_restored,
    saved_buffers,
    state_buffers,
    trained_parameters,
)
from kernelgrid.contract.results import form_of, result_tensors
from kernelgrid.contract.weights import Team, WeightMatch, constants_varied, match_weights
from kernelgrid.text.wording import CALL, STUDY, Wording

Function = Callable[..., Any]
Out = list[torch.Tensor] | None  # the memory for the results of a kernel that takes `out`

# In a backward case the outputs' gradients travel as one more input, under this name.
UPSTREAM = "grad"


class Operation:
    """A kernel, its reference, and what is declared about them.

    All that a call takes is one flat tuple, `inputs`: the positional arguments, a module's trained
    parameters, the keyword arguments, the buffers that a module updates, and the gradients of the
    results. The parameters and the gradients are there only in a backward case.
    """

    def __init__(
        self,
        names: Mapping[str, Any],
        device: torch.device,
        backward: bool = False,
        wording: Wording = CALL,
        keywords: Sequence[str] = (),
    ) -> None:
        """`names` holds what a kernel file would define, and `keywords` names the keyword arguments."""
        self.names, self.device, self.backward, self.wording = names, device, backward, wording
        self.keywords = tuple(keywords)
        self._uncompared: list[str] = []  # buffers that the reference updates, and the kernel has not
        self._has_the_weights = False

    def declared(self, name: str, default: Any = None) -> Any:
        """`kernel`, `reference`, or one of a kernel file's optional names."""
        return default if self.names.get(name) is None else self.names[name]

    @property
    def takes_out(self) -> bool:
        return parameter_names(self.declared("kernel"))[:1] == ["out"]

    @property
    def _model(self) -> Function:
        """What defines the inputs and results. Only `bench` may lack a reference."""
        return self.declared("kernel") if (reference := self.declared("reference")) is None else reference

    @cached_property
    def weights(self) -> WeightMatch:
        """How the kernel holds a module's weights. Whoever varies their constants declares the match."""
        if not isinstance(self.declared("reference"), torch.nn.Module):
            return self.declared("weight_match", WeightMatch())
        if (declared := self.declared("weight_match")) is not None:
            return declared
        return replace(match_weights(self._model, self.declared("kernel")), varied=())

    @cached_property
    def parameters(self) -> Mapping[str, str]:
        """The parameters whose gradients are checked: the reference's name for each, and the kernel's."""
        return self.weights.parameters if self.backward else {}

    def gather(self, arguments: Inputs, keywords: Mapping[str, Any] | None = None) -> Inputs:
        """The `inputs` for these arguments. The gradients of the results are drawn at random."""
        trained = trained_parameters(self._model)
        given = (*arguments, *map(trained.get, self.parameters), *(keywords or {}).values())
        inputs = map_tensors(lambda each: each.detach().resolve_conj().resolve_neg(), given)
        if any(each.is_inference() for each in tensors_in(inputs)):
            inputs = copy_of(inputs)
        inputs += self._updated_buffers(inputs)
        if not self.backward:
            return inputs
        if self.takes_out:
            raise FileError(
                "a backward case needs a kernel that returns its result, so that autograd sees it"
            )
        layouts, form = _layouts(self.on_inputs(self._model), inputs)
        upstream = [torch.randn_like(each, device=self.device) for each in floats_in(layouts)]
        return (*inputs, labelled_upstream(upstream, form))

    def arguments(self, inputs: Inputs) -> tuple[Inputs, dict[str, Any]]:
        """The positional and the keyword arguments among the inputs."""
        return self._split(inputs[: len(inputs) - self.backward - count_buffers(inputs)])

    def _split(self, given: Inputs) -> tuple[Inputs, dict[str, Any]]:
        """As `arguments`, for inputs that end with the keyword arguments."""
        start = len(given) - len(self.keywords)
        return given[: start - len(self.parameters)], dict(zip(self.keywords, given[start:], strict=True))

    def input_names(self, inputs: Inputs) -> list[str]:
        named, count = parameter_names(self._model), len(self.arguments(inputs)[0])
        names = [named[index] if index < len(named) else str(index) for index in range(count)]
        for name in (each.replace(".", "_") for each in self.parameters):
            names.append(f"parameter_{len(names)}" if name in names else name)
        buffers = (each.name for each in inputs if isinstance(each, Buffer))
        return [*names, *self.keywords, *buffers, *[UPSTREAM] * self.backward]

    def in_place(self, inputs: Inputs) -> list[int]:
        """The positions of the inputs that are declared writable, and of a module's buffers."""
        buffers = (index for index, each in enumerate(inputs) if isinstance(each, Buffer))
        return sorted({*self._positions("IN_PLACE", inputs), *buffers})

    def writable(self, inputs: Inputs) -> list[torch.Tensor]:
        return tensors_in([inputs[index] for index in self.in_place(inputs)])

    def differentiated(self, inputs: Inputs) -> list[int]:
        """The positions of the inputs whose gradients follow the results; none in a forward case."""
        if not self.backward:
            return []
        floats = [
            index
            for index, each in enumerate(inputs[:-1])
            if floats_in(each) and not isinstance(each, Buffer)
        ]
        chosen = self._positions("DIFFERENTIATE", inputs) or floats
        if unfit := [self.input_names(inputs)[index] for index in chosen if index not in floats]:
            said = self.wording.declaration("DIFFERENTIATE")
            raise FileError(f"{said} names {unfit[0]!r}, which is not a floating-point tensor")
        if not chosen:
            raise FileError("a backward case needs a floating-point tensor among its inputs")
        return chosen

    def notes(self) -> list[str]:
        """What a check changes or leaves out without the user's say."""
        weights, reason = self.weights, "which the kernel does not hold as the reference does"
        unpaired = [name for name in trained_parameters(self._model) if name not in self.parameters]
        sentences = {
            "the initial constants of {} were replaced in both modules": [
                name for team in weights.varied for name in team.ours
            ],
            f"only the initial constant is tried for {{}}, {reason}": weights.fixed,
            f"no update is compared for {{}}, {reason}": self._uncompared,
            f"no gradient is checked for {{}}, {reason}": unpaired * self.backward,
        }
        notes = [sentence.format(_listed(names)) for sentence, names in sentences.items() if names]
        if (
            self.backward
            and trained_parameters(self.declared("kernel"))
            and not trained_parameters(self._model)
        ):
            notes.append("no parameter's gradient is checked, because the reference has none")
        return notes

    def _try_module(self, arguments: Inputs, keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """One call of the reference that leaves no trace: its result, and its buffers' new values."""
        module: Any = self._model
        before = {name: each.clone() for name, each in state_buffers(module).items()}
        arguments, keywords = copy_of((arguments, keywords))
        with torch.no_grad(), modules_restored([module], parameters=False):
            result = map_tensors(torch.clone, module(*arguments, **keywords))
            after = state_buffers(module)
            alike = (name for name in before if name in after and after[name].shape == before[name].shape)
            return result, {
                name: after[name].clone() for name in alike if not same_bits(before[name], after[name])
            }

    def _updated_buffers(self, given: Inputs) -> tuple[Buffer, ...]:
        """Those that the reference updates and the kernel has too, with their present values."""
        updated, partners = list[str](), self.weights.buffers
        if buffers := state_buffers(self.declared("reference")):
            with suppress(Exception):  # the check's own run of the reference reports it, or fits in slices
                updated = self._without_scratch(given, self._try_module(*self._split(given))[1])
        self._uncompared = [name for name in updated if name not in partners]
        return tuple(Buffer(name, buffers[name].detach().clone()) for name in updated if name in partners)

    def _without_scratch(self, given: Inputs, updates: Mapping[str, torch.Tensor]) -> list[str]:
        """Scratch is a buffer that no checkpoint holds, and whose earlier values a call wholly replaces."""
        module: Any = self._model
        buffers, saved = state_buffers(module), saved_buffers(module)
        if not (
            unsaved := [name for name in updates if name not in saved and buffers[name].is_floating_point()]
        ):
            return list(updates)
        with modules_restored([module], parameters=False):
            for name in unsaved:
                buffers[name].data.copy_(buffers[name].float() + 1)
            again = self._try_module(*self._split(given))[1]
        return [
            name for name in updates if name not in unsaved or not same_bits(updates[name], again.get(name))
        ]

    def _require_weights(self, inputs: Inputs) -> None:
        """Raises if the kernel lacks a constant that the reference updates, or that changes its result."""
        if self._has_the_weights or not (lacking := self.weights.lacking):
            return
        result, updated = self._try_module(*self.arguments(inputs))
        in_the_reference = WeightMatch(varied=[Team([name], []) for name in lacking], ours=self._model)
        with constants_varied(in_the_reference):
            matters = not same_bits(result, self._try_module(*self.arguments(inputs))[0])
        if matters or set(lacking) & set(updated):
            raise FileError(
                f"the kernel lacks {_listed(lacking)}, so it is right at most for their initial constants; "
                "give it these weights, or give the reference's other values before making the kernel from it"
            )
        self._has_the_weights = True

    def _positions(self, declaration: str, inputs: Inputs) -> list[int]:
        declared = self.declared(declaration, ())
        if not (wanted := set(map(str, [declared] if isinstance(declared, str | int) else declared))):
            return []
        names = self.input_names(inputs)
        if unknown := wanted - {*names, *map(str, range(len(names))), UPSTREAM}:
            said = self.wording.declaration(declaration)
            raise FileError(f"{said} names {min(unknown)!r}; the inputs are {', '.join(names)}")
        return [index for index, name in enumerate(names) if {name, str(index)} & wanted]

    def on_inputs(self, function: Function, is_kernel: bool = False, lasting: bool = True) -> Function:
        """`function` as one of the flat inputs, without the gradients of the results.

        Any module but the kernel is taken to name its weights as the reference does. `lasting` is for
        calls that may be timed, and leaves the module's buffers in the inputs' memory.
        """
        buffers = {name: other if is_kernel else name for name, other in self.weights.buffers.items()}
        module = self.weights.theirs if is_kernel and self.weights.theirs is not None else function
        if self.backward and (self.parameters or buffers):
            names = self.parameters.values() if is_kernel else self.parameters
            function = WithParameters(module, list(names), buffers)
        elif buffers:
            function = WithBuffers(function, lasting, buffer_places(module, buffers))
        return partial(_with_keywords, function, self.keywords) if self.keywords else function

    def as_called(self, function: Function) -> Function:
        """A function from `on_inputs`: itself, or in a backward case its two passes as one call."""
        if not self.backward:
            return function
        roles: list[list[int]] = []  # found on the first call, so that timed calls do not pay for it

        def both_passes(*inputs: Any) -> list[torch.Tensor]:
            if not roles:
                roles.extend([self.differentiated(inputs), self.in_place(inputs)])
            return forward_and_backward(function, inputs, *roles)

        return both_passes

    @cached_property
    def reference(self) -> Function:
        function = self.as_called(self.on_inputs(self._model, lasting=False))

        def reference(*inputs: Any) -> Any:
            counts = [len(tensors_in(each)) for each in inputs]
            result = function(*inputs)
            for index, each in enumerate(inputs):
                if len(tensors_in(each)) != counts[index]:
                    raise FileError(
                        f"the reference changes how many tensors its input {self.input_names(inputs)[index]} "
                        "holds, as in an empty cache; fill it beforehand, or make it inside the functions"
                    )
            return result

        return reference

    def reference_in(self, dtype: torch.dtype) -> Function:
        """For inputs that are cast to `dtype`: a module's parameters are cast with them."""
        if isinstance(self._model, torch.nn.Module):
            return self.as_called(self.on_inputs(copy.deepcopy(self._model).to(dtype), lasting=False))
        return self.reference

    @property
    def baseline(self) -> Function:
        """What one would run in the kernel's place, for `as_called`."""
        return self.on_inputs(self.declared("baseline", self._model))

    def peers(self, inputs: Inputs) -> dict[str, Function]:
        """The kernel's rivals by name, for `as_called`."""
        peers = self._call_declared("peers", inputs)
        return {str(name): self.on_inputs(each) for name, each in peers.items()}

    def _call_declared(self, name: str, inputs: Inputs) -> Any:
        arguments, keywords = self.arguments(inputs)
        return function(*arguments, **keywords) if (function := self.declared(name)) else {}

    def bind(self, inputs: Inputs, tuning: dict[str, Any], out: Out = None) -> "BoundKernel":
        """The kernel as a call without arguments. If it takes `out` and none is given, one is allocated.

        Bind again whenever the inputs' values are new, since `kernel_arguments` may depend on them.
        """
        if isinstance(self.declared("kernel"), KernelInterface):
            raise FileError("`kernel` is a Triton function; make it a Python function that launches that one")
        self._require_weights(inputs)
        if self.takes_out and out is None:
            if self.declared("reference") is None:
                raise FileError(
                    "a kernel that takes `out` needs a reference, which says what `out` looks like"
                )
            layouts = output_layouts(inputs, _layouts(self.reference, inputs)[0])
            out = [torch.empty_like(each, device=self.device) for each in layouts]
        if not isinstance(extra := self._call_declared("kernel_arguments", inputs), Mapping):
            raise FileError("kernel_arguments() must return a dict of keyword arguments")
        writable = self.in_place(inputs)
        holders = (index for index, each in enumerate(inputs) if not isinstance(each, torch.Tensor))
        read_only = {index: tensors_in(inputs[index]) for index in holders if index not in writable}
        return BoundKernel(self, inputs, tuning, out, extra, self.host_restorers(inputs), read_only)

    def host_restorers(self, inputs: Inputs) -> list[Callable[[], None]]:
        """Calls that undo a call's changes to generators and objects, as when a cache grows."""
        return host_restorers(inputs, tuple(inputs[index] for index in self._positions("IN_PLACE", inputs)))

    def require_fit(self, inputs: Inputs, tuning: Mapping[str, Any]) -> None:
        """Says which side to mend, if the kernel's parameters cannot take its arguments."""
        signature, wording = signature_of(self.declared("kernel")), self.wording
        (arguments, keywords), takes_out = self.arguments(inputs), self.takes_out
        for name, value in tuning.items():
            try:
                signature.bind_partial(**{name: value})
            except TypeError:
                remove = wording.remove_block if name == "block" else wording.remove_tuning
                raise UsageError(f"kernel() takes no `{name}`; add that parameter, or {remove}") from None
        try:
            signature.bind(*range(len(arguments) + takes_out), **keywords, **tuning)
        except TypeError as error:
            given = ", ".join(
                [*["out"] * takes_out, f"{len(arguments)} {wording.inputs}", *keywords, *tuning]
            )
            misfit = f"kernel() does not fit its arguments ({given}): {error}"
            if "block" in signature.parameters and "block" not in tuning:
                raise UsageError(f"{misfit}; {wording.add_block}") from None
            hint = "a result is allocated only for a first parameter named `out`"
            raise FileError(f"{misfit}; {hint}") from None

    def in_one_form(self, result: Any, inputs: Inputs) -> Any:
        """The kernel's or the reference's result, after `canonical` if there is one."""
        canonical, gradients = self.declared("canonical"), []
        if not canonical:
            return result
        if self.backward:
            count = len(result) - len(floats_in([inputs[index] for index in self.differentiated(inputs)]))
            result, gradients = result[0] if count == 1 else tuple(result[:count]), result[count:]
        wants_inputs = "*" in str(signature_of(canonical)) or len(parameter_names(canonical)) > 1
        arguments, keywords = self.arguments(inputs) if wants_inputs else ((), {})
        return canonical(result, *arguments, **keywords), gradients


@dataclass(frozen=True)
class BoundKernel:
    """One call of the kernel, which returns its results. `replace` gives it another tuning or `out`."""

    operation: Operation
    inputs: Inputs
    tuning: dict[str, Any]
    out: Out
    extra: Mapping[str, Any]  # from `kernel_arguments`
    restorers: Sequence[Callable[[], None]] = ()  # so that each call finds the inputs as the first did
    read_only: dict[int, list[torch.Tensor]] = field(default_factory=dict)  # what these containers hold

    def __call__(self, out: Out = None) -> Any:
        """`out` stands in for the bound one."""
        for restore in self.restorers:
            restore()
        if (out := out or self.out) is None:
            result = self._function(*self.inputs)
        else:
            self._function(result := out[0] if len(out) == 1 else tuple(out), *self.inputs)
        while self.read_only:  # after the first call alone, since later ones are timed
            self._require_same_tensors(*self.read_only.popitem())
        return result

    def _require_same_tensors(self, index: int, before: list[torch.Tensor]) -> None:
        if not set(map(id, before)) <= set(map(id, tensors_in(self.inputs[index]))):
            name = self.operation.input_names(self.inputs)[index]
            said = self.operation.wording.declaration("IN_PLACE")
            raise KernelFault(f"replaced a tensor in input {name}, which {said} does not declare")

    @cached_property
    def _function(self) -> Function:
        """Made once, so that a timed call pays for little but the kernel's own."""
        operation, is_config = self.operation, names_a_config(self.tuning)
        kernel = operation.on_inputs(operation.declared("kernel"), is_kernel=True)
        keywords, inputs = {**self.extra, **({} if is_config else self.tuning)}, self.inputs

        def tuned(*values: Any) -> Any:
            try:
                return kernel(*values, **keywords)
            except TypeError:
                operation.require_fit(inputs, keywords)
                raise

        called = operation.as_called(tuned)
        return pinned(called, self.tuning) if is_config else called


class FileOperation(Operation):
    """The operation that a kernel file defines, for one case."""

    def __init__(self, file: KernelFile, case: Case, wording: Wording = STUDY) -> None:
        super().__init__({}, case.device, case.backward, wording)
        self.file, self.case = file, case

    def declared(self, name: str, default: Any = None) -> Any:
        if name in ("kernel", "reference"):
            return self.file.function(name)
        if name == "weight_match" and self.file.variant in self.file.matches:
            return self.file.matches[self.file.variant]
        found = self.file.optional(name, default)
        return partial(found, self.case) if found and name == "kernel_arguments" else found

    def notes(self) -> list[str]:
        return [*super().notes(), *self.declared("kernelbench_notes", ())]

    def draw(self, seed: int) -> Inputs:
        """The `inputs` for what the file's inputs() returns under this seed."""
        torch.manual_seed(seed)
        if (drawn := self.file.function("inputs")(self.case)) is None:
            raise FileError("inputs() returned nothing; return the kernel's arguments as a tuple")
        return self.gather(tuple(drawn) if isinstance(drawn, tuple | list) else (drawn,))


def _with_keywords(function: Function, names: Sequence[str], /, *values: Any, **more: Any) -> Any:
    end = len(values) - count_buffers(values)
    keywords = dict(zip(names, values[end - len(names) : end], strict=True))
    return function(*values[: end - len(names)], *values[end:], **keywords, **more)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)


def output_layouts(inputs: Inputs, results: list[torch.Tensor]) -> list[torch.Tensor]:
    """What `out` looks like: contiguous, unless an input is not; then as torch lays out its own result."""
    plain = all(each.is_contiguous() for each in tensors_in(inputs))
    layout = torch.contiguous_format if plain else torch.preserve_format
    return [torch.empty_like(each, device="meta", memory_format=layout) for each in results]


def _layouts(function: Function, inputs: Inputs) -> tuple[list[torch.Tensor], Any]:
    """Meta tensors like the function's results, and the results' form."""
    try:
        result = function(*copy_of(inputs))
        return list(map(layout_of, result_tensors(result))), form_of(result)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    with torch.device("meta"):
        result = function(*map_tensors(layout_of, inputs))
    return result_tensors(result), form_of(result)

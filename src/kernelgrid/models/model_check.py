"""Judging each call that a patch changes, on the tensors that the original model passed to it.

So errors do not pile up from layer to layer, and the first wrong call is the culprit.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from kernelgrid.backend.tensors import narrowest_dtype
from kernelgrid.checking.driver import Progress, check_kernel
from kernelgrid.checking.guarded_runner import GuardedRunner
from kernelgrid.checking.trial import prepare_trial
from kernelgrid.checking.verdicts import Row, Verdict, assess
from kernelgrid.contract.operation import Operation
from kernelgrid.models.differences import (
    Behaviour,
    Recorder,
    changed_calls,
    is_equal,
    saving_nothing,
    weights_of,
)
from kernelgrid.models.model_call import Input, ModelCall, Side, output_label, prepared
from kernelgrid.models.overwrites import harmful_overwrite
from kernelgrid.models.patching import ModelCopy, Patch, copies
from kernelgrid.models.step import Step, find, private, rebuilt
from kernelgrid.store.enums import Stage
from kernelgrid.text.wording import CALL, Wording

# A call that is this far off computes something else, and may have handed a part of its work to another.
_OTHER_FUNCTION = 0.25


@dataclass
class CheckedCall:
    name: str  # a module's, or `module:function`
    row: Row  # as a cell's
    verdict: Verdict
    is_other_function: bool = False
    has_other_weights: bool = False

    @property
    def module(self) -> str:
        return self.name.partition(":")[0]

    @property
    def fails(self) -> bool:
        """A check that could not have failed, as of a branch that adds next to nothing, does not."""
        return not self.verdict and self.verdict.fault != "empty"


@dataclass
class ModelCheck:
    """One patch against one step of a model. `run` fills `calls`, in the order in which they end."""

    step: Step
    device: torch.device
    tolerance: Mapping[str, Any] | None = None
    wording: Wording = CALL
    show: Callable[[int, int, str], None] = lambda *_: None  # calls done, of how many, and the next
    calls: list[CheckedCall] = field(default_factory=list)
    failing: ModelCall | None = None  # the first call that fails, with its tensors

    def run(self, patch: Patch, model: nn.Module) -> None:
        """Raises what the patch or the original model does."""
        self.original, self.patched = copies(patch, model, dropout=False, first_run=self._record)
        if self.calls:
            return
        self.changed = changed_calls(self.original, self.patched, self.before, self.after)
        self.total = sum(self.before[name].calls for name in self.changed)
        self.stacks = {name for name, each in self.original.modules.items() if len(_layers(each)) > 1}
        theirs = weights_of(self.patched.root) | {
            f"{name}.{own}": each
            for name, module in self.patched.modules.items()
            for own, each in weights_of(module, recurse=False).items()
        }
        self.equal = {
            name for name, each in weights_of(self.original.root).items() if is_equal(each, theirs.get(name))
        }
        self.upstream = self._upstream() if self.step.backward and self.changed else {}
        self.counts, self.updated, self.results = Counter[str](), dict[str, bool](), dict[str, list[Any]]()
        self.is_judging, self.first_failing = False, dict[int, ModelCall]()
        arguments = self.step.arguments()
        with self.original.buffers_restored(), self.original.running(self._handle), saving_nothing():
            self.step.forward(self.original.root, arguments)
        self.failing = next((self.first_failing.get(id(each)) for each in self.calls if each.fails), None)
        if self.calls and not any(each.fails for each in self.calls):
            self._check_overwrites()

    @property
    def culprit(self) -> CheckedCall | None:
        """The first call that fails. One that could not be checked hides no later one that is wrong."""
        failing = (each for each in self.calls if each.fails)
        return min(failing, key=lambda each: each.verdict.status == "skipped", default=None)

    def conclusion(self) -> tuple[str, str, str]:
        """The status and the reason of the whole, and the module to blame."""
        if first := self.culprit:
            return first.verdict.status, f"{first.name or 'the model'}: {first.verdict.reason}", first.module
        if not self.calls:
            return "error", "nothing was checked: the patch changes no call that this step makes", ""
        if not any(each.verdict for each in self.calls):
            return "error", self.calls[0].verdict.reason, self.calls[0].module
        return "ok", "", ""

    def _record(self, original: ModelCopy, patched: ModelCopy) -> None:
        Recorder().record(original, self.step)  # what it does only once is no difference
        self.before: dict[str, Behaviour] = Recorder().record(original, self.step)
        recorder = Recorder()

        def record(progress: Progress) -> None:
            progress.enter(Stage.UNCHECKED_CALL)
            self.after: dict[str, Behaviour] = recorder.record(patched, self.step)

        if not (checked := self._attempt("", "float32", record)).verdict:
            self.calls = [replace(checked, name=recorder.failed)]

    def _attempt(self, name: str, dtype: str, steps: Callable[[Progress], None]) -> CheckedCall:
        progress = Progress()
        progress.record(dtype=dtype)
        progress.attempt(partial(steps, progress), self.device.type, dtype)
        return CheckedCall(name, progress.row, self.judge(progress.row))

    def judge(self, row: Row) -> Verdict:
        return assess(row, wording=self.wording)

    def _may_be_judged(self, name: str) -> bool:
        """A changed call is, and the modules around it are if it has handed work to another."""
        return name in self.after and any(each == name or _is_inside(each, name) for each in self.changed)

    def _upstream(self) -> dict[tuple[str, int], dict[str, torch.Tensor]]:
        """The gradients of those calls' results in the original's step. They wait in the host's memory."""
        found: dict[tuple[str, int], dict[str, torch.Tensor]] = {}
        counts, arguments = Counter[str](), self.step.arguments()

        def handle(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            result = function(*args, **kwargs)
            counts[name] += 1
            if self._may_be_judged(name):
                own = found[name, counts[name]] = {}
                for each in (each for each in find(result) if each.value.requires_grad):
                    each.value.register_hook(partial(_keep, own, output_label(each.path)))
            return result

        with self.original.buffers_restored():
            with self.original.running(handle):
                result = self.step.forward(self.original.root, arguments)
            self.step.gradients(self.original.root, arguments, result)
        return found

    def _handle(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_judging:
            return function(*args, **kwargs)
        start, given = len(self.calls), _snapshot((args, kwargs)) if self._may_be_judged(name) else None
        replayed = {each: list[Any]() for each in self._replayable(name)} if given else {}
        self.results |= replayed
        result = function(*args, **kwargs)
        self.counts[name] += 1
        if name in self.results:
            self.results[name].append(_snapshot(result))
        for each in replayed:
            self.results.pop(each, None)
        inner = self.calls[start:]
        moved = self._moved_work(name, inner, replayed)
        if given and (name in self.changed or moved):
            self.show(sum(self.counts[each] for each in self.changed) - 1, self.total, name)
            call = ModelCall(*self._sides(name, given), given[0], given[1], replayed)
            self.is_judging = True
            try:
                checked = self._check(name, call)
            finally:
                self.is_judging = False
            if checked.verdict and moved:
                self.calls[start:] = [each for each in inner if not any(each is one for one in moved)]
            if checked.verdict or name in self.changed:
                self.calls.append(checked)
        return result

    def _replayable(self, name: str) -> list[str]:
        """Of a module that holds a stack of layers, the outermost stacks and layers that both models call."""
        if name not in self.stacks or name not in self.changed:
            return []
        layers = set(map(id, _layers(self.original.modules[name])))
        return [
            each
            for each in self.before[name].callees & self.after[name].callees
            if (each in self.stacks or id(self.original.modules.get(each)) in layers)
            and self.before[each].calls == self.after[each].calls
        ]

    def _moved_work(
        self, name: str, inner: list[CheckedCall], replayed: Mapping[str, Any]
    ) -> list[CheckedCall]:
        """The failing calls inside this one, if it may be right all the same.

        A patch that folds a norm into a projection makes both wrong by themselves. One wrong call has no such
        excuse, and no merely inaccurate one has: a larger module's tolerance would hide it.
        """
        moved = [
            each
            for each in inner
            if (each.has_other_weights or (each.is_other_function and name not in self.stacks))
            and not any(each.name == other or _is_inside(each.name, other) for other in replayed)
        ]
        return moved if len(moved) + (name in self.changed) > 1 else []

    def _sides(self, name: str, given: Any) -> tuple[Side, Side]:
        passed = {id(each.value) for each in find(given, nn.Module)}
        names = [
            each
            for each, module in self.original.modules.items()
            if each == name or _is_inside(each, name) or id(module) in passed
        ]

        def side(model: ModelCopy) -> Side:
            if name in self.original.modules:
                function: Any = model.modules[name]
            else:
                replaced = next(
                    each
                    for each in model.replacements
                    if each.is_function and each.name == name.partition(":")[2]
                )
                function = replaced.new if model.is_patched else replaced.old
            modules = {each: model.modules[each] for each in names if each in model.modules}
            return Side(function, replace(model, root=nn.Module(), modules=modules))

        return side(self.original), side(self.patched)

    def _weights(self, name: str, call: ModelCall) -> tuple[list[Input], list[str]]:
        """Those that both models hold alike, which become inputs; and the names of the others."""
        module, by_tensor, others = call.original.function, dict[int, Input](), []
        for own, tensor in weights_of(module).items() if isinstance(module, nn.Module) else ():
            whole = f"{name}.{own}".removeprefix(".")
            if any(_is_inside(whole, each) for each in call.replayed):
                continue
            if whole not in self.equal or own not in weights_of(call.patched.function):  # type: ignore[arg-type]
                others.append(own)
                continue
            known = by_tensor.get(id(tensor), Input(own, tensor, tensor.requires_grad))
            by_tensor[id(tensor)] = known._replace(weight_names=(*known.weight_names, own))
        return list(by_tensor.values()), others

    def _check(self, name: str, call: ModelCall) -> CheckedCall:
        weights, others = self._weights(name, call)
        floats = [each.value for each in find((call.args, call.kwargs))] + [each.tensor for each in weights]
        dtype = narrowest_dtype(floats) or "float32"

        def steps(progress: Progress) -> None:
            nonlocal call
            progress.enter(Stage.REFERENCE)
            call = prepared(call, weights, self.after[name].returned, self.step.backward)
            self.updated[name] = self.updated.get(name, False) or bool(
                call.updated - {each.label for each in weights}
            )
            upstream = self.upstream.pop((name, self.counts[name]), {})
            if any(each.needs_gradient for each in call.inputs):
                call.upstream = {
                    label: each.to(self.device) for label, each in upstream.items() if label in call.outputs
                }
            if call.upstream and others:
                progress.note(
                    f"no gradient is checked for {', '.join(others)}, which the patch renames or changes"
                )
            check_call(call, self.device, progress, self.tolerance, self.wording)

        # The model's own forward pass saves nothing, and the check's must.
        with (
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each),
            torch.no_grad(),
        ):
            checked = self._attempt(name, dtype, steps)
        if checked.fails:
            errors = [each["rel_error"] for each in checked.row["checks"] if each["elements"]]
            checked.is_other_function = not max(errors, default=1.0) <= _OTHER_FUNCTION
            checked.has_other_weights = bool(others)
            if not any(each.fails for each in self.calls):
                self.first_failing = {id(checked): call}
        return checked

    def _check_overwrites(self) -> None:
        """But for the calls that update an argument in the original too, which the model may count on."""
        names, found = list(dict.fromkeys(each.name for each in self.calls if each.name)), list[str]()

        def steps(progress: Progress) -> None:
            progress.enter(Stage.UNCHECKED_CALL)
            found.extend(
                harmful_overwrite(self.patched, self.step, [each for each in names if not self.updated[each]])
            )

        if not (checked := self._attempt("", "float32", steps)).verdict:
            self.calls.append(checked)
        elif found:
            name, reason = found
            culprit = next(each for each in self.calls if each.name == name)
            culprit.row |= {"outcome": "wrong", "reason": reason}
            culprit.verdict = self.judge(culprit.row)


def check_call(
    call: ModelCall,
    device: torch.device,
    progress: Progress,
    tolerance: Mapping[str, Any] | None,
    wording: Wording,
) -> None:
    names = {"kernel": call.kernel, "reference": call.reference, "TOLERANCE": tolerance}
    operation = Operation(names, device, wording=wording)
    try:
        trial = prepare_trial(operation, call.tensors)
        check_kernel(GuardedRunner(operation, {}), trial, progress, patient=False)
    finally:
        labels = {"the output": call.labels[0]} | {
            f"output {at}": each for at, each in enumerate(call.labels)
        }
        progress.record(
            checks=[
                each | {"output": labels.get(each["output"], each["output"])}
                for each in progress.row["checks"]
            ]
        )


def _keep(gradients: dict[str, torch.Tensor], label: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        gradients[label] = gradient.detach().to("cpu", copy=True)


def _snapshot(value: Any) -> Any:
    """As it is now, since the model goes on to extend its cache and to update tensors in place."""

    def copied(each: Any) -> Any:
        if isinstance(each, nn.Module | nn.Parameter):
            return each
        return private(each.detach()).requires_grad_(each.requires_grad)

    return rebuilt(value, copied)


def _is_inside(name: str, module: str) -> bool:
    return name != module and (not module or name.startswith((f"{module}.", f"{module}:")))


def _layers(module: nn.Module) -> list[nn.Module]:
    """The blocks that a list repeats, at any depth."""
    lists = (each for each in module.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
    return [layer for each in lists for layer in each if any(True for _ in layer.children())]

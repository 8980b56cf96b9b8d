"""Which of a module's weights are its reference's, and new values for those that start as a constant.

A norm's weight starts as 1 and its bias as 0, so a module that leaves them out would pass.
"""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from kernelgrid.backend.tensors import fingerprint, floats_in
from kernelgrid.compat.torch_dispatch import other_versions
from kernelgrid.contract.modules import (
    Closure,
    as_module,
    is_dense,
    saved_buffers,
    state_buffers,
    trained_parameters,
    values_restored,
)

Weights = dict[str, torch.Tensor]

# A tensor with more distinct values than this is no packing of constants.
_MOST_PACKED = 8
# Folding a new norm into a weight changes it by less than this share.
_FOLDED = 1e-2


class Constant(NamedTuple):
    size: int
    value: float


@dataclass(frozen=True)
class Copies:
    """What a constructor was seen to compute other tensors from, as when it packs or folds weights."""

    names: Collection[str]  # among its module's weights
    constants: Collection[Constant]  # also those that it has dropped since


@dataclass(frozen=True)
class Team:
    """Weights with equal values, by the reference's names and by the kernel's. Which is which is unknown."""

    ours: Sequence[str]
    theirs: Sequence[str]


@dataclass(frozen=True)
class WeightMatch:
    """How a kernel holds the weights of its reference, which are named as the reference names them."""

    parameters: Mapping[str, str] = field(default_factory=dict)  # the trained ones, and the kernel's names
    buffers: Mapping[str, str] = field(default_factory=dict)  # likewise
    varied: Sequence[Team] = ()  # constants that get other values in both
    fixed: Sequence[str] = ()  # constants that stay, because the kernel may hold them in another form
    lacking: Sequence[str] = ()  # constants for which the kernel has no place
    # The modules that these names belong to. A Closure stands for a function.
    ours: Any = field(default=None, compare=False)
    theirs: Any = field(default=None, compare=False)


def match_weights(
    reference: Any, kernel: Any, copies: Copies | None = None, given: Sequence[nn.Module] = ()
) -> WeightMatch:
    """Without `copies`, the kernel's other tensors show which weights it may have copied.

    `given` are the modules among the inputs. Of a reference that is a function, only constants are matched.
    """
    if (ours := as_module(reference, given)) is None:
        return WeightMatch()
    if isinstance(ours, Closure) and len(ours.parts) == 1 and not ours.bound:
        ours = ours.parts[0]  # for plain names in the notes
    theirs = as_module(kernel, given)
    match = _match_modules(ours, nn.Module() if theirs is None else theirs, copies)
    if ours is not reference or theirs is not kernel:  # a function may keep a weight anywhere
        match = replace(match, fixed=[*match.fixed, *match.lacking], lacking=())
    if ours is not reference:
        match = replace(match, parameters={}, buffers={})
    bound = set(map(id, theirs.bound)) if isinstance(theirs, Closure) else set()
    trained = {name: own for name, own in match.parameters.items() if id(_weight(theirs, own)) not in bound}
    return replace(match, parameters=trained, ours=ours, theirs=theirs)


def _match_modules(reference: nn.Module, kernel: nn.Module, copies: Copies | None) -> WeightMatch:
    ours = _weights(reference, saved_buffers(reference))
    constants = {name: constant for name, each in ours.items() if (constant := constant_of(each))}
    identities = [name for name, each in trained_parameters(reference).items() if _is_identity(each)]
    to_vary = dict.fromkeys([*constants, *identities])
    theirs = _weights(kernel, dict(kernel.named_buffers()))
    teams = list(_teams(ours, theirs))
    taken = {name for team in teams for name in team.theirs}
    unsaved = dict(reference.named_buffers()).keys() - ours.keys()
    free = {name: each for name, each in theirs.items() if name not in taken and name not in unsaved}
    spare = floats_in(free)
    spare += _own_attributes(kernel, reference, {each.value for each in constants.values() if each.size == 1})

    def is_copied(team: Team) -> bool:
        if copies:
            return any(name in copies.names for name in team.theirs)
        if team.ours[0] in identities:  # Folded into another weight, it leaves no trace.
            return bool(spare)
        return team.ours[0] in constants and _may_be_copied(constants[team.ours[0]], spare, ours)

    certain = [team for team in teams if not is_copied(team)]
    varied = [team for team in certain if team.ours[0] in to_vary]
    unmatched = {name: constants[name] for name in _without(constants, teams)}
    lacking = [
        name
        for name, constant in unmatched.items()
        if name not in free
        and not (copies and constant in copies.constants)
        and not _have_room(spare, constant, _count_alike(name, unmatched, ours))
    ]
    parameters = _partners(certain if copies else teams, trained_parameters(reference), theirs)
    own_buffers = saved_buffers(reference)
    if _layouts(own_buffers) == _layouts(saved_buffers(kernel)):  # even if earlier calls have set them apart
        teams = [Team([name], [name]) for name in own_buffers]
    teams += [Team([name], [name]) for name in unsaved]  # such as a cache of keys and values
    fixed = [name for name in _without(to_vary, varied) if name not in lacking]
    return WeightMatch(parameters, _partners(teams, state_buffers(reference), theirs), varied, fixed, lacking)


def vary_constants(match: WeightMatch) -> None:
    """Gives all weights of a team the same new values, which depend only on its first name."""
    for team in match.varied:
        members, generator = _members(match, team), torch.Generator()
        values = members[0].detach().flatten().cpu().double()
        generator.manual_seed(zlib.crc32(team.ours[0].encode()))
        # Odd sixteenths from 0.5 to 1.5: never 1, exact in every dtype, and a variance stays positive.
        factors = (2 * torch.randint(4, 12, values.shape, generator=generator, device="cpu") + 1) / 16
        values = torch.where(values == 0, factors - 1, factors * values)
        for each in members:
            each.data.copy_(values.view(each.shape))


@contextmanager
def constants_varied(match: WeightMatch) -> Iterator[None]:
    """Afterwards the varied constants and the compared buffers are as before, in both modules."""
    varied = [each for team in match.varied for each in _members(match, team)]
    buffers = _members(match, Team(list(state_buffers(match.ours)), list(match.buffers.values())))
    with values_restored([*varied, *buffers]), other_versions(varied):
        vary_constants(match)
        yield


def _members(match: WeightMatch, team: Team) -> list[torch.Tensor]:
    return [*map(partial(_weight, match.ours), team.ours), *map(partial(_weight, match.theirs), team.theirs)]


def constant_of(tensor: torch.Tensor) -> Constant | None:
    """Its size and value, if it is a weight that training or a checkpoint would replace."""
    if not tensor.is_floating_point() or not tensor.numel() or 0 in tensor.stride():
        return None
    value = tensor.detach().flatten()[0].item()
    if tensor.numel() == 1:  # A single number in a buffer is a setting, and one with many digits is random.
        is_round = math.isclose(value, float(f"{value:.3g}"), rel_tol=1e-7)
        is_constant = isinstance(tensor, nn.Parameter) and is_round
    else:
        is_constant = bool((tensor == value).all())
    return Constant(tensor.numel(), value) if is_constant and math.isfinite(value) else None


def _weight(module: Any, name: str) -> torch.Tensor:
    owner, _, attribute = name.rpartition(".")
    return getattr(module.get_submodule(owner), attribute)


def _weights(module: nn.Module, buffers: Weights) -> Weights:
    return {name: each for name, each in (*module.named_parameters(), *buffers.items()) if is_dense(each)}


def _layouts(weights: Weights) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (each.shape, each.dtype) for name, each in weights.items()}


def _without(names: Iterable[str], teams: Sequence[Team]) -> list[str]:
    members = {name for team in teams for name in team.ours}
    return [name for name in names if name not in members]


def _is_identity(weight: torch.Tensor) -> bool:
    """As `eye_` and `dirac_` leave it: a single 1 for each output, which hides a transposition."""
    if not is_dense(weight) or weight.dim() < 2 or weight.count_nonzero() > len(weight):
        return False
    return bool(weight.any() and ((weight == 0) | (weight == 1)).all())


def _role(name: str, tensor: torch.Tensor) -> str:
    """Parameters with equal values stand for each other. A buffer may be scratch, so its last word counts."""
    return "" if isinstance(tensor, nn.Parameter) else re.split("[._]", name)[-1]


def _groups(weights: Weights) -> dict[Any, Weights]:
    """The weights by their role and their values."""
    groups = defaultdict[Any, Weights](dict)
    for name, each in weights.items():
        values = constant_of(each) or (each.shape, each.dtype, fingerprint([each.detach()]))
        groups[_role(name, each), values][name] = each
    return groups


def _teams(ours: Weights, theirs: Weights) -> Iterator[Team]:
    """First the tensors that both modules share, and then those with equal values."""
    their_names = {id(each): name for name, each in theirs.items()}
    shared = {name: their_names[id(each)] for name, each in ours.items() if id(each) in their_names}
    yield from (Team([name], [other]) for name, other in shared.items())
    their_groups = _groups({name: each for name, each in theirs.items() if name not in shared.values()})
    for key, own in _groups({name: each for name, each in ours.items() if name not in shared}).items():
        others = their_groups.get(key, {})
        if others.keys() <= own.keys():
            teams = [Team([name], [name]) for name in others]
        else:  # Once some are renamed, an equal name may be another layer's, as in a shorter Sequential.
            teams = [Team(list(own), list(others))] if len(own) == len(others) else []
        for team in teams:
            members = [own[name] for name in team.ours] + [others[name] for name in team.theirs]
            # Otherwise their elements may be in different orders.
            if len({each.squeeze().shape for each in members if each.squeeze().dim() > 1}) <= 1:
                yield team


def _partners(teams: Sequence[Team], wanted: Mapping[str, torch.Tensor], theirs: Weights) -> dict[str, str]:
    """For each wanted weight, the kernel's one that can take its very values."""
    pairs = {team.ours[0]: team.theirs[0] for team in teams if len(team.ours) == 1}
    layouts = _layouts(theirs)
    return {
        name: pairs[name]
        for name, each in wanted.items()
        if name in pairs and layouts.get(pairs[name]) == (each.shape, each.dtype)
    }


def _own_attributes(
    kernel: nn.Module, reference: nn.Module, numbers: Collection[float]
) -> list[torch.Tensor]:
    """What only the kernel has beside its weights: tensors, and any of these numbers as a tensor."""

    def attributes(module: nn.Module) -> dict[tuple[str, str], Any]:
        named = module.named_modules()
        return {(path, name): value for path, each in named for name, value in vars(each).items()}

    known, weights = attributes(reference), set(map(id, (*kernel.parameters(), *kernel.buffers())))
    own = [value for key, value in attributes(kernel).items() if key not in known]
    tensors = [each for each in floats_in(own) if is_dense(each) and id(each) not in weights]
    scalars = [each for each in own if isinstance(each, float) and each in numbers]
    return tensors + [torch.tensor(each, device="cpu") for each in scalars]


def _packed(spare: list[torch.Tensor], size: int) -> list[float]:
    """The value of each constant of this size that the spare tensors could be made of."""
    found = []
    for each in spare:
        if len(each.detach().flatten()[:1024].float().unique()) <= _MOST_PACKED:
            values, counts = each.detach().float().unique(return_counts=True)
            for value, count in zip(values.tolist(), counts.tolist(), strict=True):
                found += [value] * min(count // size, 1024)
    return found


def _count_alike(name: str, constants: Mapping[str, Constant], weights: Weights) -> int:
    role = _role(name, weights[name])
    return sum(each == constants[name] and _role(at, weights[at]) == role for at, each in constants.items())


def _have_room(spare: list[torch.Tensor], constant: Constant, count: int) -> bool:
    """Whether they could hold so many of it. A folded scale has another value, but a zero stays one."""
    return sum(bool(each) == bool(constant.value) for each in _packed(spare, constant.size)) >= count


def _may_be_copied(constant: Constant, spare: list[torch.Tensor], weights: Weights) -> bool:
    """Whether a spare tensor looks like the constant packed, or like a weight with it folded in."""
    if not spare:
        return False

    def is_near(one: torch.Tensor, other: torch.Tensor) -> bool:
        norms = (each.detach().float().norm().item() for each in (one, other))
        return one.numel() == other.numel() and math.isclose(*norms, rel_tol=_FOLDED)

    hosts = [each for each in weights.values() if each.dim() > 1 and constant.size in each.shape]
    return bool(_packed(spare, constant.size)) or any(is_near(each, host) for each in spare for host in hosts)

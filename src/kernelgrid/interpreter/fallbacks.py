"""Finding a wrapper that falls back to torch on a CPU, so that its Triton kernel never runs.

The rule: a call launched nothing, and its code has a condition on the device with a branch that leads to
a Triton kernel and one that neither does nor raises. Its code is the functions that ran, and whatever
defined them or the names that they use, as `kernel = fast if torch.cuda.is_available() else slow` does.

A call that did launch something may still have left out a step, such as its backward pass. There the
condition must lie in a function that ran, and both of its branches must work on that function's tensors.
"""

import ast
import cProfile
import dis
import gc
import inspect
import linecache
import re
import sys
import traceback
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from triton.runtime.jit import KernelInterface

from kernelgrid.compat.private import dispensable, require

Scope = Mapping[str, Any]
Branch = list[ast.AST]
Place = tuple[int, int]  # a line and a column
Condition = tuple[Any, ast.expr | str, list[Branch]]  # a node, its test or words for that, and its branches

_FRAMEWORKS = {"torch", "triton", "numpy", "sympy", "kernelgrid", *sys.stdlib_module_names}
# As in `x.is_cuda`, `x.device.type`, `torch.cuda.is_available()` and `HAS_GPU`.
_DEVICE_WORDS = re.compile("cuda|gpu|cpu|device", re.IGNORECASE)
_LOOK_INSIDE = ("all", "any", "bool", "getattr", "str", "register_kernel")  # their arguments decide
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


class _Ran(NamedTuple):
    scope: Scope
    tensors: set[str]  # the names of its tensors, which would stay allocated if they were kept here
    last_line: int


class FallbackWatch:
    """While it is entered, it notes which of the user's functions run, and where they launch."""

    def __enter__(self) -> "FallbackWatch":
        self._ran: dict[CodeType, _Ran] = {}
        self._launches: dict[CodeType, set[Place]] = defaultdict(set)
        self._previous: Any = sys.getprofile()
        sys.setprofile(self._note)
        return self

    def __exit__(self, *_: Any) -> None:
        if sys.getprofile() != self._note:
            return
        if isinstance(self._previous, cProfile.Profile):  # before Python 3.12
            self._previous.enable()
        else:
            sys.setprofile(self._previous)

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Around a launch, which counts only if it ends. The interpreter would be slow under the watch."""
        watcher = sys.getprofile()
        self.__exit__()
        try:
            yield
        finally:
            if watcher == self._note:
                sys.setprofile(watcher)
        for frame, line in traceback.walk_stack(sys._getframe()):
            column = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))[2]
            self._launches[frame.f_code].add((line, column or 0))

    def fallback(self) -> str:
        """Why the call's kernel, or one of them, was not launched; empty if no condition kept it back."""
        which = "a Triton kernel was left out" if self._launches else "no Triton kernel was launched"
        depth = 1 if self._launches else 3  # a number of splits may stem from the device, and is no fallback
        for code, ran in self._ran.items():
            source, scope = _source(code.co_filename), ran.scope
            if self._launches:
                roots = source.functions.get(code.co_firstlineno, ())
                conditions = _passed_over(roots, ran, self._launches.get(code, set()))
            else:
                scope = {**scope, **_operator_of(code)}
                conditions = source.conditions(code, scope)
            for node, test, branches in conditions:
                if isinstance(node, ast.Try) and ran.last_line < node.handlers[0].lineno:
                    continue
                if isinstance(test, str) or source.asks_for_the_device(test, scope, depth):
                    launching = [_leads_to_a_kernel(each, scope) for each in branches]
                    if any(launching) and not all(launching):
                        cause = test if isinstance(test, str) else f"`{ast.unparse(test)}`"
                        return f"{which}, because of {cause} at {Path(code.co_filename).name}:{node.lineno}"
        return ""

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        if event != "return" or not _is_the_users(frame.f_globals.get("__name__")):
            return
        if frame.f_code not in self._ran:
            tensors = {name for name, each in frame.f_locals.items() if isinstance(each, torch.Tensor)}
            own = {name: each for name, each in frame.f_locals.items() if name not in tensors}
            self._ran[frame.f_code] = _Ran(ChainMap(own, frame.f_globals), tensors, frame.f_lineno)


def _operator_of(code: CodeType) -> dict[str, Any]:
    """By name, the custom operator whose default kernel this is. It need not be a global."""
    with dispensable("a local custom operator's kernel for CUDA may go unnoticed"):
        for operator in list(require("torch._library.custom_ops", "OPDEFS").values()):
            if _code_of(operator._init_fn) is code:
                return {code.co_name: operator}
    return {}


def _passed_over(nodes: Iterable[Any], ran: _Ran, launches: set[Place]) -> Iterator[Condition]:
    """A function's choices between two ways to work on its tensors, of which neither made a launch."""

    def has_launched(branch: list[Any]) -> bool:
        spans = (((each.lineno, each.col_offset), (each.end_lineno, each.end_col_offset)) for each in branch)
        return any(start <= place < end for start, end in spans for place in launches)

    def works(branch: list[Any]) -> bool:
        names = {node.id for each in branch for node in ast.walk(each) if isinstance(node, ast.Name)}
        match branch:
            case [ast.Return(ast.Name())] | [*_, ast.Raise()]:
                return False
        return bool(names & ran.tensors)

    for at, node in enumerate(nodes := list(nodes)):
        branches: list[list[Any]] = []
        match node:
            case ast.IfExp(_, body, orelse):
                branches = [[body], [orelse]]
            case ast.If(_, body, orelse) if orelse or isinstance(body[-1], ast.Return):
                branches = [body, orelse or [each for each in nodes[at + 1 :] if isinstance(each, ast.stmt)]]
        if taken := next(filter(has_launched, branches), None):
            if taken in (branches[0], node.orelse):
                yield from _passed_over(taken, ran, launches)
        elif getattr(node, "lineno", 0) <= ran.last_line:
            if branches and all(map(works, branches)) and "interpret" not in ast.unparse(node.test).lower():
                yield node, node.test, branches
            yield from _passed_over(ast.iter_child_nodes(node), ran, launches)


@dataclass(frozen=True)
class _Source:
    """One Python file, indexed by name. An attribute, such as `self.fast`, goes by its last part."""

    functions: dict[int, list[ast.AST]]  # by their first line
    definers: dict[str, list[ast.AST]]  # the assignments and `if`s that bind a global or an attribute
    values: dict[str, list[ast.AST]]  # the expressions that are assigned to a name, anywhere

    def conditions(self, code: CodeType, scope: Scope) -> Iterator[Condition]:
        """Those in a function that ran, and in what defined it or the names that it uses."""
        aliases = [name for name in self.definers if _code_of(scope.get(name)) is code]
        definers = [each for name in (*aliases, *code.co_names) for each in self.definers.get(name, ())]
        # A definer may leave the choice to a function, as in `kernel = choose()`.
        called = (_code_of(scope.get(name)) for name in _names_called(definers))
        own = [code, *(each for each in called if each and each.co_filename == code.co_filename)]
        functions = [node for each in own for node in self.functions.get(each.co_firstlineno, ())]
        for root in (*functions, *definers):
            for node in [root] if isinstance(root, ast.If) else ast.walk(root):
                if choice := _choice(node, root, scope):
                    yield node, *choice

    def asks_for_the_device(self, test: ast.AST, scope: Scope, depth: int) -> bool:
        """Whether the expression names a device, itself or through a variable or a function's result."""
        for operand in _operands(test):
            if _DEVICE_WORDS.search(ast.unparse(operand)):
                return True
            if depth and (name := _name_of(operand)):
                source, meanings = self, self.values.get(name, [])
                value = inspect.getattr_static(scope.get("self"), name, scope.get(name))
                if (code := _code_of(value)) and _is_the_users(value.__globals__.get("__name__")):
                    source = _source(code.co_filename)
                    meanings = _results(source.functions.get(code.co_firstlineno, []))
                if any(source.asks_for_the_device(each, scope, depth - 1) for each in meanings):
                    return True
        return False


def _source(file: str) -> _Source:
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def _parsed(text: str) -> _Source:
    source, module = _Source(defaultdict(list), defaultdict(list), defaultdict(list)), ast.Module([], [])
    with suppress(SyntaxError):  # as in a notebook's cell with a magic command
        module = ast.parse(text)
    top_level = set(_outside_functions(module))
    for node in ast.walk(module):
        if isinstance(node, _FUNCTIONS):
            first = [*getattr(node, "decorator_list", ()), node][0]
            source.functions[first.lineno].append(node)
        if isinstance(node, ast.If | ast.Assign | ast.AnnAssign):
            parts = [each for each in _outside_functions(node) if each in top_level or hasattr(each, "attr")]
            for name in set(map(_bound_name, parts)):
                source.definers[name].append(node)
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                source.values[_name_of(target)].append(node.value)
    return source


def _choice(node: ast.AST, root: ast.AST, scope: Scope) -> tuple[ast.expr | str, list[Branch]] | None:
    """If the node chooses between branches: its test, and the code of each branch that does not raise."""
    test: ast.expr | str
    branches: list[list[Any]]
    match node:
        case ast.IfExp(test, body, orelse):
            return test, [[body], [orelse]]
        case ast.Subscript(table, key) if isinstance(scope.get(_name_of(table), table), dict | ast.Dict):
            return key, [[table], []]  # as in `KERNELS[x.device.type]`
        case ast.Call(ast.Name("getattr"), [owner, key, *_]):  # as of `f"forward_{x.device.type}"`
            names = filter(_DEVICE_WORDS.search, dir(scope.get(_name_of(owner))))
            return key, [[ast.Attribute(owner, name) for name in names], []]
        case ast.FunctionDef(decorator_list=[ast.Call(ast.Attribute(operator, "register_kernel")) as test]):
            return test, [[operator], []]
        case ast.FunctionDef(name, _, body, [ast.Call(decorator)]) if _name_of(decorator) == "custom_op":
            return "the operator's kernel for this device", [[ast.Name(name)], list(body)]
        case ast.BoolOp(_, [test, *rest]):  # as in `x.is_cuda and fast or slow`
            return test, [list(rest), []]
        case ast.Try([ast.Assert(test), *rest], handlers) if handlers:
            branches = [rest, *(each.body for each in handlers)]
        case ast.Try(body, handlers) if handlers and "Import" not in ast.dump(node):
            test, branches = "a caught exception", [body, *(each.body for each in handlers)]
        case ast.If(test, body, orelse):
            branches = [body, orelse]
        case ast.Match(test, cases):
            branches = [*(each.body for each in cases), []]
        case _:
            return None
    end = node.end_lineno or node.lineno
    later = [each for each in ast.walk(root) if isinstance(each, ast.stmt) and each.lineno > end]
    return test, [
        each if each and isinstance(each[-1], ast.Return) else each + later
        for each in branches
        if not (each and isinstance(each[-1], ast.Raise))
    ]


def _leads_to_a_kernel(branch: Branch, scope: Scope) -> bool:
    """Whether the code defines or can call a Triton kernel. What it imports on the spot may hold one."""
    nodes = [node for each in branch for node in ast.walk(each)]
    imported = [each.module or "" for each in nodes if isinstance(each, ast.ImportFrom)]
    imported += [alias.name for each in nodes if isinstance(each, ast.Import) for alias in each.names]
    variables = {each.id for each in nodes if isinstance(each, ast.Name)}
    attributes = {each.attr for each in nodes if isinstance(each, ast.Attribute)}
    if ("triton" in variables and "jit" in attributes) or any(map(_is_the_users, imported)):
        return True
    waiting, seen = _named(variables, attributes, scope), {}
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, KernelInterface):
            return True
        waiting += _callees(value, scope)
    return False


def _callees(value: Any, callers_scope: Scope) -> list[Any]:
    """What a function names, or what a class, a container or a callable object holds."""
    if isinstance(value, FunctionType):
        held = [each for cell in value.__closure__ or () for each in gc.get_referents(cell)]
        if not _is_the_users(value.__globals__.get("__name__")):
            return held  # a framework's decorator keeps the user's function there
        steps = list(_instructions(value.__code__))
        variables = {"self", *(each.argval for each in steps if each.opname == "LOAD_GLOBAL")}
        attributes = {each.argval for each in steps if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        return held + _named(variables, attributes, {"self": callers_scope.get("self"), **value.__globals__})
    if isinstance(value, type):
        bases = [each for each in value.__mro__ if _is_the_users(each.__module__)]
        return [each for base in bases for each in vars(base).values()]
    is_holder = isinstance(value, dict | list | tuple | classmethod) or callable(value)
    return gc.get_referents(value) if is_holder else []


def _named(variables: set[str], attributes: set[str], scope: Scope) -> list[Any]:
    """The values of these variables, and these attributes of `self` and of the user's modules among them."""
    found = [scope[name] for name in variables - {"self"} if name in scope]
    if "self" in variables:
        found += [inspect.getattr_static(scope.get("self"), name, None) for name in attributes]
        if isinstance(owner := scope.get("self"), torch.nn.Module):
            found += [child for name, child in owner.named_children() if name in attributes]
    for value in found:  # it grows
        if isinstance(value, ModuleType) and _is_the_users(value.__name__):
            inner = (vars(value)[name] for name in attributes if name in vars(value))
            found += [each for each in inner if not any(each is known for known in found)]
    return found


def _operands(test: ast.AST) -> Iterator[ast.AST]:
    """The names and constants that decide a condition: of most calls, not the arguments."""
    if isinstance(test, ast.Name | ast.Attribute | ast.Constant):
        yield test
    elif isinstance(test, ast.Call) and _name_of(test.func) not in _LOOK_INSIDE:
        yield test.func
    else:
        for child in ast.iter_child_nodes(test):
            yield from _operands(child)


def _results(functions: Iterable[ast.AST]) -> list[ast.AST]:
    """The expressions that decide what these functions return."""
    nodes = [node for each in functions for node in ast.walk(each)]
    tests: list[ast.AST] = [each.test for each in nodes if isinstance(each, ast.If)]
    return tests + [each for each in nodes if isinstance(each, ast.Return)]


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in () if isinstance(node, _FUNCTIONS) else ast.iter_child_nodes(node):
        yield from _outside_functions(child)


def _bound_name(node: ast.AST) -> str:
    if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.alias):
        return getattr(node, "asname", None) or node.name
    return _name_of(node) if isinstance(getattr(node, "ctx", None), ast.Store) else ""


def _name_of(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _names_called(roots: Iterable[ast.AST]) -> set[str]:
    return {_name_of(node.func) for each in roots for node in ast.walk(each) if isinstance(node, ast.Call)}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _code_of(value: Any) -> CodeType | None:
    return value.__code__ if isinstance(value, FunctionType) else None


def _is_the_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _FRAMEWORKS

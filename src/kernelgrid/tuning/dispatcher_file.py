"""A dispatcher as a file of plain Python: writing it, and reading it back without running it."""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelgrid.config.experiment import ShipTime
from kernelgrid.store.spec import AUTOTUNE
from kernelgrid.tuning.dispatcher import Dispatcher, DispatcherError, Router, Rule

TIME_WORDS = {
    ShipTime.PYTHON: "the time of a call from Python",
    ShipTime.DEVICE: "the time on the device (as in a CUDA graph)",
}
_HEAD = '''"""What to launch for a kernel, by its sizes. Written by kernelgrid.

`route("linear", M=100, N=4096, K=4096)` gives a variant and its tuning, or (None, {{}}) for eager.
It goes by {time}.
`pick("linear", M=100, N=4096, K=4096)` gives the tuning of one function, even where eager is faster.

A rule is a place in the kernel's list of tunings or routes, or a name, a test and branches.
Under "<=" the first bound that the size does not exceed is taken, and None stands for any larger size.
"""
'''
# Each function gets its own copy of the walk, because an exported file is recognised by its very text.
_WALK = """\
    while not isinstance(rule, int):
        name, test, branches = rule
        if name not in sizes:
            raise TypeError(f"the {what} of {{kernel}} depends on {{name}}, which was not given")
        value = sizes[name]
        if test == "<=":
            value = next(bound for bound in branches if bound is None or value <= bound)
        elif name.endswith("dtype"):
            value = str(value).removeprefix("torch.")
        if value not in branches:
            {otherwise}
        rule = branches[value]
"""
_PICK = (
    '''
def pick(kernel, /, **sizes):
    """The keyword arguments for `kernel`. Give `dtype` and the options too, if its rule names them."""
    if kernel not in RULES:
        known = ", ".join(RULES) or "nothing, because no case with named sizes was timed on a GPU"
        raise KeyError(f"there is no tuning for {kernel}; this file serves {known}")
    rule = RULES[kernel]
'''
    + _WALK.format(
        what="tuning", otherwise='raise ValueError(f"{kernel} has no tuning for {name}={value!r}")'
    )
    + "    return dict(TUNINGS[kernel][rule])\n"
)
_ROUTE = (
    '''
def route(kernel, /, **sizes):
    """The name of the function to call and its keyword arguments, or (None, {}) for eager."""
    if kernel not in ROUTE_RULES:
        known = ", ".join(ROUTE_RULES) or "nothing, because no case was timed on a GPU"
        raise KeyError(f"there is no route for {kernel}; this file serves {known}")
    rule = ROUTE_RULES[kernel]
'''
    + _WALK.format(what="route", otherwise="return None, {}")
    + "    variant, tuning = ROUTES[kernel][rule]\n    return variant, dict(tuning)\n"
)
_TABLES = ("MADE_FOR", "MEASURED", "FROM_AUTOTUNER", "TUNINGS", "RULES", "ROUTES", "ROUTE_RULES")


@dataclass(frozen=True)
class Shipped:
    """The content of a dispatcher file."""

    made_for: dict[str, str]  # the GPU and the versions, by their display names
    dispatchers: dict[str, Dispatcher]  # by `kernel`, or by `kernel.variant`
    routers: dict[str, Router] = field(default_factory=dict)  # by kernel


def arguments_of(tuning: dict[str, Any]) -> dict[str, Any]:
    """A tuning as keyword arguments, without the mark of one that comes from an autotuner's list."""
    return {name: value for name, value in tuning.items() if name != AUTOTUNE}


def dispatcher_source(shipped: Shipped, time: ShipTime = ShipTime.PYTHON) -> str:
    each = shipped.dispatchers.items()
    tables = (
        shipped.made_for,
        {name: one.measured for name, one in each},
        {name: any(AUTOTUNE in tuning for tuning in one.tunings) for name, one in each},
        {name: list(map(arguments_of, one.tunings)) for name, one in each},
        {name: one.rule for name, one in each},
        {name: list(one.routes) for name, one in shipped.routers.items()},
        {name: one.rule for name, one in shipped.routers.items()},
    )
    assignments = [f"{name} = {literal(table)}\n" for name, table in zip(_TABLES, tables, strict=True)]
    return "\n".join([_HEAD.format(time=TIME_WORDS[time]), *assignments, _PICK, _ROUTE])


def literal(value: Any, indent: str = "") -> str:
    """Source for a plain value, on one line where that is short enough. Text only ever appears quoted."""
    inner = indent + "    "
    if isinstance(value, tuple):
        return f"({', '.join(literal(item, indent) for item in value)}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        ends, items = "{}", [f"{literal(key)}: {literal(item, inner)}" for key, item in value.items()]
    elif isinstance(value, list):
        ends, items = "[]", [literal(item, inner) for item in value]
    else:
        return ast.unparse(ast.Constant(value))
    line = ", ".join(items)
    if len(line) > 100 or "\n" in line:
        line = "".join(f"\n{inner}{item}," for item in items) + f"\n{indent}"
    return ends[0] + line + ends[1]


def read_dispatchers(path: str | Path) -> Shipped:
    """Reads the file's tables as literals. Edits to them count; a file with any other code is refused."""
    try:
        statements = ast.parse(Path(path).read_bytes(), str(path)).body
        tables: dict[str, Any] = {"ROUTES": {}, "ROUTE_RULES": {}}  # version 0.1 wrote no `route`
        code = []
        for statement in statements:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)]) if name in _TABLES:
                    tables[name] = ast.literal_eval(statement.value)
                case ast.Expr(value=ast.Constant()):
                    pass
                case _:
                    code.append(ast.dump(statement))
        if missing := [name for name in _TABLES if not isinstance(tables.get(name), dict)]:
            raise ValueError(f"it has no table {missing[0]}")
        if code not in (_dumped(_PICK), _dumped(_PICK + _ROUTE)):
            raise ValueError("its code was changed, and only edits to its tables can be followed")
        dispatchers = {name: _dispatcher(name, tables) for name in tables["RULES"]}
        routers = {name: _router(name, tables) for name in tables["ROUTE_RULES"]}
    except OSError as error:
        raise DispatcherError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError, TypeError, RecursionError) as error:
        raise DispatcherError(f"{path} is not a dispatcher from `snakemake export`: {error}") from None
    return Shipped(tables["MADE_FOR"], dispatchers, routers)


def _dumped(source: str) -> list[str]:
    return list(map(ast.dump, ast.parse(source).body))


def _router(name: str, tables: dict[str, Any]) -> Router:
    routes = tuple((variant, dict(tuning)) for variant, tuning in tables["ROUTES"].get(name, ()))
    return Router(routes, _checked(tables["ROUTE_RULES"][name], len(routes)))


def _dispatcher(name: str, tables: dict[str, Any]) -> Dispatcher:
    tunings = tables["TUNINGS"].get(name)
    if not isinstance(tunings, list) or not all(isinstance(each, dict) for each in tunings):
        raise ValueError(f"TUNINGS has no list of tunings for {name!r}")
    rule = _checked(tables["RULES"][name], len(tunings))
    if tables["FROM_AUTOTUNER"].get(name):
        tunings = [each and each | {AUTOTUNE: True} for each in tunings]
    return Dispatcher(tuple(tunings), rule, tables["MEASURED"].get(name, {}))


def _checked(rule: Any, tunings: int) -> Rule:
    match rule:
        case int() if 0 <= rule < tunings:
            return rule
        case (str(name), "==" | "<=" as test, dict(branches)) if branches:
            *bounds, last = branches
            if test == "<=" and (last is not None or bounds != sorted(map(int, bounds))):
                raise ValueError(f"the bounds of {name} must be whole numbers that rise, and end with None")
            return name, test, {value: _checked(each, tunings) for value, each in branches.items()}
    raise ValueError(f"{rule!r} is neither a rule nor the place of one of {tunings} tunings")

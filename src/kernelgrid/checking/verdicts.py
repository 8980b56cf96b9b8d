"""A cell's status and reason, from its stored error statistics and today's tolerances. Imports no torch."""

import bisect
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from kernelgrid.store.enums import CallKind
from kernelgrid.store.schema import ERROR_STEPS
from kernelgrid.store.spec import Tolerance
from kernelgrid.text import spelling
from kernelgrid.text.wording import STUDY, Wording

Row = dict[str, Any]

PRECISIONS = ("full", "working", "reduced")  # from the best
_KINDS = ("logic", "bias", "precision")  # from the gravest
_OPENINGS = {
    CallKind.CONFIG: "with the autotune config {setting}, ",
    CallKind.FRESH: "on fresh inputs, ",
    CallKind.AGAIN: "in a later call, ",
    CallKind.ONE_INPUT: "after a call that differed in one input only, as if a cache ignored it, ",
    CallKind.STREAM: "its work is not ordered with the caller's stream: called on a new one, ",
    CallKind.RELAUNCH: "on the same inputs, {setting} gave another result, as in a race: ",
}


@dataclass(frozen=True)
class Limits:
    element: float = 2.0
    norm: float = 2.0
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    precision: str | None = None
    # Whether a user has set one of the numbers, which then replace the other tests.
    given: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Verdict:
    """True if the kernel is right."""

    status: str  # ok | wrong | error | timeout | skipped
    reason: str = ""
    precision: str = ""  # of a right kernel: full | working | reduced
    fault: str = ""  # of a failing one, if its values say: logic | bias | precision | empty
    error_map: str = field(default="", repr=False)
    notes: str = ""
    repeatable: bool | None = None  # whether repeated launches gave identical bits
    summary: str = field(default="", repr=False)  # of a wrong result: the first clause of the reason
    comparison: Row | None = field(default=None, repr=False, compare=False)  # the check that it failed

    def __bool__(self) -> bool:
        return self.status == "ok"


_NAMES = [each.name for each in fields(Limits) if each.name != "given"]


def limits_for(row: Row, tolerances: Sequence[Tolerance]) -> Limits:
    """The config wins over the kernel file, and in both an entry for the dtype wins over one for all."""
    own = json.loads(row.get("tolerance_json") or "{}")
    if not isinstance(own, dict):
        raise ValueError("it is not a dict")
    by_dtype = {spelling.dtype(name): value for name, value in own.items() if isinstance(value, dict)}
    general = {name: value for name, value in own.items() if not isinstance(value, dict)}
    for name, value in (item for entry in (general, *by_dtype.values()) for item in entry.items()):
        if name == "precision":
            if value not in PRECISIONS:
                raise ValueError(spelling.unknown("precision", value, PRECISIONS))
        elif name not in _NAMES or type(value) not in (int, float) or not value >= 0:
            raise ValueError(f"{name!r}: {value!r} is no limit; give numbers for {', '.join(_NAMES[:-1])}")
    configured = [
        {name: getattr(each, name) for name in _NAMES if getattr(each, name) is not None}
        for dtype in (None, row["dtype"])
        for each in tolerances
        if (each.kernel, each.dtype) == (row["kernel"], dtype)
    ]
    limits = Limits()
    for entry in (general, by_dtype.get(row["dtype"], {}), *configured):
        if entry.keys() & {"element", "norm"}:  # a weaker entry's fixed limits would switch these off
            limits = replace(limits, max_abs_error=None, max_rel_error=None)
        limits = replace(limits, **entry, given=limits.given or bool(entry.keys() - {"precision"}))
    return limits


def judge(row: Row, tolerances: Sequence[Tolerance] = ()) -> tuple[str, str]:
    """The status and reason of a cell file's kernel row."""
    verdict = assess(row, tolerances)
    return verdict.status, verdict.reason


def assess(row: Row, tolerances: Sequence[Tolerance] = (), wording: Wording = STUDY) -> Verdict:
    """A row that is no cell's needs only its `checks`, or else its `outcome` and `reason`."""
    verdict = _verdict({"kernel": "", "dtype": "", "outcome": "measured"} | row, tolerances, wording)
    return replace(verdict, notes=row.get("notes") or "", repeatable=row.get("repeatable"))


def _verdict(row: Row, tolerances: Sequence[Tolerance], wording: Wording) -> Verdict:
    try:
        limits = limits_for(row, tolerances)
    except ValueError as error:
        return Verdict("error", f"the kernel file's TOLERANCE is unusable: {error}")
    if row["outcome"] != "measured":
        return Verdict("error" if row["outcome"] == "refused" else row["outcome"], row["reason"])
    checks = [each for each in row["checks"] if each["elements"]]
    if failing := [each for each in checks if not _passes(each, limits)]:
        call = failing[0].get("call")  # in a model, the first wrong call is the culprit
        own = (each for each in failing if each.get("call") == call)
        check = min(own, key=lambda each: _KINDS.index(_kind(each)))
        # Fresh inputs are no lead if the first ones failed too.
        is_first = (
            check["stage"] in (CallKind.FRESH, CallKind.AGAIN) and failing[0]["stage"] == CallKind.FIRST
        )
        opening = "" if is_first else _OPENINGS.get(check["stage"], "").format_map(check)
        opening = f"{call}: {opening}" if call else opening
        first, *details = _clauses(check, limits)
        clauses = [opening + first, *details, _diagnosis(check, row, wording), row.get("reason")]
        reason, error_map = "; ".join(filter(None, clauses)), check.get("error_map") or ""
        wrong = Verdict("wrong", reason, fault=_kind(check), error_map=error_map, summary=opening + first)
        return replace(wrong, comparison=check)
    for output in dict.fromkeys(each["output"] for each in checks):
        # A single sum may be near zero by chance, but not for both sets of values.
        if all(causes := [each.get("empty") for each in checks if each["output"] == output]):
            return Verdict("error", f"nothing was checked: {causes[0]}; choose other inputs", fault="empty")
    return Verdict("ok", precision=max(map(_precision, checks), key=PRECISIONS.index, default="full"))


def _precision(check: Row) -> str:
    if (check.get("bias") or 0) <= 1:
        if check["element_error"] <= Limits.element and check["norm_error"] <= Limits.norm:
            return "full"
        if all(
            check.get(name) is not None and check[name] <= 1 for name in ("working_element", "working_norm")
        ):
            return "working"
    return "reduced"


def _passes(check: Row, limits: Limits) -> bool:
    if check["unwritten"] or check["nonfinite_mismatches"]:
        return False
    reached = _precision(check)
    if limits.precision == "full" and reached != "full":
        return False
    if limits.given and not _over_the_limits(check, limits):
        return True
    if limits.given and limits.precision in (None, "full"):
        return False
    return reached != "reduced" or (limits.precision == "reduced" and _kind(check) == "precision")


def _over_the_limits(check: Row, limits: Limits) -> str:
    pairs: Mapping[str, float | None] = {
        "max_abs_error": limits.max_abs_error,
        "rel_error": limits.max_rel_error,
    }
    if all(limit is None for limit in pairs.values()):
        pairs = {"element_error": limits.element, "norm_error": limits.norm}
    return next((name for name, limit in pairs.items() if limit is not None and check[name] > limit), "")


def _kind(check: Row) -> str:
    """A check that only a stricter tolerance fails has none stored, nor has one of an earlier release."""
    broken = check["unwritten"] or check["nonfinite_mismatches"] or _precision(check) == "reduced"
    return check.get("fault") or ("logic" if broken else "precision")


def _clauses(check: Row, limits: Limits) -> list[str]:
    output = check["output"]
    among = f"of {check['elements']} elements of {output}"
    index = ", ".join(map(str, check["worst_index"]))
    worst = f"the worst is at [{index}]: got {check['worst_got']:.9g}, expected {check['worst_expected']:.9g}"
    in_norm = f"the relative error is {check['rel_error']:.2g}, and eager's {check['eager_rel_error']:.2g}"
    if check["unwritten"]:
        return [f"{check['unwritten']} {among} were never written", worst]
    if check["nonfinite_mismatches"]:
        return [f"{check['nonfinite_mismatches']} {among} differ in being NaN or infinite", worst]
    over = _over_the_limits(check, limits) if limits.given else ""
    if over in (fixed := {"max_abs_error": limits.max_abs_error, "rel_error": limits.max_rel_error}):
        return [f"{over} of {output} is {check[over]:.3g}, over the limit of {fixed[over]:g}", worst]
    by_working = not limits.given and check.get("wrong_elements") is not None
    if count := check["wrong_elements"] if by_working else _count_over(check, limits.element):
        return [f"{count} {among} are off", worst, in_norm]
    how = "is off" if check.get("fault") in ("logic", "bias") else "has lost precision"
    return [f"{output} {how} over its {check['elements']} elements: {in_norm}", worst]


def _diagnosis(check: Row, row: Row, wording: Wording) -> str:
    """Which kind of fault it is."""
    if check.get("fault") == "logic":
        return ": ".join(filter(None, ["a logic error", check.get("pattern")]))
    if check.get("fault") == "bias":
        digits = max(3, 2 - math.floor(math.log10(abs(check["slope"]))))
        return f"a bias: it is {1 + check['slope']:.{digits}g} times the truth"
    if check.get("fault") != "precision":
        return "right at working precision only" if _precision(check) == "working" else ""
    cause = "TF32 or a half-precision step" if row["dtype"] == "float32" else "a half-precision accumulator"
    kernel = row["kernel"] if row["kernel"].isidentifier() else json.dumps(row["kernel"])
    entry = f"{{kernel: {kernel}, dtype: {row['dtype']}, precision: reduced}}"
    line = wording.accept_reduced or f"add to the config: tolerances: [{entry}]"
    return f"lost precision, as from {cause}; to accept it, {line}"


def _count_over(check: Row, limit: float) -> int | str:
    if check["element_error"] <= limit:
        return 0
    step = bisect.bisect_left(ERROR_STEPS, limit)
    count = check["elements_over"][step] if step < len(ERROR_STEPS) else 0
    return count if limit in ERROR_STEPS else f"at least {max(count, 1)}"

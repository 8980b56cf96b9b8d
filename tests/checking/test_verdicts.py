import json

import pytest

from kernelgrid.checking.verdicts import Limits, judge, limits_for
from kernelgrid.store.schema import ERROR_STEPS
from kernelgrid.store.spec import Tolerance

WORST = "the worst is at [3, 7]: got 1.5, expected 1.25"
IN_NORM = "the relative error is 0.001, and eager's 0.0002"


def row(own=None, **changes):
    check = {
        "stage": "first",
        "output": "the output",
        "elements": 100,
        "unwritten": 0,
        "nonfinite_mismatches": 0,
        "elements_over": [9 if step <= 2 else 4 if step <= 4 else 0 for step in ERROR_STEPS],
        "worst_index": [3, 7],
        "worst_got": 1.5,
        "worst_expected": 1.25,
        "element_error": 0.5,
        "norm_error": 1.0,
        "rel_error": 1e-3,
        "eager_rel_error": 2e-4,
        "max_abs_error": 0.25,
    }
    return {
        "kernel": "mine",
        "dtype": "float16",
        "outcome": "measured",
        "tolerance_json": json.dumps(own or {}),
        "checks": [check, check | changes],
    }


@pytest.mark.parametrize(
    ("changes", "sentence"),
    [
        ({"element_error": 5}, f"9 of 100 elements of the output are off; {WORST}; {IN_NORM}"),
        ({"norm_error": 3}, f"the output has lost precision over its 100 elements: {IN_NORM}; {WORST}"),
        (
            {"unwritten": 2, "element_error": 5},
            f"2 of 100 elements of the output were never written; {WORST}",
        ),
        (
            {"nonfinite_mismatches": 1, "stage": "repeat"},
            f"on fresh inputs, 1 of 100 elements of the output differ in being NaN or infinite; {WORST}",
        ),
    ],
)
def test_each_fault_has_its_sentence(changes, sentence):
    assert judge(row(**changes)) == ("wrong", sentence)


def test_an_error_at_the_limit_passes():
    assert judge(row(element_error=2, norm_error=2)) == ("ok", "")


def test_between_the_stored_steps_the_count_is_a_lower_bound():
    assert judge(row({"element": 3}, element_error=5))[1].startswith("at least 4 of 100")


def test_a_tolerance_holds_for_its_kernel_and_dtype_alone():
    def status(*key):
        return judge(row(element_error=5), [Tolerance(*key, element=8)])[0]

    assert [status("mine"), status("mine", "float16")] == ["ok", "ok"]
    assert [status("other"), status("mine", "float32")] == ["wrong", "wrong"]


def test_the_config_wins_over_the_file_and_a_dtype_over_all():
    own = {"element": 3, "norm": 3, "fp16": {"element": 4}, "float32": {"norm": 9}}
    assert limits_for(row(own), []) == Limits(element=4, norm=3)
    configured = [Tolerance("mine", "float16", element=6), Tolerance("mine", element=5, norm=5)]
    assert limits_for(row(own), configured) == Limits(element=6, norm=5)


def test_fixed_limits_replace_the_derived_ones():
    assert judge(row({"max_abs_error": 0.5}, element_error=50))[0] == "ok"
    assert judge(row(), [Tolerance("mine", max_rel_error=1e-4)]) == (
        "wrong",
        f"rel_error of the output is 0.001, over the limit of 0.0001; {WORST}",
    )


def test_a_files_fixed_limit_does_not_silence_the_configs():
    assert judge(row({"max_abs_error": 1}, element_error=5), [Tolerance("mine", element=4)])[0] == "wrong"


@pytest.mark.parametrize("fault", ["unwritten", "nonfinite_mismatches"])
def test_no_tolerance_excuses(fault):
    assert judge(row({"max_abs_error": 1e9}, **{fault: 1}))[0] == "wrong"


@pytest.mark.parametrize(
    "own",
    [
        0.01,
        {"atol": 1},
        {"norm": "3"},
        {"norm": -1},
        {"norm": float("nan")},
        {"flaot16": {}},
        {"bf16": {"x": 1}},
    ],
)
def test_an_unusable_tolerance_is_an_error(own):
    status, reason = judge(row(own))
    assert status == "error"
    assert reason.startswith("the kernel file's TOLERANCE is unusable")


@pytest.mark.parametrize(("outcome", "status"), [("refused", "error"), ("timeout",) * 2, ("skipped",) * 2])
def test_a_cell_without_statistics_keeps_its_reason(outcome, status):
    assert judge(row() | {"outcome": outcome, "reason": "why"}) == (status, "why")

"""The kinds of value that the config's keys hold."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator

from kernelgrid import spelling

STRICT = ConfigDict(extra="forbid", frozen=True)


def _text(value: Any) -> Any:
    if isinstance(value, int | float):
        return json.dumps(value)  # as it was written, or the loader would have left it text
    return value.strip() if isinstance(value, str) else value


def _baseline(value: Any) -> str:
    known = "eager", "compile", "max_autotune", "peers"
    if (name := str(value).strip().lower().replace("-", "_")) not in known:
        raise ValueError(spelling.unknown("baseline", value, known))
    return name


OrEmpty = BeforeValidator(lambda value: {} if value is None else value)
ListOrEmpty = BeforeValidator(lambda value: [] if value is None else spelling.listed(value))
Keyword = Annotated[str, PlainValidator(spelling.identifier)]
Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[list[Text], ListOrEmpty]
Dtype = Annotated[str, PlainValidator(spelling.dtype)]
Count = Annotated[int, Field(ge=1), BeforeValidator(spelling.whole)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(spelling.whole)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(spelling.real)]
Limit = Annotated[float, Field(ge=0), BeforeValidator(spelling.real)]
Truth = Annotated[bool, PlainValidator(spelling.truth)]
Baselines = Annotated[list[Annotated[str, PlainValidator(_baseline)]], BeforeValidator(spelling.words)]

"""What all groups of settings share: strict validation, and errors that name the cause."""

from __future__ import annotations

import enum
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
import pydantic
from pydantic import BeforeValidator

from parl_agents.errors import InputError
from parl_agents.settings.other_names import unknown_setting

_Group = TypeVar("_Group", bound="Settings")
_WRITTEN_NUMBER = re.compile(r"([-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)([kKM]?)")
_AMBIGUOUS = re.compile(r"[-+]?(\d+(,\d+)+[kKM]?|[\d.]+m)")
AMBIGUOUS_WHOLE = re.compile(r"[1-9]\d{0,2}(\.\d{3})+|0\d+")
"""Dots that may group thousands, and a zero that may mean octal."""
PRIVATE = ("env_kwargs", "eval_env_kwargs", "wrappers")
"""Their values go to the user's code and may hold a secret, so only the run's config has them."""
_DEEPEST_ARGUMENT = 32
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200
_TWO_READINGS = "That number is ambiguous. Write it like 1500, 1_500, 1.5k, 2M or 0.5"
_FORMS = {"list_type": ", written as [first, second]", "dict_type": ", written as {key: value}"}


def _number(value: Any) -> Any:
    """Read numbers as people write them: `1e6`, `1_000_000`, `500k`, `2M`."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    if isinstance(value, str) and _AMBIGUOUS.fullmatch(value.strip()):
        raise ValueError(_TWO_READINGS)
    if isinstance(value, str) and (match := _WRITTEN_NUMBER.fullmatch(value.strip())):
        number = Decimal(match[1]) * {"": 1, "k": 1000, "K": 1000, "M": 1_000_000}[match[2]]
        return int(number) if number == number.to_integral_value() else float(number)
    return value


def _whole_number(value: Any) -> Any:
    if isinstance(value, str) and AMBIGUOUS_WHOLE.fullmatch(value.strip()):
        raise ValueError(_TWO_READINGS)
    return _number(value)


def _address(value: str) -> str:
    match = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*:([0-9]{1,5})", value)
    if not match or not 0 < int(match[1]) < 65536:
        raise ValueError("Input should be HOST:PORT, with a host name or an IPv4 address")
    return value


def plain_argument(value: Any, depth: int = 0) -> Any:
    """Convert `value` to the types that a config file gives back as they were."""
    if depth > _DEEPEST_ARGUMENT:
        raise ValueError(f"An argument may nest {_DEEPEST_ARGUMENT} levels deep at most")
    if isinstance(value, dict):
        return {plain_argument(key): plain_argument(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(plain_argument(item, depth + 1) for item in value)
    value = value.value if isinstance(value, enum.Enum) and isinstance(value, (int, str)) else value
    value = value.item() if isinstance(value, np.generic) else value
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if value is not None:
        raise ValueError(
            f"A config cannot store a {type(value).__name__}: use numbers, text, None, lists, tuples and "
            "dicts, or pass it inside a callable that makes the environment"
        )
    return None


def without_private(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` without those that may hold a secret."""
    return {key: value for key, value in settings.items() if key not in PRIVATE}


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:[0-9]+)?", value):
        raise ValueError("Input should be 'auto', 'cpu', 'gpu' or 'gpu:N'")
    return value


Device = Annotated[str, pydantic.AfterValidator(_device)]
Argument = Annotated[Any, pydantic.AfterValidator(lambda value: plain_argument(value))]
Address = Annotated[str, pydantic.AfterValidator(_address)]
Integer = Annotated[int, BeforeValidator(_whole_number)]
Number = Annotated[float, BeforeValidator(_number)]
Count = Annotated[Integer, pydantic.Field(ge=1)]
Natural = Annotated[Integer, pydantic.Field(ge=0)]
Positive = Annotated[Number, pydantic.Field(gt=0)]
NonNegative = Annotated[Number, pydantic.Field(ge=0)]
Fraction = Annotated[Number, pydantic.Field(ge=0, le=1)]


class RunContext(NamedTuple):
    """The facts about a run that decide whether one of its settings has an effect."""

    settings: Mapping[str, Any]
    """All settings of the run, by name."""
    observations: Sequence[Any]
    """The fields of the observation space."""
    is_continuous: Sequence[bool]
    """For each field of the action space, whether it is a Box."""
    has_own_model: bool


Ineffective = Iterator[tuple[str, str]]
"""Pairs of settings' names, separated by spaces, and the end of the sentence "NAME has no effect …"."""


class Settings(pydantic.BaseModel):
    """A group of settings. The string under each field is its entry in the manual."""

    model_config = pydantic.ConfigDict(
        defer_build=True, extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def without_effect(self, run: RunContext) -> Ineffective:
        """Yield the settings of this group that have no effect in `run`. A user who gives one is refused."""
        yield from ()

    @classmethod
    def parse(cls: type[_Group], values: Mapping[str, Any]) -> _Group:
        """Validate `values`, or raise an `InputError` that names the setting."""
        for key in values:
            if key not in cls.model_fields:
                raise unknown_setting(key, cls.model_fields)
        try:
            return cls.model_validate(dict(values))
        except pydantic.ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            causes = (
                problem["msg"].removeprefix("Value error, ") + _FORMS.get(problem["type"], "")
                for problem in error.errors()
                if problem["loc"][0] == key
            )
            cause = "; or ".join(dict.fromkeys(text[0].lower() + text[1:].rstrip(".") for text in causes))
            shown = "" if key in PRIVATE else f" {_BRIEF.repr(values.get(key))}"
            raise InputError(f"Bad value{shown} for {key}: {cause}.") from None

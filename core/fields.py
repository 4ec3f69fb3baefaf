"""The pydantic field types, validators and base model that the configuration and the request share."""

import difflib
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import BaseModel, Extra, ValidationError, root_validator, validator

from .errors import ReachError
from .validation import SECONDS_BY_UNIT, parse_duration

MAX_ID_BYTES = 255


def ensure_list(value: Any) -> list[Any]:
    """Return `value` if it is a list, and otherwise a list that contains it."""
    return value if isinstance(value, list) else [value]


def parse_identifier(value: object) -> str:
    """Return `value` as a key or thread ID: any printable string, or an integer's digits. Raises `ValueError`."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("must be a string or an integer")
    text = str(value)
    if not text or text != text.strip():
        raise ValueError("must not be empty, nor start or end with a space")
    if not text.isprintable() and any(unicodedata.category(char) in ("Cc", "Cs") for char in text):
        raise ValueError("must not contain control characters")
    if len(text.encode()) > MAX_ID_BYTES:
        raise ValueError(f"is longer than the limit of {MAX_ID_BYTES} bytes")
    if text in (".", ".."):
        raise ValueError("cannot be '.' or '..', which are not usable as URL path segments")
    return text


def create_integer_validator(*field_names: str) -> Any:
    """Return a validator that rejects 1.9 and `true` in the int fields `field_names`. Pydantic would read both as 1."""

    def validate_integer(value: object) -> object:
        if isinstance(value, bool) or isinstance(value, float) and not value.is_integer():
            raise ValueError("must be a whole number")
        return value

    return validator(*field_names, pre=True, allow_reuse=True)(validate_integer)


def create_pair_validator(first_name: str, second_name: str) -> Any:
    """Return a validator that requires both of the fields `first_name` and `second_name`, or neither."""

    def validate_pair(cls: type, values: dict[str, Any]) -> dict[str, Any]:
        if bool(values[first_name]) != bool(values[second_name]):
            raise ValueError(f"{first_name} and {second_name} require each other; set both")
        return values

    return root_validator(skip_on_failure=True, allow_reuse=True)(validate_pair)


def _parse_strings(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, bool) or not isinstance(item, str | int) or item == "" for item in items):
        raise ValueError("must be a non-empty string, or a list of them")
    return [str(item) for item in items]


class ParsedField:
    """A pydantic field type whose value is the result of `parse`, and whose JSON schema is `schema`."""

    parse: ClassVar[Callable[[Any], Any]]
    schema: ClassVar[dict[str, Any]] = {"type": "string"}

    @classmethod
    def __get_validators__(cls) -> Iterator[Callable[[Any], Any]]:
        yield lambda value: cls.parse(value)

    @classmethod
    def __modify_schema__(cls, schema: dict[str, Any]) -> None:
        schema.update(cls.schema)


@dataclass(frozen=True)
class Rate(ParsedField):
    """A quota: at most `count` in any `period_seconds`."""

    count: float
    period_seconds: float

    @classmethod
    def parse(cls, value: object) -> "Rate":
        """Return the rate in a `value` such as `50/s` or `100/10m`. Raises `ValueError`."""
        if isinstance(value, Rate):
            return value
        count, _, unit = str(value).lower().replace(" ", "").partition("/")
        with suppress(ValueError):
            rate = cls(float(count), SECONDS_BY_UNIT.get(unit) or parse_duration(unit))
            if 0 < rate.count < math.inf and rate.period_seconds > 0:
                return rate
        raise ValueError(f"{value!r:.80} is not a rate; write it as 50/s, 20/min or 100/10m")


def create_field_type(parse: Callable[[Any], Any], **schema: Any) -> type[ParsedField]:
    """Return a `ParsedField` type for `parse`, whose JSON schema is `schema`, or by default a string."""
    return type("Field", (ParsedField,), {"parse": staticmethod(parse), "schema": schema or ParsedField.schema})


# The type checker sees each field as the type of its parsed value. A list field also accepts a single item.
if TYPE_CHECKING:
    Duration = float
    Identifier = str
    StringList = list[str]
    RateList = list[Rate]
else:
    Duration = create_field_type(parse_duration)
    Identifier = create_field_type(parse_identifier)
    StringList = create_field_type(
        _parse_strings, anyOf=[{"type": "string"}, {"type": "array", "items": {"type": "string"}}]
    )
    RateList = create_field_type(lambda value: [*map(Rate.parse, ensure_list(value))])


def suggest_name(name: object, valid_names: Iterable[str]) -> str:
    """Return a hint for an unknown `name`: the closest of `valid_names`, or else all of them."""
    names, text = sorted(valid_names), str(name)[:MAX_ID_BYTES]
    for spelling in (text, unicodedata.normalize("NFKC", text).lower()):
        if matches := difflib.get_close_matches(spelling, names, n=1):
            return f"did you mean {matches[0]!r}?"
    return f"choose from: {', '.join(names)}" if names else "none is configured"


@cache
def _get_field_aliases(model: type[BaseModel]) -> set[str]:
    return {field.alias for field in model.__fields__.values()}


class StrictModel(BaseModel, extra=Extra.forbid, copy_on_model_validation="none"):
    """Rejects unknown keys, and treats `null` as an omitted field, as YAML files and agent platforms intend it."""

    @root_validator(pre=True)
    def _reject_unknown_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        non_null_values = {key: value for key, value in values.items() if value is not None}
        if cls.__config__.extra is Extra.forbid:
            valid_keys = _get_field_aliases(cls)
            for key in non_null_values.keys() - valid_keys:
                raise ValueError(f"unknown key {str(key)[:80]!r}; {suggest_name(key, valid_keys)}")
        return non_null_values

    @classmethod
    def parse(cls, data: object, error_type: type[ReachError], location: str = "") -> Self:
        """Return `data` as a model, or raise `error_type` with one line per error, whose path starts at `location`."""
        if not isinstance(data, dict) or not all(isinstance(key, str) for key in data):
            raise error_type(f"{location + ': ' if location else ''}expected an object of named fields")
        try:
            return cls(**data)
        except ValidationError as validation_error:
            lines = []
            for error in validation_error.errors()[:10]:
                path = ".".join(str(part) for part in (location, *error["loc"]) if part not in ("", "__root__"))
                message = "is required; add it" if error["type"] == "value_error.missing" else error["msg"]
                lines.append(f"{path:.300}: {message:.2000}" if path else f"{message:.2000}")
            raise error_type("\n".join(lines)) from None

"""Converts structs and dataclasses to JSON values and back."""

import json
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def to_builtins(value: Any) -> Any:
    """Return `value` as dicts, lists and scalars, under the stored names of its fields."""
    return msgspec.to_builtins(value)


def convert_to_type(data: Any, target_type: type[T]) -> T:
    """Return the JSON value `data` as a `target_type`. Raises `msgspec.ValidationError`."""
    return msgspec.convert(data, target_type)


def encode_json(value: Any) -> bytes:
    """Return `value` as UTF-8 JSON. A lone surrogate becomes `?`."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate, which must not block a workflow
        return json.dumps(to_builtins(value), ensure_ascii=False).encode(errors="replace")


def parse_signal_argument(args: tuple[Any, ...], target_type: type[T]) -> T | None:
    """Return the only item of `args` as a `target_type`, or None if there is no such item: handlers must not raise."""
    try:
        return convert_to_type(args[0], target_type) if len(args) == 1 else None
    except msgspec.ValidationError:
        return None

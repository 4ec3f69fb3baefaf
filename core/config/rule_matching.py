"""Validates and evaluates a rule's `match`: conditions on a request's fields and payload."""

import unicodedata
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from operator import ge, gt, le, lt
from typing import Any

from ..fields import ensure_list, suggest_name
from ..request import PRIORITIES, Request
from ..templates import get_by_path

_COMPARISONS = {"gt": gt, "gte": ge, "lt": lt, "lte": le}
_OPERATORS = (*_COMPARISONS, "not", "contains", "exists")
_NESTED_FIELDS = ("payload", "expect", "steps")


def _parse_number(value: object) -> Decimal | None:
    """Also accept numeric strings, because language models often quote numbers."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(InvalidOperation):
            return number if (number := Decimal(str(value))).is_finite() else None
    return None


def _validate_values(path: str, operand: Any) -> None:
    values = ensure_list(operand)
    if not values or not all(isinstance(value, str | int | float) for value in values):
        raise ValueError(f"{path}: must be a scalar value, or a list of them")
    if path == "priority" and not all(str(value).upper() in PRIORITIES for value in values):
        raise ValueError("priority: must be P0, P1, P2 or P3")


def validate_condition(path: str, condition: Any) -> None:
    """Raise `ValueError` unless `path` is a dotted path into a request and `condition` is valid for it."""
    field_name, _, nested_path = path.partition(".")
    if field_name not in Request.__fields__:
        raise ValueError(f"a request has no field {field_name!r}; {suggest_name(field_name, Request.__fields__)}")
    if nested_path and field_name not in _NESTED_FIELDS:
        raise ValueError(f"{path}: {field_name} has no nested fields")
    if not isinstance(condition, dict) or not condition:
        return _validate_values(path, condition)
    for operator, operand in condition.items():
        if operator not in _OPERATORS:
            raise ValueError(f"{path}: there is no comparison {operator!r}; {suggest_name(operator, _OPERATORS)}")
        if operator in _COMPARISONS and _parse_number(operand) is None:
            raise ValueError(f"{path}: {operator} takes a number; for anything else, list the values")
        if operator == "exists" and not isinstance(operand, bool):
            raise ValueError(f"{path}: exists takes true or false")
        if operator in ("not", "contains"):
            _validate_values(path, operand)


def _normalize_text(value: Any) -> str:
    """Make look-alike strings equal, so that a full-width letter or a no-break space cannot bypass an approval."""
    return unicodedata.normalize("NFKC", str(value)).casefold()


def _is_equal(value: Any, expected: Any) -> bool:
    if not isinstance(expected, str) and (number := _parse_number(expected)) is not None:
        return _parse_number(value) == number
    return _normalize_text(value) == _normalize_text(expected)


def _evaluate_operator(operator: str, operand: Any, value: Any, match_if_undecidable: bool) -> bool:
    if operator == "exists":
        return (value is not None) is operand
    if operator == "not":
        return not _evaluate_operator("is", operand, value, False)
    if value is None:
        return False
    if operator == "contains":
        text = _normalize_text(value)
        return any(_normalize_text(substring) in text for substring in ensure_list(operand))
    if compare := _COMPARISONS.get(operator):
        number = _parse_number(value)
        return match_if_undecidable if number is None else bool(compare(number, Decimal(str(operand))))
    return any(_is_equal(value, expected) for expected in ensure_list(operand))


def matches_conditions(conditions: dict[str, Any], fields: dict[str, Any], match_if_undecidable: bool = False) -> bool:
    """Return whether a request's `fields` meet all `conditions`, by path. In a list, one matching element suffices.

    With `match_if_undecidable`, a non-number passes a comparison, and a step reference passes any condition.
    """
    for path, condition in conditions.items():
        if match_if_undecidable and _has_step_reference(fields, path):
            continue
        terms = (condition if isinstance(condition, dict) else {"is": condition}).items()
        if not any(
            all(_evaluate_operator(operator, operand, value, match_if_undecidable) for operator, operand in terms)
            for value in ensure_list(get_by_path(fields, path)) or [None]
        ):
            return False
    return True


def _has_step_reference(fields: dict[str, Any], path: str) -> bool:
    """Return whether the value at `path`, or its nearest existing ancestor, comes from an earlier step's result."""
    if not fields.get("steps") or not path.startswith("payload"):
        return False
    while (value := get_by_path(fields, path)) is None and "." in path:
        path = path.rpartition(".")[0]
    return any(isinstance(text, str) and "{{" in text and "steps" in text for text in ensure_list(value))

"""Converts between a routing rule and the fields of the rule editor's form."""

import csv
import json
import re
from dataclasses import dataclass
from typing import Any

from ...core.errors import InvalidRequest
from .page_context import Form

COMPARISON_LABELS = {
    "is": "is",
    "not": "is not",
    "contains": "contains",
    "gt": "is more than",
    "gte": "is at least",
    "lt": "is less than",
    "lte": "is at most",
    "present": "is given",
    "missing": "is not given",
}
FIELD_LABELS = {
    "intent": "Intent",
    "priority": "Priority",
    "agent_id": "Agent",
    "target_user": "Person",
    "target_type": "Kind of target",
    "thread_id": "Thread",
    "task_id": "Task",
}
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d{1,9})?")


@dataclass
class ConditionRow:
    """One condition of a rule's `match`. `text` is the `operand` as comma-separated values."""

    field: str = ""
    comparison: str = "is"
    text: str = ""
    operand: Any = None


def _format_operand(operand: Any) -> str:
    values = map(str, operand if isinstance(operand, list) else [operand])
    return ", ".join('"{}"'.format(v.replace('"', '""')) if re.search('[,"]', v) else v for v in values)


def list_rule_conditions(rule: dict[str, Any]) -> list[ConditionRow]:
    """Return a row for each condition in the `match` of `rule`."""
    rows = []
    for field, condition in rule.get("match", {}).items():
        for operator, operand in (condition if isinstance(condition, dict) else {"is": condition}).items():
            if operator == "exists":
                rows.append(ConditionRow(field, "present" if operand else "missing"))
            else:
                rows.append(ConditionRow(field, operator, _format_operand(operand), operand))
    return rows


def list_form_conditions(form: Form) -> list[ConditionRow]:
    """Return the rows of `form` that are not empty, unvalidated."""
    cells = zip(*map(form.getlist, ("field", "comparison", "value")), strict=False)
    rows = (ConditionRow(field.strip(), comparison, text.strip()) for field, comparison, text in cells)
    return [row for row in rows if row.field or row.text]


def _parse_operand(row: ConditionRow, old_rule: dict[str, Any]) -> Any:
    for old_row in list_rule_conditions(old_rule):
        # The text does not distinguish 7 from "7", so an unedited row keeps its operand.
        if (old_row.field, old_row.comparison, old_row.text) == (row.field, row.comparison, row.text):
            return old_row.operand
    try:
        cells = [cell.strip() for cell in next(csv.reader([row.text], skipinitialspace=True), [])]
    except csv.Error:
        raise InvalidRequest(f"{row.field}: write the values on one line, with commas between them") from None
    allows_numbers = row.field not in FIELD_LABELS and row.comparison != "contains"
    values = [json.loads(cell) if allows_numbers and _NUMBER.fullmatch(cell) else cell for cell in cells if cell]
    return values[0] if len(values) == 1 else values


def parse_match(rows: list[ConditionRow], old_rule: dict[str, Any]) -> dict[str, Any]:
    """Return the `match` for `rows`, the edited conditions of `old_rule`. Raises `InvalidRequest`."""
    operands_by_field: dict[str, dict[str, Any]] = {}
    for row in rows:
        if not row.field:
            raise InvalidRequest(f"choose the field that is compared with {row.text!r}")
        operator = "exists" if row.comparison in ("present", "missing") else row.comparison
        operands = operands_by_field.setdefault(row.field, {})
        if operator in operands or (operands and "is" in (operator, *operands)):
            raise InvalidRequest(f"{row.field} has two conflicting conditions; put its values in one, with commas")
        operands[operator] = row.comparison == "present" if operator == "exists" else _parse_operand(row, old_rule)
    return {field: operands.get("is", operands) for field, operands in operands_by_field.items()}


def parse_actions(form: Form) -> dict[str, Any]:
    """Return the rule in `form` without its `match`, unvalidated. An empty field is None.

    Raises `InvalidRequest` if the canary's share is not a number.
    """
    channels = form.getlist("channel")
    fallbacks = zip(form.getlist("fallback"), form.getlist("after"), strict=False)
    rule = get_stripped_fields(form, "name", "online", "digest", "priority") | {"canary": None, "approval": None}
    rule["channel"] = channels[0] if len(channels) == 1 else channels or None
    rule["fallback"] = [{"channel": name, "after": after.strip() or None} for name, after in fallbacks if name]
    if canary := form.get("canary"):
        if not _NUMBER.fullmatch(percent := form.get("share", "").strip() or "0"):
            raise InvalidRequest("the canary's share must be a number from 0 to 100")
        rule["canary"] = {"channel": canary, "traffic_ratio": float(percent) / 100}
    if "approval" in form or "approver" in form:
        rule["approval"] = {"approvers": form.getlist("approver")} | get_stripped_fields(form, "quorum", "timeout")
    return rule


def get_stripped_fields(form: Form, *names: str, prefix: str = "") -> dict[str, Any]:
    """Return the stripped value of the field `prefix + name` for each of `names`, or None if it is empty."""
    return {name: form.get(prefix + name, "").strip() or None for name in names}

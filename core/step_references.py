"""References from a saga step to an earlier step's result: `{{ steps.reserve.response.order_id }}`.

Agents write these, often next to untrusted text, so they are lookups and not a template language. Any other text in
braces is left unchanged.
"""

import json
import re
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

from .security.redaction import REMOVED_SECRET_MARKER
from .serialization import encode_json
from .templates import TemplateError, get_by_path, map_strings
from .views import StepView

_REFERENCE_PATTERN = re.compile(
    r"\{\{\s*steps(?:\.([\w-]+)|\[(\d+)\])\.((?:response|answer|receipt)(?:\.[\w-]+|\[\d+\])*)\s*\}\}"
)
MAX_REFERENCED_BYTES = 1_000_000
REFERENCES_TOO_LARGE = f"references to earlier steps exceed the limit of {MAX_REFERENCED_BYTES:,} bytes"

# Replaces `step_results` that are too large to copy into every attempt. The activity then queries the workflow.
QUERY_WORKFLOW_MARKER = {"": "ask"}


def _get_path(match: re.Match[str]) -> str:
    return f"{match[1] or match[2]}.{match[3].replace('[', '.').replace(']', '')}"


def find_reference_paths(payload: Any) -> list[str]:
    """Return the distinct references in `payload`, as paths such as `reserve.response.order_id`."""
    paths: dict[str, None] = {}
    values = [payload]
    for value in values:  # iterative, because recursing into a large payload is too slow for a workflow task
        if isinstance(value, str) and "{{" in value:
            paths |= {_get_path(match): None for match in _REFERENCE_PATTERN.finditer(value)}
        elif isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
    return [*paths]


def find_step_indexes(payload: Any, names: Sequence[str | None]) -> list[int]:
    """Return the indexes of the steps that `payload` references. Raises `TemplateError` for any other step.

    `names` has the name, or None, of each step that it may reference.
    """
    indexes_by_label = {str(index): index for index in range(len(names))}
    indexes_by_label |= {name: index for index, name in enumerate(names) if name}
    labels = [path.partition(".")[0] for path in find_reference_paths(payload)]
    for label in labels:
        if label not in indexes_by_label:
            raise TemplateError(f"refers to step {label!r}, which has not run by then; steps count from 0")
    return sorted({indexes_by_label[label] for label in labels})


def collect_step_results(steps: Sequence[StepView]) -> dict[str, Any]:
    """Return the result of each of `steps`, by index and by name. A numeric name takes precedence over an index."""
    results = [{"response": step.response, "answer": step.answer, "receipt": step.receipt} for step in steps]
    by_name = {step.name: result for step, result in zip(steps, results, strict=True) if step.name}
    return {str(index): result for index, result in enumerate(results)} | by_name


def select_paths(results: dict[str, Any], paths: Sequence[str]) -> dict[str, Any]:
    """Return the parts of `results` at `paths`. A list along a path becomes an object keyed by the indexes used."""
    selected: dict[str, Any] = {path.partition(".")[0]: {} for path in paths}
    path_set = set(paths)
    for path in paths:
        if (value := get_by_path(results, path)) is None:
            continue
        *parents, leaf = path.split(".")
        if path_set.isdisjoint(accumulate(parents, "{}.{}".format)):  # no ancestor is selected entirely
            reduce(lambda node, name: node.setdefault(name, {}), parents, selected)[leaf] = value
    return selected


def resolve_references(payload: Any, results: dict[str, Any]) -> Any:
    """Return `payload` with its references replaced from `results`. A string that is one reference keeps its type.

    Raises `TemplateError` if a value is missing or contained a secret, or if the values exceed the size limit.
    """
    remaining_bytes = MAX_REFERENCED_BYTES

    def get_value(match: re.Match[str]) -> Any:
        nonlocal remaining_bytes
        if (result := get_by_path(results, _get_path(match))) is None:
            raise TemplateError(f"there is no value at {match[0][:200]}")
        if REMOVED_SECRET_MARKER.encode() in (encoded := encode_json(result)):
            raise TemplateError(f"the value at {match[0][:200]} contained a configured secret, which is not stored")
        if (remaining_bytes := remaining_bytes - len(encoded)) < 0:
            raise TemplateError(REFERENCES_TOO_LARGE)
        return result

    def get_text(match: re.Match[str]) -> str:
        result = get_value(match)
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)

    def resolve_string(text: str) -> Any:
        match = _REFERENCE_PATTERN.fullmatch(text)
        return get_value(match) if match else _REFERENCE_PATTERN.sub(get_text, text)

    return map_strings(payload, resolve_string)

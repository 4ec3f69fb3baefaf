"""The results of a saga's steps. Together they can be many times larger than one Temporal payload."""

from collections.abc import Callable
from functools import cache
from typing import Any

from temporalio import workflow

from ...core import names
from ...core.serialization import encode_json
from ...core.step_references import (
    MAX_REFERENCED_BYTES,
    QUERY_WORKFLOW_MARKER,
    collect_step_results,
    find_reference_paths,
    select_paths,
)
from ...core.templates import get_by_path
from ...core.views import StepView
from .context import RequestContext
from .step import StepRun

# Copying more than this into every attempt of every delivery would fill the history.
MAX_INLINE_BYTES = 4000
MAX_VIEW_BYTES = 500_000
ALWAYS_SHOWN_BYTES = 1000


class StepResults:
    """Selects from the results of the steps that `get_steps` returns, for activity inputs and for the view."""

    def __init__(self, context: RequestContext, get_steps: Callable[[], list[StepRun]]) -> None:
        self._context = context
        self._get_steps = get_steps
        self._last_referenced_step: dict[str, int] = {}  # by payload path
        if context.plan.saga:
            workflow.set_query_handler(names.STEP_RESULTS_QUERY, self._select_referenced)

    def select_for_payload(self, payload_path: str, referenced_steps: list[int]) -> dict[str, Any] | None:
        """Return the `step_results` of an activity's input for the payload at `payload_path`.

        That is None without `referenced_steps`, and `QUERY_WORKFLOW_MARKER` if they are too large to copy.
        """
        if not referenced_steps:
            return None
        self._last_referenced_step[payload_path] = max(referenced_steps)
        selected = self._select_referenced(payload_path)
        return selected if selected and len(encode_json(selected)) <= MAX_INLINE_BYTES else QUERY_WORKFLOW_MARKER

    def build_views(self) -> list[StepView]:
        """Return the views of the started steps, with up to `MAX_VIEW_BYTES` of results, the newest first.

        Of any other result, only what the open question's page displays is kept.
        """
        steps = self._get_steps()
        views, remaining_bytes = [step.build_view() for step in steps], MAX_VIEW_BYTES
        get_question_paths = cache(lambda: self._find_question_paths(steps[-1]))
        for index in reversed(range(len(steps) if self._context.plan.saga else 0)):
            view, number = views[index], str(steps[index].number)
            for name in ("answer", "response"):
                if (size_bytes := len(encode_json(value := getattr(view, name)))) <= max(
                    remaining_bytes, ALWAYS_SHOWN_BYTES
                ):
                    remaining_bytes -= size_bytes
                    continue
                split_paths = (path.partition(".") for path in get_question_paths())
                paths = [subpath for label, _, subpath in split_paths if label in (number, view.name)]
                if name not in paths:
                    note = f"it has {size_bytes:,} bytes; a status shows up to {MAX_VIEW_BYTES:,} of all results"
                    setattr(view, name, {"left_out": note} | select_paths({name: value}, paths).get(name, {}))
        return views

    def _select_referenced(self, payload_path: str) -> dict[str, Any] | None:
        """Return only the values that the payload references, or None if they exceed `MAX_REFERENCED_BYTES`."""
        steps = [step for step in self._get_steps() if not step.is_approval_step]
        step_count = self._last_referenced_step.get(payload_path, 0) + 1
        results = collect_step_results([step.build_view() for step in steps[:step_count]])
        paths = find_reference_paths(get_by_path(self._context.request, payload_path))
        remaining_bytes = MAX_REFERENCED_BYTES
        for path in paths:
            if (remaining_bytes := remaining_bytes - len(encode_json(get_by_path(results, path)))) < 0:
                return None
        return select_paths(results, paths)

    def _find_question_paths(self, step: StepRun) -> list[str]:
        is_question = step.response and step.response.spec.type != "callback" and step.plan.referenced_steps
        if not is_question or self._select_referenced(step.plan.payload_path) is None:
            return []
        return find_reference_paths(get_by_path(self._context.request, step.plan.payload_path))

"""The page behind a personal link. GET and HEAD have no side effects, since mail scanners open links."""

import json
import time
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from ...core.decision import DecisionRequest
from ...core.errors import Expired, InvalidRequest, NotFound, ReachError, Unauthorized
from ...core.security.tokens import DecisionClaims, LinkClaims
from ...core.status import Status
from ...core.step_references import collect_step_results, resolve_references
from ...core.templates import TemplateError, get_by_path
from ...core.views import Question, RequestView
from ...services.callbacks import REPLY_GRACE_SECONDS
from ...services.container import Container
from ...services.decisions import validate_response
from ..auth import count_call
from ..bodies import read_form
from ..dependencies import ContainerDependency
from ..rendering import redirect_to, render_page

router = APIRouter(prefix="/a", include_in_schema=False)

MAX_FORM_BYTES = 128_000
_DECIDED_STATUSES = (Status.APPROVED, Status.REJECTED, Status.ANSWERED)


async def _resolve_link(container: Container, token: str) -> tuple[LinkClaims, RequestView, Question]:
    claims = container.live_config.tokens.decode(LinkClaims, token)
    count_call(container.config, "link", claims.envelope_id, claims.person)
    if claims.person and claims.person not in container.config.people:
        raise Unauthorized("this link is no longer valid")
    try:
        record = await container.requests.queries.get_record(claims.envelope_id)
    except NotFound:
        raise Expired("this link has expired") from None
    view = await container.requests.queries.get_view(record)
    question = next((s.question for s in view.steps if s.question and s.question.round == claims.round), None)
    if not question or (record.closed_at and time.time() > record.closed_at + REPLY_GRACE_SECONDS):
        raise Expired("this link has expired")
    if not question.open and question.outcome not in _DECIDED_STATUSES:
        raise Expired(f"this link has expired: nobody responded, and the request is {question.outcome or view.status}")
    return claims, view, question


def build_question_content(stored_request: dict[str, Any], view: RequestView, question: Question) -> dict[str, Any]:
    """Return the whole payload of `question` as plain `title`, `text` and `details`. Markdown could hide a part."""
    payload = get_by_path(stored_request, question.source)
    results = collect_step_results(view.steps[: question.step] if question.source.startswith("steps.") else [])
    with suppress(TemplateError):  # the question was never sent, and an operator sees its unresolved references
        payload = resolve_references(payload, results) if results else payload
    payload = dict(payload)
    content = {name: payload.pop(name) if isinstance(payload.get(name), str) else None for name in ("title", "text")}
    if payload.get("format") in ("text", "markdown"):
        del payload["format"]
    details = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)
        for name, value in payload.items()
    }
    return content | {"details": details}


def get_choice(question: Question, index: str) -> str | None:
    """Return the choice of `question` at `index`, which is a form's value, or None if there is none."""
    return {str(position): choice for position, choice in enumerate(question.choices)}.get(index)


@router.api_route("/{token}", methods=["GET", "HEAD"])
async def show_question(token: str, container: ContainerDependency) -> Response:
    """Render the question that the link `token` refers to, or an error page."""
    try:
        claims, view, question = await _resolve_link(container, token)
        stored_request = await container.requests.queries.get_stored_request(view.envelope_id)
        content = build_question_content(stored_request, view, question)
    except ReachError as error:
        return render_page("error.html", error.http_status, message=str(error))
    return render_page("approval.html", person=claims.person, view=view, question=question, **content)


@router.post("/{token}")
async def submit_response(token: str, request: Request, container: ContainerDependency) -> Response:
    """Submit the form as the decision of the link's person, and redirect to the question. Renders any error."""
    try:
        link, view, question = await _resolve_link(container, token)
        form = dict(await read_form(request, MAX_FORM_BYTES))
        if "choice" in form:
            form |= {"action": "answer", "answer": get_choice(question, form.pop("choice")) or ""}
        decision = DecisionRequest.parse(form, InvalidRequest)
        # A second click on the same button is idempotent.
        if not any(vote.by == link.person and vote.action == decision.action for vote in question.votes):
            validate_response(view, question, link.person, decision)
            vote_fields = decision.action, time.time(), decision.comment, decision.answer
            claims = DecisionClaims(link.envelope_id, link.person, link.round, *vote_fields)
            await container.decisions.submit_claims(claims, "a personal link")
    except ReachError as error:
        return render_page("error.html", error.http_status, message=str(error))
    return redirect_to(token)

"""The pages that find, list and show requests, and the forms that decide on and cancel one."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Response

from ...core import search_attributes
from ...core.decision import DecisionRequest
from ...core.errors import Conflict, InvalidRequest, NotFound, Unavailable
from ...core.ids import compute_hash
from ...core.status import OPERATOR_ACTIONS_BY_STATUS, RESPONSE_ACTIONS_BY_TYPE, Action, Status
from ...core.views import RequestPage, RequestView
from ...services.request_queries import RequestQueries
from ...starter.backends.temporal import validate_identifier
from ...stores.temporal.visibility import ATTRIBUTES_BY_FILTER
from ..routes.approval_page import build_question_content, get_choice
from .page_context import PageContextDependency, create_page_router

router = create_page_router()

PAGE_SIZE, QUEUE_PAGE_SIZE = 50, 25
# The keys are the values of the query parameter `kind`.
STATUSES_BY_QUEUE = {"trouble": (*OPERATOR_ACTIONS_BY_STATUS, Status.HELD), "questions": (Status.WAITING,)}


@dataclass
class RequestDetails:
    """A request's `view`, and the `request` as its agent submitted it."""

    view: RequestView
    request: dict[str, Any]

    @property
    def payload(self) -> dict[str, Any]:
        """The payload. In a saga it is that of the step with the open question, or else of the first step."""
        question, steps = self.view.open_question, self.request.get("steps")
        step = steps[question.step if question and question.step < len(steps) else 0] if steps else self.request
        return dict(step.get("payload") or {})

    @property
    def state_hash(self) -> str:
        """A hash of the state that a decision applies to. Forms send it as `seen`, which detects a stale page."""
        options, question = self.view.help, self.view.open_question
        return compute_hash([options and [options.round, options.channel, options.to], question and question.round])


def build_open_requests_query(statuses: Iterable[Status]) -> str:
    """Return the visibility query for the running workflows that have one of `statuses`."""
    status_list = ", ".join(map(search_attributes.quote_search_value, statuses))
    return f"ExecutionStatus = 'Running' AND {search_attributes.STATUS} IN ({status_list})"


async def _get_request_details(queries: RequestQueries, key: str) -> RequestDetails:
    return RequestDetails(await queries.get_status(key), await queries.get_stored_request(key))


async def list_request_details(queries: RequestQueries, page: RequestPage) -> list[RequestDetails]:
    """Return the details of the requests in `page`, except those that no longer exist."""

    async def find_details(key: str) -> RequestDetails | None:
        with suppress(NotFound):
            return await _get_request_details(queries, key)
        return None

    return [*filter(None, await asyncio.gather(*(find_details(summary.envelope_id) for summary in page.requests)))]


@router.get("/find")
async def find_request(context: PageContextDependency, q: str = "") -> Response:
    """Redirect to the request with the key `q`, or else to the requests of the thread, task or agent `q`."""
    if not q.strip():
        return context.redirect_to("requests")
    requests, identifier = context.container.requests, validate_identifier(q.strip(), "search")
    with suppress(NotFound):
        await requests.queries.get_record(identifier)
        return context.redirect_to("requests", identifier)
    for name in ("thread_id", "task_id", "agent_id"):
        if (await requests.index.list_requests({name: identifier}, 1)).requests:
            return context.redirect_to("requests", **{name: identifier})
    raise NotFound(
        f"no request has the key, thread, task or agent {identifier!r}."
        " If it closed long ago, try `agent-reach archive show KEY`"
    )


@router.get("/requests")
async def show_requests(context: PageContextDependency, cursor: str = "") -> Response:
    """Render the requests from `cursor` on that match the filters in the query."""
    filters = {name: context.query.get(name, "").strip() for name in ATTRIBUTES_BY_FILTER}
    validated = {name: validate_identifier(value, name) if value else None for name, value in filters.items()}
    page = await context.container.requests.index.list_requests(validated, PAGE_SIZE, cursor)
    return context.render_page("requests", page=page, filters=filters, statuses=list(Status))


@router.get("/queue")
async def show_queue(context: PageContextDependency, kind: str = "", cursor: str = "") -> Response:
    """Render the open questions if `kind` is `questions`, and else the dead letters, from `cursor` on."""
    requests, queue = context.container.requests, kind if kind in STATUSES_BY_QUEUE else "trouble"
    page = await requests.index.search_requests(
        build_open_requests_query(STATUSES_BY_QUEUE[queue]), QUEUE_PAGE_SIZE, cursor
    )
    # The visibility index is eventually consistent, so each status is checked again.
    rows = [d for d in await list_request_details(requests.queries, page) if d.view.status in STATUSES_BY_QUEUE[queue]]
    return context.render_page("queue", queue=queue, rows=rows, cursor=page.cursor)


@router.api_route("/requests/{key:text}", methods=["GET", "POST"])
async def show_request(
    key: str, context: PageContextDependency, status: str | None = None, cursor: str | None = None
) -> Response:
    """Render the request `key`. `status` and `cursor` select a batch's items. A POST reveals personal data."""
    requests, audit = context.container.requests, context.container.audit
    record = await requests.queries.get_record(validate_identifier(key, "key"))
    if context.is_post:
        await audit.record_entry(context.person, "reveal", key)
    details, audit_entries, item_page = await _get_request_details(requests.queries, key), [], None
    with suppress(Unavailable):  # the rest of the page does not need the visibility index
        audit_entries = (await audit.list_entries(target=key, limit=20)).entries
    with suppress(NotFound, Unavailable):
        item_page = await requests.batches.list_items(key, None, status, PAGE_SIZE, cursor) if record.is_batch else None
    question = details.view.open_question
    return context.render_page(
        "request",
        details=details,
        question_content=question and build_question_content(details.request, details.view, question),
        response_actions=question and RESPONSE_ACTIONS_BY_TYPE[question.type],
        audit_entries=audit_entries,
        is_revealed=context.is_post,
        history_url=record.run_id and context.build_temporal_url(key, record.run_id, "history"),
        item_page=item_page,
    )


@router.post("/requests/{key:text}/decision")
async def decide_request(key: str, context: PageContextDependency) -> Response:
    """Submit the form's decision on the request `key`. Raises `Conflict` if the form's page is stale."""
    form, decisions = context.form, context.container.decisions
    fields: dict[str, Any] = {name: form.get(name) or None for name in ("action", "comment", "answer")}
    if fields["action"] == Action.REPLAY:
        addresses = [address.strip() for address in form.get("to", "").splitlines() if address.strip()]
        fields |= {"channel": form.get("channel") or None, "to": addresses or None}
    details = await _get_request_details(context.container.requests.queries, validate_identifier(key, "key"))
    options, question = details.view.help, details.view.open_question
    if "choice" in form and question:
        fields |= {"action": Action.ANSWER, "answer": get_choice(question, form["choice"])}
    stale_page_error = Conflict("the request has changed since that page was loaded; look at it again, then decide")
    if form.get("seen") != details.state_hash:
        raise stale_page_error
    claims = await decisions.build_claims(key, context.person, DecisionRequest.parse(fields, InvalidRequest))
    # `build_claims` reads the request again, and it can have changed in between.
    if claims.envelope_id == key and claims.round not in [state.round for state in (options, question) if state]:
        raise stale_page_error
    is_seconding = claims.action == Action.REPLAY and not (fields["channel"] or fields["to"])
    if options and is_seconding and (claims.channel, claims.to) != (options.channel, options.to):
        raise stale_page_error
    await decisions.submit_claims(claims, "the console")
    return context.redirect_to("queue") if "from_queue" in form else context.redirect_to("requests", claims.envelope_id)


@router.post("/requests/{key:text}/cancel")
async def cancel_request(key: str, context: PageContextDependency) -> Response:
    """Audit and cancel the request `key`, and redirect to its page."""
    requests = context.container.requests
    await requests.queries.get_record(validate_identifier(key, "key"))
    await context.container.audit.record_entry(context.person, "cancel", key, "via: the console")
    await requests.submitter.cancel_request(key, None, context.person)
    return context.redirect_to("requests", key)

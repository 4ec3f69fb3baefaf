"""Validates a person's decision, signs it for the open round, and signals it to its request."""

import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from ..core import names
from ..core.decision import DecisionRequest
from ..core.errors import Conflict, Forbidden, InvalidRequest, NotFound
from ..core.fields import suggest_name
from ..core.ids import compute_hash
from ..core.observability.logs import log_event
from ..core.request import Request
from ..core.security.tokens import DecisionClaims
from ..core.status import RESPONSE_ACTIONS_BY_TYPE, Action, Status
from ..core.views import Question, RequestView
from ..stores.temporal.calls import signal_request
from .audit import AuditLog
from .live_config import LiveConfig
from .request_services import RequestServices


@dataclass
class DecisionService:
    """`via` says, for the audit log, how a decision arrived. Every method raises `Unavailable`."""

    live_config: LiveConfig
    requests: RequestServices
    audit: AuditLog

    async def submit_decision(
        self, key: str, person: str, decision: DecisionRequest, expected_status: str | None = None, via: str = ""
    ) -> RequestView:
        """Run `build_claims` and then `submit_claims`, and return the request's view."""
        return await self.submit_claims(await self.build_claims(key, person, decision, expected_status), via)

    async def submit_claims(self, claims: DecisionClaims, via: str = "") -> RequestView:
        """Signal `claims`, and return the request's view after its workflow has processed them."""
        await self.signal_claims(claims, via)
        log_event("decision", key=claims.envelope_id, person=claims.person, action=claims.action)
        return await self.requests.queries.get_status(claims.envelope_id)

    async def signal_claims(self, claims: DecisionClaims, via: str) -> None:
        """Sign `claims`, and signal them to their request unless that has closed. This needs no worker."""
        argument = await self.sign_claims(claims, via)
        with suppress(NotFound):
            await signal_request(self.requests.client, claims.envelope_id, names.DECISION, argument)

    async def sign_claims(self, claims: DecisionClaims, via: str = "") -> dict[str, str]:
        """Audit `claims`, and return the signal's argument. All decisions pass through here, so all are audited."""
        fields = {"via": via, "channel": claims.channel, "to": ", ".join(claims.to or [])}
        fields |= {"answer": claims.answer, "comment": claims.comment}
        detail = "; ".join(f"{name}: {value}" for name, value in fields.items() if value)
        person, dedup_key = claims.person or "unnamed", [claims.round, detail]
        await self.audit.record_entry(person, claims.action, claims.envelope_id, detail, dedup_key=dedup_key)
        return {"token": self.live_config.tokens.encode(claims)}

    async def build_claims(
        self, key: str, person: str, decision: DecisionRequest, expected_status: str | None = None
    ) -> DecisionClaims:
        """Return the claims for the `decision` of `person` on the request `key`.

        If `expected_status` is set, the request must have it.
        Raises `Conflict`, `Forbidden` or `InvalidRequest` if the workflow would ignore it, so the person learns why.
        """
        view = await self.requests.queries.get_view(await self.requests.queries.get_record(key))
        action = decision.action
        if expected_status and view.status != expected_status:
            raise Conflict(f"the request is now {view.status}, not {expected_status}")
        if action is Action.REPLAY and view.closed and view.status is Status.DELIVERED:
            view = await self._submit_resend(view)
        if any(action in actions for actions in RESPONSE_ACTIONS_BY_TYPE.values()):
            round_id = validate_response(view, view.open_question, person, decision).round
        elif not view.help or action not in view.help.actions:
            hint = f"; choose from: {', '.join(view.help.actions)}" if view.help else ""
            raise Conflict(f"{action} does not apply to a request that is {view.status}{hint}")
        else:
            round_id = view.help.round
            self._validate_corrections(view, decision)
            if action is Action.REPLAY and not (decision.channel or decision.to):
                # A further vote for a replay adopts the corrections of the earlier votes, which the view shows.
                decision = decision.copy(update={"channel": view.help.channel, "to": view.help.to})
        corrections = decision.channel, decision.to or None
        return DecisionClaims(
            view.envelope_id, person, round_id, action, time.time(), decision.comment, decision.answer, *corrections
        )

    def _validate_corrections(self, view: RequestView, decision: DecisionRequest) -> None:
        channel, channels = decision.channel, self.live_config.channels
        if channel and channel not in channels:
            raise InvalidRequest(f"channel: there is no {channel!r}; {suggest_name(channel, channels)}")
        if decision.to and view.open_question and view.open_question.approvers:
            raise InvalidRequest("to: a link goes only to an approver's configured address; correct it there")

    async def _submit_resend(self, original: RequestView) -> RequestView:
        """Return the request that sends the delivered `original` again. It is held until operators agree."""
        stored = await self.requests.queries.get_stored_request(original.envelope_id)
        if "steps" in stored or "expect" in stored:
            raise Conflict("only a message without steps or expect can be sent again; submit a new request")
        for name in ("sequence", "send_at", "expires_at"):
            stored.pop(name, None)
        for number in count(1):
            key = f"reach:resend:{compute_hash([original.envelope_id, original.accepted_at], 16)}:{number}"
            request = Request(**stored | {"envelope_id": key, "ordered": False})
            await self.requests.submitter.submit_request(request, resend_of=original.envelope_id)
            if not (await self.requests.queries.get_record(key)).closed_at:
                break
        return await self.requests.queries.get_status(key, wait=10)


def validate_response(view: RequestView, question: Question | None, person: str, decision: DecisionRequest) -> Question:
    """Return `question` if `person` may give `decision`. Raises `Conflict`, `Forbidden` or `InvalidRequest`."""
    if not question or not question.open:
        raise Conflict(f"the request is {view.status}, and has no open question")
    if decision.action not in RESPONSE_ACTIONS_BY_TYPE[question.type]:
        raise Conflict(f"{decision.action} does not apply: the request waits for its {question.type}")
    if (question.approvers or question.type == "approval") and person not in question.approvers:
        raise Forbidden(f"{person} is not among those asked: {', '.join(question.approvers)}")
    if any(vote.by == person for vote in question.votes):
        raise Conflict(f"{person} has already voted, and a vote is final")
    if decision.action is Action.ANSWER and question.choices and decision.answer not in question.choices:
        raise InvalidRequest(f"answer: must be one of: {', '.join(question.choices)}")
    return question

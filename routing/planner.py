"""Builds a request's plan: its channels, its addresses, and the response that each step waits for."""

from operator import attrgetter

from msgspec.structs import replace

from ..core.config.rules import ApprovalRule, Rule
from ..core.delivery import Envelope
from ..core.digests import SUMMARY_PREFIX
from ..core.errors import Forbidden, InvalidRequest
from ..core.fields import suggest_name
from ..core.plan import Plan, RecipientPlan, ResponseSpec, StepPlan
from ..core.request import AddressedMessage, Expect, Request, SagaStep, find_referenced_steps, parse_timestamp
from ..core.serialization import encode_json
from .agent_limits import AgentLimits, list_messages
from .channel_selection import ChannelSelector, NoRoute, Route
from .policy import Policy
from .recipients import RecipientResolver
from .targets import build_approver_target

LARGE_PAYLOAD_BYTES = 16_000
MAX_COPIES = 500
WHOLE_REQUEST_PATH = "$"

_get_envelope_fields = attrgetter(*(name for name in Envelope.__dataclass_fields__ if name in Request.__fields__))


def build_envelope(request: Request) -> Envelope:
    """Return the envelope fields of `request`."""
    return Envelope(*_get_envelope_fields(request))


class Planner:
    """Plans `request` under `policy`. `rules`, if given, replace those in force.

    The constructor and the methods raise `Forbidden` or `InvalidRequest` if the request as a whole is not allowed.
    """

    def __init__(self, policy: Policy, request: Request, rules: list[Rule] | None = None) -> None:
        self._policy = policy
        self._config = policy.config
        self._limits = limits = AgentLimits(policy.config, request)
        limits.validate_addressing()
        if request.callback_url and not limits.agent.secrets:
            raise InvalidRequest(f"callback_url: events are signed; add agents.{request.agent_id}.secrets")
        self._request, self._notes = request, list[str]()
        if limits.is_notice or request.envelope_id.startswith(SUMMARY_PREFIX):
            rules = []
        else:
            self._set_priority(limits.cap_priority(request.priority), "it is this agent's highest")
        self._rules = policy.rules if rules is None else rules
        self.selector = ChannelSelector(policy, self._request, self._rules, limits)
        self._resolver = RecipientResolver(policy, limits, self.selector.online_users)

    def build_plan(self) -> Plan:
        """Return the plan, with the approval steps that rules require placed first."""
        saga_steps = self._request.steps or []
        if priority_change := self.selector.select_priority():
            self._set_priority(*priority_change)
        request = self._request
        steps = [self._plan_saga_step(saga_steps, index) for index in range(len(saga_steps))]
        steps = steps or [self._plan_step(self.selector.request, request.expect, "")]
        if sum(len(step.recipients) for step in steps) > MAX_COPIES:
            raise InvalidRequest(f"this makes more than the limit of {MAX_COPIES} copies; send a batch")
        approval_steps = self._plan_approval_steps(steps) if any(rule.approval for rule in self._rules) else []
        payloads = [
            request.payload,
            *([step.payload, step.compensate and step.compensate.payload] for step in saga_steps),
        ]
        plan = Plan(
            build_envelope(request),
            [*approval_steps, *steps],
            saga=bool(saga_steps),
            escalate_failure=request.on_failure == "escalate" if saga_steps else not self._limits.is_notice,
            is_static=self.selector.is_static,
            has_large_payload=len(encode_json(payloads)) > LARGE_PAYLOAD_BYTES,
            ordered=request.is_ordered and not request.send_at,
            send_at=parse_timestamp(request.send_at),
            expires_at=parse_timestamp(request.expires_at),
            stuck_after_seconds=self._config.escalation.stuck_after,
            gap_timeout_seconds=self._config.threads.gap_timeout,
            callback_url=request.callback_url,
            approval_step_count=len(approval_steps),
            notes=[*dict.fromkeys(self._notes + self._resolver.notes)],
        )
        self._exclude_from_digests(plan)
        return plan

    def validate_plan(self) -> None:
        """Raise for what a worker could only drop or leave dead. Targets count only if the route is static.

        One unreachable member of a group does not keep the message from the others.
        """
        try:
            plan = self.build_plan()
        except NoRoute:
            if self.selector.is_static:
                raise
        for step in plan.steps if self.selector.is_static else ():
            for targets in ([item.targets[0] for item in plans] for plans in (step.recipients, step.compensation)):
                for target in targets:
                    if target.error and (not target.user or all(other.error for other in targets)):
                        raise InvalidRequest(target.error)

    def _set_priority(self, priority: str, reason: str) -> None:
        if priority != self._request.priority:
            self._notes.append(f"the priority is {priority}, not {self._request.priority}: {reason}")
            self._request = self._request.copy(update={"priority": priority})

    def _exclude_from_digests(self, plan: Plan) -> None:
        request = self._request
        targets = (target for step in plan.steps for recipient in step.recipients for target in recipient.targets)
        for target in (target for target in targets if target.digest_window_seconds):
            exclusions = {
                "is P0": request.priority == "P0",
                "waits for an answer": bool(request.expect),
                "is a saga": plan.saga,
                "is too large": plan.has_large_payload,
                "has attachments": "attachments" in (request.payload or {}),
                "is sent again": self._limits.is_internal,
            }
            if reason := next((reason for reason, applies in exclusions.items() if applies), None):
                target.digest_window_seconds, target.reason = None, f"{target.reason}; no digest, since it {reason}"

    def _plan_approval_steps(self, steps: list[StepPlan]) -> list[StepPlan]:
        """Return the approvals that rules require for any step or compensation. All precede the first send."""
        approvals: dict[str, ApprovalRule] = {}
        for message, step in zip(list_messages(self._request), steps, strict=True):
            approvals |= self.selector.find_approval_rules(message, self._collect_routed_values(step.recipients))
            if isinstance(message, SagaStep) and message.compensate:
                recipients = step.recipients if step.compensation_follows_delivery else step.compensation
                approvals |= self.selector.find_approval_rules(
                    message.compensate, self._collect_routed_values(recipients)
                )
        approval_steps: list[StepPlan] = []
        for index, (description, approval) in enumerate(approvals.items()):
            approvers = dict.fromkeys(approval.approvers or self._config.operators)
            route = Route([], f"needs approval: {description}")
            recipients = [self._plan_approver(name, route, f"approval{index}/{name}", None) for name in approvers]
            for recipient in recipients:
                recipient.targets[0].reason = route.reason
            expect = Expect(type="approval", timeout=approval.timeout, quorum=approval.quorum)
            payload_path = WHOLE_REQUEST_PATH if self._request.steps else "payload"
            approval_steps.append(
                StepPlan(recipients, payload_path, "approval", self._build_response_spec(expect, len(recipients)))
            )
        return approval_steps

    def _collect_routed_values(self, recipients: list[RecipientPlan]) -> dict[str, list[str]]:
        targets = [target for recipient in recipients for target in recipient.targets]
        owners = [
            self._policy.find_address_owner(target.channel, address) for target in targets for address in target.to
        ]
        return {
            "channel": [target.channel for target in targets],
            "to": [address for target in targets for address in target.to],
            "target_user": [name for name in (*(target.user for target in targets), *owners) if name],
            "priority": [self._request.priority],
        }

    def _plan_saga_step(self, steps: list[SagaStep], index: int) -> StepPlan:
        step = steps[index]
        plan = self._plan_step(step, step.expect, f"step{index}")
        plan.name, plan.payload_path = step.name, f"steps.{index}.payload"
        plan.referenced_steps, plan.compensation_referenced_steps = find_referenced_steps(steps, index)
        if step.retry is not None:
            for recipient in plan.recipients:
                recipient.targets[0].retry_delays_seconds = step.retry
        if compensation := step.compensate:
            channel, is_addressed = plan.recipients[0].targets[0].channel, compensation.to or compensation.target_user
            plan.compensation_follows_delivery = compensation.channel in (None, channel) and not is_addressed
            route = Route([compensation.channel or channel], "compensation", is_explicit=True)
            plan.compensation = self._resolver.resolve_recipients(compensation, route, "")
            plan.compensation_payload_path = f"steps.{index}.compensate.payload"
        return plan

    def _plan_step(self, message: AddressedMessage, expect: Expect | None, part: str) -> StepPlan:
        route = self.selector.select_route(message)
        if expect and (approvers := self._select_approvers(message, expect)):
            tiers = [(None, approvers), *((tier.after, tier.approvers) for tier in expect.escalate)]
            plans_by_person: dict[str, RecipientPlan] = {}
            for delay_seconds, names in tiers:
                for person in (person for name in names for person in self._config.groups.get(name, [name])):
                    self._validate_approver(person)
                    plans_by_person.setdefault(
                        person, self._plan_approver(person, route, f"{part}/{person}", delay_seconds)
                    )
            return StepPlan([*plans_by_person.values()], expect=self._build_response_spec(expect, len(plans_by_person)))
        recipients = self._resolver.resolve_recipients(message, route, part)
        plan = StepPlan(recipients, expect=self._build_response_spec(expect, 1) if expect else None)
        if not expect and any(
            target.start_after_seconds is not None for item in recipients for target in item.targets[1:]
        ):
            plan.expect = ResponseSpec("ack", optional=True)
        return plan

    def _select_approvers(self, message: AddressedMessage, expect: Expect) -> list[str]:
        """Return the named people to ask: none if a system responds, or whoever receives the message."""
        if expect.type == "callback":
            return []
        is_addressed = bool(message.to or message.target_user)
        if expect.type != "approval" and not expect.approvers and (is_addressed or expect.type == "ack"):
            if expect.escalate:
                raise InvalidRequest("expect.escalate: needs approvers to start from; name them")
            return []
        if message.to:
            raise InvalidRequest("to: a link goes only to an approver's configured address; name approvers")
        named_approvers = expect.approvers or ([message.target_user] if message.target_user else [])
        if not (approvers := named_approvers or self._config.get_approvers(self._request.agent_id)):
            raise InvalidRequest("expect.approvers: there is nobody to ask; add an operator under people")
        return approvers

    def _validate_approver(self, person: str) -> None:
        if person not in (allowed := self._config.get_approvers(self._request.agent_id)):
            raise Forbidden(f"expect.approvers: this agent may not ask {person!r}; {suggest_name(person, allowed)}")

    def _build_response_spec(self, expect: Expect, approver_count: int) -> ResponseSpec:
        quorum = expect.quorum
        if expect.type == "approval":
            quorum = max(quorum, self._config.agents[self._request.agent_id].min_approvals)
        if quorum > approver_count:
            raise InvalidRequest(f"expect.approvers: {quorum} approvals are needed; name that many people")
        return ResponseSpec(expect.type, expect.timeout, quorum, expect.choices, expect.remind_every)

    def _plan_approver(self, person: str, route: Route, part: str, delay_seconds: float | None) -> RecipientPlan:
        channel = next(filter(self._limits.may_use_channel, route.channels), None)
        targets = [build_approver_target(self._policy, person, channel, route.reason)]
        for fallback in route.fallbacks:
            target = build_approver_target(self._policy, person, fallback.channel, "fallback")
            is_other_channel = target.channel == fallback.channel != targets[0].channel
            if is_other_channel and not target.error and self._limits.may_use_channel(target.channel):
                targets.append(replace(target, start_after_seconds=fallback.after))
        return RecipientPlan(part, targets, person, delay_seconds)

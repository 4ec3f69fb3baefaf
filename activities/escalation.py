"""The activities that notify operators of requests which need a decision."""

from contextlib import suppress
from dataclasses import dataclass

from temporalio import activity
from temporalio.client import Client

from ..core import names
from ..core.errors import KeyReused
from ..core.escalation import EscalationItem, EscalationNotice
from ..core.ids import ESCALATION_WORKFLOW_ID, SYSTEM_AGENT
from ..core.observability.logs import log_warning
from ..core.request import Request
from ..services.live_config import LiveConfig
from ..services.submission import Submitter
from ..stores.temporal.calls import guard_temporal_call

# The intervals after the first notices of a series. After these, `escalation.notice_every` applies.
FIRST_INTERVALS_SECONDS = (15.0, 60.0)


def build_notice_payload(notice: EscalationNotice) -> dict[str, object]:
    """Return the message for `notice`: its counts, its examples, and the commands that resolve them."""
    total_count = sum(notice.counts.values())
    lines = [f"{count} {label}" for label, count in notice.counts.items()]
    lines += [
        "",
        *(f"{item.envelope_id} ({item.agent_id}): {item.status} {item.code}".strip() for item in notice.examples),
    ]
    if total_count > len(notice.examples):
        lines.append(f"and {total_count - len(notice.examples)} more")
    lines += ["", "See them: agent-reach list --status dead (or unknown, stuck)"]
    lines.append("Decide: agent-reach decide KEY replay | drop | compensate | mark_delivered")
    title = "1 request needs an operator" if total_count == 1 else f"{total_count} requests need an operator"
    return {"title": f"Agent-Reach: {title}", "text": "\n".join(lines), "format": "text"}


@dataclass
class EscalationActivities:
    """The activities `ESCALATE` and `SEND_NOTICE`."""

    client: Client
    live_config: LiveConfig
    submitter: Submitter

    @activity.defn(name=names.ESCALATE)
    async def escalate_request(self, item: EscalationItem) -> bool:
        """Log `item`, and signal it to the escalation workflow if `escalation.channel` is configured."""
        config = self.live_config.config
        log_warning("needs_person", key=item.envelope_id, status=item.status, channel=item.channel)
        if config.escalation.channel:
            async with guard_temporal_call("namespace"):
                await self.client.start_workflow(
                    names.ESCALATION_WORKFLOW,
                    EscalationNotice(),
                    id=ESCALATION_WORKFLOW_ID,
                    task_queue=config.temporal.task_queue,
                    start_signal=names.ESCALATION_ITEM,
                    start_signal_args=[item],
                )
        return True

    @activity.defn(name=names.SEND_NOTICE)
    async def send_notice(self, notice: EscalationNotice) -> float:
        """Submit `notice` as an ordinary P0 request, and return the seconds until the next notice."""
        config = self.live_config.config
        escalation = config.escalation
        if channel := escalation.channel:
            operator_addresses = filter(None, (config.people[name].addresses.get(channel) for name in config.operators))
            has_default_recipient = bool(self.live_config.channels[channel].settings.to)
            request = Request(
                envelope_id=f"reach:notice:{notice.id}",
                agent_id=SYSTEM_AGENT,
                channel=channel,
                to=escalation.to or ([] if has_default_recipient else [*operator_addresses]),
                intent="escalation",
                priority="P0",
                payload=build_notice_payload(notice),
            )
            try:
                await self.submitter.submit_request(request)
            except KeyReused:
                # This activity ran before with fewer items. The new ones must be reported too.
                request.envelope_id += f":{sum(notice.counts.values())}"
                with suppress(KeyReused):
                    await self.submitter.submit_request(request)
        return min([escalation.notice_every, *FIRST_INTERVALS_SECONDS[notice.number :][:1]])

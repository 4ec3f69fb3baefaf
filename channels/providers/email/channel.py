"""Sends e-mail over SMTP, and tracks the result for each recipient."""

import asyncio
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit

from ....core.delivery import Delivery, Kind, Outcome
from ....core.errors import InvalidRequest
from ....core.serialization import encode_json
from ....core.templates import TemplateError
from ....text.message import MessageFault
from ...base import Channel, Inbound, Received
from ...callback_auth import verify_token
from ...classify import create_excerpt
from .address import Mailbox
from .inbound import parse_inbound_mail
from .message import build_mail, format_message_id
from .settings import EmailSettings
from .smtp import SmtpConnectionPool

LARGE_PAYLOAD_BYTES = 2000  # from this size, the mail is built on a thread so as not to block the event loop
# By address: {"status": a `Kind`, "code": ..., "detail": ...}. Stored in `Outcome.progress["recipients"]`.
RecipientResults = dict[str, dict[str, Any]]


class EmailChannel(Channel[EmailSettings]):
    """Sends one mail to all recipients, and accepts replies and bounces as raw MIME."""

    Settings = EmailSettings
    many_recipients = True

    async def send(self, delivery: Delivery) -> Outcome:
        """Send `delivery` to the recipients that `delivery.progress` does not list, and return the overall outcome."""
        settings = self.settings
        deadline = asyncio.get_running_loop().time() + settings.timeout
        results: RecipientResults = dict(delivery.progress.get("recipients", {}))
        try:
            recipients = _parse_recipients(delivery.to or settings.to)
        except ValueError as error:
            return Outcome(Kind.REFUSED, "bad_address", f"to: {error}", progress=delivery.progress)
        if pending := [mailbox for mailbox in recipients if mailbox.address not in results]:
            if settings.unsubscribe:  # the link is personal, so each recipient gets a separate mail
                del pending[1:]
            try:
                build = partial(build_mail, delivery, settings, pending if settings.unsubscribe else recipients)
                is_large = len(encode_json(delivery.payload)) >= LARGE_PAYLOAD_BYTES
                mail = await asyncio.to_thread(build) if is_large else build()
            except (MessageFault, TemplateError, InvalidRequest) as error:
                return Outcome(Kind.REFUSED, "bad_message", create_excerpt(str(error)), progress=delivery.progress)
            outcomes = await self._pool.send_mail([mailbox.address for mailbox in pending], mail, deadline)
            for address, outcome in outcomes.items():
                results[address] = {"status": outcome.kind.value, "code": outcome.code, "detail": outcome.detail}
        outcome = _aggregate_results(results, [mailbox.address for mailbox in recipients])
        if any(result["status"] in (Kind.SENT, Kind.UNKNOWN) for result in results.values()):
            outcome.receipt = format_message_id(delivery.id, settings.sender.domain)
        return outcome

    async def available(self) -> str | None:
        """Connect and log in. Return the error message, or None on success."""
        return await self._pool.create_connection().check_login()

    async def receive(self, call: Inbound) -> Received:
        """Check the token of `call`, and parse its body as a mail. Raises `Unauthorized` or `InvalidRequest`."""
        if not self.settings.callback:
            return await super().receive(call)
        verify_token(call, self.settings.callback.token)
        link_host = urlsplit(self.services.config.public_url).hostname or ""
        return Received(await asyncio.to_thread(parse_inbound_mail, call.body, self.settings.sender.domain, link_host))

    async def close(self) -> None:
        """Close the idle SMTP connections."""
        self._pool.close()

    @cached_property
    def _pool(self) -> SmtpConnectionPool:
        return SmtpConnectionPool(self.settings)


def _parse_recipients(addresses: list[str]) -> list[Mailbox]:
    """Return the mailboxes in `addresses`, deduplicated case-insensitively. Raises `ValueError`."""
    if not addresses:
        raise ValueError("name a recipient in the request, or set the channel's `to`")
    mailboxes: dict[str, Mailbox] = {}
    for mailbox in map(Mailbox.parse, addresses):
        mailboxes.setdefault(mailbox.address.casefold(), mailbox)
    return list(mailboxes.values())


def _aggregate_results(results: RecipientResults, addresses: list[str]) -> Outcome:
    """Return one outcome for all `addresses`. Its `progress` lists the recipients that the next attempt must skip."""
    current = {address: results[address] for address in addresses if address in results}
    statuses = {result["status"] for result in current.values()}
    if Kind.UNKNOWN in statuses:
        kind, skipped_statuses = Kind.UNKNOWN, [Kind.SENT]
    elif len(current) < len(addresses):
        kind, skipped_statuses = Kind.PART, [Kind.SENT, Kind.REFUSED, Kind.RETRY]
    elif Kind.RETRY in statuses:
        kind, skipped_statuses = Kind.RETRY, [Kind.SENT, Kind.REFUSED]
    else:
        # Only an operator's replay follows a refusal, and it should retry the refused recipients.
        kind, skipped_statuses = Kind.REFUSED if Kind.REFUSED in statuses else Kind.SENT, [Kind.SENT]
    cause: dict[str, Any] = next((result for result in current.values() if result["status"] == kind), {})
    code, detail = cause.get("code", "part"), cause.get("detail", "")
    if len(statuses) > 1:
        errors = [f"{address}: {item['detail']}" for address, item in current.items() if item["status"] != Kind.SENT]
        detail = create_excerpt(
            f"sent to {len(current) - len(errors)} of {len(addresses)} recipients; {'; '.join(errors)}"
        )
        code = "partly_refused" if kind is Kind.REFUSED else code
    skipped = {address: result for address, result in results.items() if result["status"] in skipped_statuses}
    return Outcome(kind, code, detail, {"recipients": current}, progress={"recipients": skipped} if skipped else {})

"""Builds the MIME message for a delivery."""

import base64
import html
import mimetypes
import re
import textwrap
from email.headerregistry import HeaderRegistry
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from pydantic import Field, root_validator

from ....core.delivery import Delivery
from ....core.errors import InvalidRequest
from ....core.fields import StrictModel
from ....core.ids import compute_hash
from ....core.templates import render_template
from ....text.message import read_message
from ...interactions import LABELS_BY_PROMPT_TYPE
from .address import Mailbox, encode_header_text
from .settings import EmailSettings

MAX_ATTACHMENT_COUNT = 20


class _CachingHeaderRegistry(HeaderRegistry):
    """The `email` package parses a part's MIME headers on every access, which is most of the cost of a message."""

    __call__ = lru_cache(maxsize=64)(HeaderRegistry.__call__)


# Headers are not refolded, because that would turn a long ID or URL into encoded words.
_POLICY = SMTP.clone(cte_type="7bit", refold_source="none", header_factory=_CachingHeaderRegistry())
_ATTACHMENT_CONTENT_TYPE = re.compile(r"(?!multipart/|message/)([\w.+-]+)/([\w.+-]+)", re.ASCII)


class _Attachment(StrictModel):
    filename: str = Field(min_length=1, max_length=200)
    text: str | None = None
    base64: str | None = None
    content_type: str = ""

    @root_validator(skip_on_failure=True)
    def _validate_content_and_filename(cls, values: dict[str, Any]) -> dict[str, Any]:
        if (values["text"] is None) == (values["base64"] is None):
            raise ValueError("set either text or base64")
        if not values["filename"].isprintable() or re.search(r"[/\\]|=\?", values["filename"]):
            raise ValueError("filename: must be a plain name, such as report.pdf")
        return values


def format_message_id(delivery_id: str, domain: str) -> str:
    """Return the Message-ID for `delivery_id`. It is also the receipt, by which replies and bounces are matched."""
    return f"<{delivery_id}@{domain}>"


def build_mail(delivery: Delivery, settings: EmailSettings, recipients: list[Mailbox]) -> bytes:
    """Return `delivery` as MIME for `recipients`. Raises `MessageFault`, `TemplateError` or `InvalidRequest`."""
    payload = dict(delivery.payload)
    raw_attachments = payload.pop("attachments", None) or []
    if not isinstance(raw_attachments, list) or len(raw_attachments) > MAX_ATTACHMENT_COUNT:
        raise InvalidRequest(f"payload.attachments: must be a list of at most {MAX_ATTACHMENT_COUNT}")
    attachments = [
        _Attachment.parse(raw_attachment, InvalidRequest, f"payload.attachments.{index}")
        for index, raw_attachment in enumerate(raw_attachments)
    ]
    if attachments and not payload:
        payload = {"title": ", ".join(attachment.filename for attachment in attachments)}
    message = read_message(Delivery(delivery.id, delivery.envelope, payload), settings.template)
    text, markup = message.plain(), message.html()
    default_subject = f"Message from {delivery.envelope.agent_id}"
    subject = message.title or (default_subject if message.format == "json" else _shorten_first_line(text))
    if prompt := delivery.prompt:
        link_label = LABELS_BY_PROMPT_TYPE[prompt.type] + (f" ({' / '.join(prompt.choices)})" if prompt.choices else "")
        text += f"\n\n{link_label}:\n{prompt.link}"
        markup += f'<hr>\n<p><a href="{html.escape(prompt.link)}">{html.escape(link_label)}</a></p>\n'

    mail = EmailMessage(_POLICY)
    mail.set_content(text)
    mail.add_alternative(f"<!doctype html>\n<html><body>\n{markup}</body></html>", subtype="html")
    for index, attachment in enumerate(attachments):
        _add_attachment(mail, attachment, index)
    headers = _build_headers(delivery, settings, recipients, subject)
    for name, value in headers.items():
        mail.set_raw(name, value)
    # Only an address can still be non-ASCII here, because no header encoding exists for addresses.
    return mail.as_bytes(policy=_POLICY.clone(utf8=not "".join(headers.values()).isascii()))


def _shorten_first_line(text: str) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= 78 else textwrap.wrap(line[:200], 77)[0] + "…"


def _build_headers(delivery: Delivery, settings: EmailSettings, to: list[Mailbox], subject: str) -> dict[str, str]:
    domain, envelope = settings.sender.domain, delivery.envelope
    headers = {
        "Subject": encode_header_text(subject[:500], "Subject"),
        "From": settings.sender.format_header(),
        "To": ",\n ".join(mailbox.format_header() for mailbox in to),
        "Date": formatdate(usegmt=True),
        "Message-ID": format_message_id(delivery.id, domain),
        "Auto-Submitted": "auto-generated",
        "X-Auto-Response-Suppress": "OOF, AutoReply",
    }
    if settings.reply_to:
        headers["Reply-To"] = settings.reply_to.format_header()
    if envelope.thread_id:
        # Mail clients group messages that reference the same ancestor, even one that was never sent.
        thread_hash = compute_hash([envelope.agent_id, envelope.thread_id])
        headers["In-Reply-To"] = headers["References"] = f"<thread.{thread_hash}@{domain}>"
    if settings.unsubscribe:
        variables = {**vars(envelope), "to": to[0].address}
        urls = ["".join(url.split()) for url in render_template(settings.unsubscribe, variables, _escape_url_value)]
        headers["List-Unsubscribe"] = ",\n ".join(f"<{url}>" for url in urls)
        if any(url.startswith("https://") for url in urls):
            headers["List-Unsubscribe-Post"] = "List-Unsubscribe=One-Click"
    return headers


def _escape_url_value(value: Any) -> str:
    return quote("" if value is None else str(value), safe="")


def _add_attachment(mail: EmailMessage, attachment: _Attachment, index: int) -> None:
    guessed_type, compression = mimetypes.guess_type(attachment.filename)
    match = _ATTACHMENT_CONTENT_TYPE.match(attachment.content_type.lower() or (not compression and guessed_type) or "")
    maintype, subtype = match.groups() if match else ("application", "octet-stream")
    if attachment.text is not None:
        content, params = attachment.text.encode(), {"charset": "utf-8"}
    else:
        try:
            content, params = base64.b64decode("".join((attachment.base64 or "").split()), validate=True), {}
        except ValueError:
            raise InvalidRequest(f"payload.attachments.{index}.base64: is not valid base64") from None
    mail.add_attachment(content, maintype=maintype, subtype=subtype, filename=attachment.filename, params=params)

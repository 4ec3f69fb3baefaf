"""Parses replies and bounces from raw MIME."""

import hashlib
import re
from email import message_from_bytes
from email.message import EmailMessage, Message
from email.policy import default
from email.utils import parseaddr
from functools import cache
from html.parser import HTMLParser
from itertools import count
from typing import Any, cast
from urllib.parse import unquote

from ....core.delivery import Callback
from ....core.errors import InvalidRequest, TooLarge
from ....core.ids import compute_hash
from ....core.security.redaction import MASK

MAX_MAIL_BYTES, MAX_LINE_COUNT, MAX_PART_COUNT = 10_000_000, 200_000, 300
MAX_BODY_LENGTH, MAX_REPLY_LENGTH = 250_000, 50_000  # before and after markup and quotes are removed
# The "global" types are for mail that was sent with SMTPUTF8.
_ORIGINAL_MESSAGE_TYPES = ("message/rfc822", "text/rfc822-headers", "message/global", "message/global-headers")
_EVENT_TYPES_BY_ACTION = {"failed": "bounced", "delayed": "delayed"}
_SKIPPED_TAGS = ("blockquote", "script", "style", "title")
# The start of the quoted original, for clients that do not prefix quoted lines with ">".
_QUOTE_START = re.compile(
    r"^(?:-{2,} ?(?:Original Message|原始邮件) ?-{2,}|_{20,}\n+From:"  # a separator line
    r"|(?:From|发件人)[:：].*\n(?:Sent|Date|发送时间)[:：])",
    re.MULTILINE,
)
# RFC 3676: a trailing space joins a line to the next, unless it is quoted or is the signature separator.
_SOFT_BREAK = re.compile(r"^(?!>|-- $)(.*) \n(?=[^>\n])", re.MULTILINE)
_TOKEN = re.compile(r"[\w-]{38,}", re.ASCII)
_ATTRIBUTION = re.compile(r"(?:^|\n)(?:On |在).{0,200}(?:\n.{0,100})?(?:wrote|写道)[:：]$")


def parse_inbound_mail(raw: bytes, domain: str, link_host: str) -> list[Callback]:
    """Return the reply or the bounces in the mail `raw`; none if it is automatic. Raises `InvalidRequest`, `TooLarge`.

    `domain` is that of the channel's Message-IDs. Links to `link_host` are personal, and are masked.
    """
    if len(raw) > MAX_MAIL_BYTES or max(raw.count(b"\n"), raw.count(b"\r")) > MAX_LINE_COUNT:
        raise TooLarge(f"the mail exceeds the limit of {MAX_MAIL_BYTES:,} bytes or {MAX_LINE_COUNT:,} lines")
    # A delivery ID is a version 5 UUID, which distinguishes this channel's mail from other mail of the same domain.
    id_pattern = re.compile(rf"<[0-9a-f]{{8}}-[0-9a-f]{{4}}-5[0-9a-f-]{{21}}@{re.escape(domain)}>")
    try:
        mail = _parse_mime(raw)
        event_id = _get_header(mail, "Message-ID")[:200] or hashlib.sha256(raw).hexdigest()[:32]
        if mail.get_content_type() == "multipart/report":
            return _parse_bounces(mail, id_pattern, event_id, link_host)
        return [] if _is_automatic(mail) else [_parse_reply(mail, id_pattern, event_id, link_host)]
    except (LookupError, ValueError, AttributeError, TypeError, AssertionError, RecursionError):
        # The standard library's parser raises all of these on malformed mail.
        raise InvalidRequest("the body is not a readable e-mail; post the raw MIME message") from None


def _parse_mime(raw: bytes) -> EmailMessage:
    """Parse untrusted mail with limits, because the parser is very slow on long headers or many parts."""
    part_counter = count(1)

    def create_part(policy: Any) -> EmailMessage:
        if next(part_counter) > MAX_PART_COUNT:
            raise TooLarge(f"the mail exceeds the limit of {MAX_PART_COUNT} parts")
        return EmailMessage(policy)

    parse_truncated_header = cache(lambda name, value: default.header_factory(name, value[:1000]))
    policy = default.clone(message_factory=create_part, header_factory=parse_truncated_header)
    return cast(EmailMessage, message_from_bytes(raw, policy=policy))


def _get_header(mail: Message, name: str) -> str:
    """Return the raw header `name`, or "". Structured parsing is slow on long values, and drops malformed ones."""
    values = (str(value) for key, value in mail.raw_items() if key.lower() == name.lower())
    return " ".join(next(values, "").encode(errors="surrogateescape").decode(errors="replace").split())


def _get_sender(mail: Message) -> str:
    return parseaddr(_get_header(mail, "From")[:1000])[1]


def _is_automatic(mail: EmailMessage) -> bool:
    return (
        _get_header(mail, "Auto-Submitted").partition(";")[0].strip().lower() not in ("", "no")
        or _get_header(mail, "Precedence").lower() in ("bulk", "junk", "auto_reply")
        or _get_header(mail, "Return-Path") == "<>"
        or _get_sender(mail).lower().startswith("mailer-daemon")
        or "X-Autoreply" in mail
        or "X-Autorespond" in mail
    )


def _find_references(mail: Message, id_pattern: re.Pattern[str]) -> list[str]:
    """Return the Message-IDs that `mail` replies to and that match `id_pattern`, the nearest ancestor first."""
    ancestors = id_pattern.findall(_get_header(mail, "References"))
    return id_pattern.findall(_get_header(mail, "In-Reply-To")) + ancestors[::-1]


def _parse_reply(mail: EmailMessage, id_pattern: re.Pattern[str], event_id: str, link_host: str) -> Callback:
    if not (references := _find_references(mail, id_pattern)):
        raise InvalidRequest("the mail replies to no message of this channel; post a reply as raw MIME")
    body, is_truncated = _extract_body_text(mail)
    text = _strip_quotes(body)
    subject = str(default.header_factory("subject", _get_header(mail, "Subject")[:1000]))
    data: dict[str, Any] = {
        "text": _mask_personal_links(text[:MAX_REPLY_LENGTH], link_host),
        "subject": _mask_personal_links(subject, link_host),
        # From can be forged, so it is passed on as data and never as `Callback.user`.
        "from": _get_sender(mail),
    }
    if len(text) > MAX_REPLY_LENGTH or is_truncated:
        data["truncated"] = True
    if filenames := [filename[:200] for part in mail.walk() if (filename := part.get_filename())]:
        data["attachments"] = filenames
    return Callback("reply", event_id, data=data, reference=references[0])


def _parse_bounces(mail: EmailMessage, id_pattern: re.Pattern[str], event_id: str, link_host: str) -> list[Callback]:
    references, status_blocks = [], []
    for part in mail.iter_parts():
        content_type, content = part.get_content_type(), part.get_payload()
        if content_type == "message/delivery-status":
            status_blocks += content
        elif content_type == "message/global-delivery-status":  # parsed as a mail, with the first block as its header
            recipient_blocks = content[0].get_payload(decode=True) or b""
            status_blocks += map(_parse_mime, re.split(rb"(?:\r?\n){2,}", recipient_blocks)[:MAX_PART_COUNT])
        elif content_type in _ORIGINAL_MESSAGE_TYPES:
            original = content[0] if part.is_multipart() else _parse_mime(part.get_payload(decode=True))
            references += id_pattern.findall(_get_header(original, "Message-ID"))
    references += _find_references(mail, id_pattern)
    callbacks = []
    for block in status_blocks if references else []:
        if event_type := _EVENT_TYPES_BY_ACTION.get(_get_header(block, "Action").lower().partition("(")[0].strip()):
            recipient = _get_header(block, "Final-Recipient").rpartition(";")[2].strip()
            detail = _mask_personal_links(_get_header(block, "Diagnostic-Code")[:1000], link_host)
            data = {"recipient": recipient, "status": _get_header(block, "Status"), "detail": detail}
            bounce_id = compute_hash([event_id, recipient])
            callbacks.append(Callback("receipt", bounce_id, event_type, data, reference=references[0]))
    return callbacks


class _HtmlTextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.fragments: list[str] = []
        self._skipped_depth = 0

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        self._skipped_depth += tag in _SKIPPED_TAGS
        if tag in ("br", "div", "p", "li", "tr") and not self._skipped_depth:
            self.fragments.append("\n")

    def handle_endtag(self, tag: str) -> None:
        self._skipped_depth = max(self._skipped_depth - (tag in _SKIPPED_TAGS), 0)

    def handle_data(self, data: str) -> None:
        if not self._skipped_depth:
            self.fragments.append(re.sub(r"\s+", " ", data))


def _extract_body_text(mail: EmailMessage) -> tuple[str, bool]:
    """Return the body of `mail` as plain text, and whether it was truncated at `MAX_BODY_LENGTH`."""
    if (part := mail.get_body(("plain", "html"))) is None:
        return "", False
    charset = part.get_content_charset("utf-8")
    # Chinese mail clients label GBK as GB2312.
    text: str = part.get_payload(decode=True).decode("gb18030" if charset == "gb2312" else charset, "replace")
    text, is_truncated = text[:MAX_BODY_LENGTH].replace("\r\n", "\n"), len(text) > MAX_BODY_LENGTH
    if part.get_content_subtype() == "html":
        extractor = _HtmlTextExtractor()
        extractor.feed(text)
        extractor.close()
        text = "\n".join(line.strip() for line in "".join(extractor.fragments).split("\n"))
    elif str(part.get_param("format")).lower() == "flowed":
        text = _SOFT_BREAK.sub(r"\1" if str(part.get_param("delsp")).lower() == "yes" else r"\1 ", text)
    return text, is_truncated


def _strip_quotes(text: str) -> str:
    """Return `text` without the quoted original and its attribution line."""
    lines = _QUOTE_START.split(text, maxsplit=1)[0].split("\n")
    return _ATTRIBUTION.sub("", "\n".join(line for line in lines if not line.startswith(">")).strip()).strip()


def _mask_personal_links(text: str, link_host: str) -> str:
    """Mask links to `link_host`, even if a mail scanner rewrote them, because the agent reads `text`."""

    def mask_word(match: re.Match[str]) -> str:
        word = unquote(match[0])
        # Line wrapping can separate a token from its host. Unlike a hash, a token is in mixed case.
        has_token = any(token not in (token.lower(), token.upper()) for token in _TOKEN.findall(word))
        is_link = "/" in word and link_host in word.lower()
        return MASK if is_link or (has_token and "://" not in word) else match[0]

    return re.sub(r"\S+", mask_word, text)

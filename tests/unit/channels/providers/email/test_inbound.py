import random
from contextlib import suppress
from email import message_from_bytes
from email.message import EmailMessage
from email.policy import default
from urllib.parse import quote

import pytest

from agent_reach.channels.base import Inbound
from agent_reach.channels.providers.email.inbound import parse_inbound_mail
from agent_reach.core.errors import InvalidRequest, TooLarge, Unauthorized
from agent_reach.testing.conformance import open_channel, sample_delivery
from agent_reach.testing.smtp import SmtpServer

MESSAGE_ID = "<0b9f0c1e-5a52-5c0f-8d3e-2f41a65b1c7a@example.com>"
TOKEN = "Zq3pX9vB2mN7cK4wR8tY1uL6sD0fG5hJ-aE_iOb7Q"
LINK = f"https://reach.example.com/a/{TOKEN}"
BOUNCE = f"""\
From: MAILER-DAEMON@mx.example.org
Auto-Submitted: auto-replied
Message-ID: <b1@mx.example.org>
Content-Type: multipart/report; report-type=delivery-status; boundary=B

--B

It could not be delivered.
--B
Content-Type: message/delivery-status

Reporting-MTA: dns; mx.example.org

Final-Recipient: rfc822; ann@example.org
Action: failed
Status: 5.1.1
Diagnostic-Code: smtp; 550 no such
 user

Final-Recipient: rfc822; bob@example.org
Action: delayed
Status: 4.4.1

--B
Content-Type: message/rfc822

Message-ID: {MESSAGE_ID}

{LINK}
--B--
"""


def build_reply(text="Yes, go ahead.", headers=None, **content_options):
    mail = EmailMessage()
    default_headers = {"From": "Ann <ann@example.org>", "Subject": "Re: 磁盘", "Message-ID": "<r1@example.org>"}
    for name, value in (default_headers | {"In-Reply-To": MESSAGE_ID} | (headers or {})).items():
        mail[name] = value
    mail.set_content(text, **content_options)
    return mail.as_bytes()


def parse_mail(raw):
    return parse_inbound_mail(raw, "example.com", "reach.example.com")


async def test_reply_references_original_mail_and_requires_token():
    with SmtpServer() as smtp:
        settings = {"type": "email", "url": smtp.url, "from": "agent@example.com"}
        async with open_channel(settings | {"callback": {"token": "inbound-mail-word"}}) as channel:
            sent = await channel.send(sample_delivery(to=["ann@example.org"]))
            raw = build_reply(headers={"In-Reply-To": smtp.messages[0]["Message-ID"]})
            with pytest.raises(Unauthorized):
                await channel.receive(Inbound("POST", "", {}, {}, raw))
            result = await channel.receive(Inbound("POST", "", {"token": "inbound-mail-word"}, {}, raw))
    (event,) = result.callbacks
    assert (event.kind, event.reference, event.event_id) == ("reply", sent.receipt, "<r1@example.org>")
    assert event.data == {"text": "Yes, go ahead.", "subject": "Re: 磁盘", "from": "ann@example.org"}
    assert event.user is None


def test_indirect_reply_is_matched_by_references_header():
    headers = {"In-Reply-To": "<r0@example.com>", "References": f"<thread.1@example.com> {MESSAGE_ID} <r0@example.com>"}
    assert parse_mail(build_reply(headers=headers))[0].reference == MESSAGE_ID


@pytest.mark.parametrize(
    ("text", "content_options"),
    [
        (f"好的\n\nOn Mon, 3 Jul 2023, Agent <agent@example.com>\nwrote:\n> Refund?\n> {LINK}", {}),
        (f"好的\n\n-----Original Message-----\nFrom: agent\n\nRefund?\n{LINK}", {}),
        (f"好的\n\n发件人: agent\n发送时间: 2023\n\nRefund?\n{LINK}", {"charset": "gb2312", "cte": "base64"}),
        (f"<style>p{{}}</style><p>好的</p><blockquote>Refund? {LINK}</blockquote>", {"subtype": "html"}),
    ],
)
def test_quoted_original_is_stripped(text, content_options):
    assert parse_mail(build_reply(text, **content_options))[0].data["text"] == "好的"


def test_personal_links_are_masked_and_other_links_are_kept():
    public_text = f"see https://docs.example.org/d/{'aB3' * 15} at commit {'c0ffee12' * 5}"
    rewritten_link = f"https://scanner.example.net/?url={quote(LINK, safe='')}"
    raw = build_reply(f"{public_text}\n{LINK}\n{rewritten_link}\nhttps://reach.example.com/a/\n{TOKEN}")
    assert parse_mail(raw)[0].data["text"] == public_text + "\n***" * 4


@pytest.mark.parametrize(
    "headers",
    [
        {"Auto-Submitted": "auto-replied"},
        {"Precedence": "bulk"},
        {"X-Autoreply": "yes"},
        {"From": "MAILER-DAEMON@example.org"},
    ],
)
def test_automatic_reply_is_ignored(headers):
    assert parse_mail(build_reply("Out of office", headers)) == []
    assert len(parse_mail(build_reply(headers={"Auto-Submitted": "no"}))) == 1


@pytest.mark.parametrize(
    "original, replacement",
    [
        ("message/rfc822", "message/rfc822"),
        ("message/rfc822", "text/rfc822-headers"),
        ("message/rfc822", "message/global-headers"),
        ("message/delivery-status", "message/global-delivery-status"),
        ("Action: failed", "Action: Failed (bad address)"),
    ],
)
def test_bounce_yields_receipt_per_recipient(original, replacement):
    failed, delayed = parse_mail(BOUNCE.replace(original, replacement).encode())
    assert (failed.kind, failed.type, failed.reference, delayed.type) == ("receipt", "bounced", MESSAGE_ID, "delayed")
    assert failed.data == {"recipient": "ann@example.org", "status": "5.1.1", "detail": "smtp; 550 no such user"}
    assert failed.event_id != delayed.event_id


def test_reply_with_large_attachment_and_bounce_with_large_original_are_parsed():
    mail = message_from_bytes(build_reply(), policy=default)
    mail.add_attachment(bytes(3_000_000), maintype="image", subtype="jpeg", filename="disk.jpg")
    data = parse_mail(mail.as_bytes())[0].data
    assert (data["text"], data["attachments"], data.get("truncated")) == ("Yes, go ahead.", ["disk.jpg"], None)
    assert len(parse_mail(BOUNCE.replace(LINK, f"{'A' * 76}\n" * 20_000).encode())) == 2


def test_oversized_html_is_marked_truncated():
    data = parse_mail(build_reply("<p>Yes</p>" + "<i></i>\n" * 40_000 + "but", subtype="html"))[0].data
    assert data["text"].startswith("Yes") and data["truncated"]


def test_flowed_lines_are_joined_and_quotes_are_stripped():
    text = "Go \nahead \nnow.\nThanks \n> Refund \n> it?"
    assert parse_mail(build_reply(text, params={"format": "flowed"}))[0].data["text"] == "Go ahead now.\nThanks"


def test_non_reply_and_oversized_mail_are_rejected():
    for raw in (b"", b'{"text": "yes"}', build_reply(headers={"In-Reply-To": "<x@example.org>"})):
        with pytest.raises(InvalidRequest, match="replies to no message"):
            parse_mail(raw)
    for raw in (b"x" * 10_000_001, b"\n" * 200_001):
        with pytest.raises(TooLarge, match="200,000 lines"):
            parse_mail(raw)
    with pytest.raises(TooLarge, match="300 parts"):
        parse_mail(b"Content-Type: multipart/mixed; boundary=B\n\n" + b"--B\n\nx\n" * 10_000)


@pytest.mark.timeout(20)
def test_headerless_part_is_parsed_despite_oversized_header():
    content_type = "multipart/mixed; boundary=B" + "; a=b" * 45_000
    raw = f"In-Reply-To: {MESSAGE_ID}\nContent-Type: {content_type}\n\n--B\n\nYes\n--B--\n"
    assert parse_mail(raw.encode())[0].data["text"] == "Yes"


def test_corrupted_mail_is_parsed_or_rejected_without_crashing():
    generator, parsed_count = random.Random(5), 0
    for _ in range(300):
        raw = bytearray(generator.choice([BOUNCE.encode(), build_reply("好"), build_reply("<p>a<![x", subtype="html")]))
        for _ in range(4):
            raw[generator.randrange(len(raw))] = generator.choice(b'\x00\xff\n"=;*(<')
        with suppress(InvalidRequest):
            parsed_count += bool(repr(parse_mail(bytes(raw))).encode())
    assert parsed_count > 50

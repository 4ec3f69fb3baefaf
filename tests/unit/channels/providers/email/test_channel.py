import base64
import ssl

import pytest
import trustme

from agent_reach.channels.providers.email.smtp import may_skip_tls
from agent_reach.core.delivery import Envelope, Kind, Prompt
from agent_reach.core.errors import ConfigError
from agent_reach.testing.conformance import open_channel, sample_delivery
from agent_reach.testing.smtp import SmtpServer

ANN, BOB, CAT = "ann@example.com", "bob@example.com", "cat@example.com"
LOGIN = ("agent", "mail p@ss/word")


@pytest.fixture
def smtp():
    with SmtpServer() as server:
        yield server


def open_email_channel(server, **settings):
    return open_channel({"type": "email", "url": server.url, "from": "agent@example.com", "to": ANN} | settings)


async def send_mail(server, payload=None, settings=None, **fields):
    async with open_email_channel(server, **settings or {}) as channel:
        return await channel.send(sample_delivery(payload, **fields))


async def test_markdown_is_sent_as_html_with_text_part(smtp):
    outcome = await send_mail(smtp, {"title": "Disk", "text": "**Full** <script>x</script>"})
    (mail,) = smtp.messages
    assert (mail.sender, mail.recipients, mail["Subject"], mail["To"]) == ("agent@example.com", [ANN], "Disk", ANN)
    assert mail.text == "Full <script>x</script>\n"
    assert "<strong>Full</strong> &lt;script&gt;" in mail.html
    assert (mail["Auto-Submitted"], mail["Message-ID"]) == ("auto-generated", outcome.receipt)
    assert outcome.response["recipients"][ANN]["status"] == "sent"


async def test_long_non_ascii_text_and_lone_dots_are_preserved(smtp):
    text = "磁盘已满 🔥" * 1500 + "\n.\nQUIT\n..\n" + "x" * 3000
    title = "告警：" + "磁盘已满，请处理。" * 12
    settings = {"from": "值班 Bot <agent@example.com>"}
    await send_mail(
        smtp, {"title": title, "text": text, "format": "text"}, settings, to=['"Ng, Ann" <ann@bücher.example>']
    )
    (mail,) = smtp.messages
    assert (mail.text, mail["Subject"], mail.raw.isascii()) == (text + "\n", title, True)
    assert mail.message["From"].addresses[0].display_name == "值班 Bot"
    assert (mail.recipients, mail["To"]) == (["ann@xn--bcher-kva.example"], '"Ng, Ann" <ann@xn--bcher-kva.example>')


@pytest.mark.parametrize(
    "reply, expected_kind", [("552 Too many recipients", Kind.RETRY), ("552 5.2.2 Mailbox full", Kind.REFUSED)]
)
async def test_552_defers_recipient_unless_mailbox_is_full(smtp, reply, expected_kind):
    smtp.recipient_replies = {BOB: [reply]}
    assert (await send_mail(smtp, to=[ANN, BOB])).kind is expected_kind and smtp.messages[0].recipients == [ANN]


async def test_helo_is_used_if_ehlo_is_unsupported():
    class HeloOnlyServer(SmtpServer):
        async def handle_EHLO(self, server, session, envelope, hostname, responses):
            return ["502 Not implemented"]

    with HeloOnlyServer() as smtp:
        assert (await send_mail(smtp, settings={"tls": "none"})).kind is Kind.SENT


async def test_leading_dots_are_preserved_in_ascii_text(smtp):
    await send_mail(smtp, {"text": "one\n.\n.two", "format": "text"})
    assert [(mail["Subject"], mail.text) for mail in smtp.messages] == [("one", "one\n.\n.two\n")]


async def test_non_ascii_address_uses_smtputf8(smtp):
    await send_mail(smtp, to=["张三@example.com"])
    assert smtp.messages[0].recipients == ["张三@example.com"]
    assert "To: 张三@example.com".encode() in smtp.messages[0].raw


@pytest.mark.parametrize("title", ["Hi\r\nBcc: x@example.com", "=?utf-8?q?Hi=0D=0ABcc:_x@example.com?="])
async def test_title_cannot_inject_headers(smtp, title):
    await send_mail(smtp, {"title": title, "text": "x"})
    (mail,) = smtp.messages
    assert (mail["Subject"], mail["Bcc"], mail.recipients) == (" ".join(title.split()), None, [ANN])


@pytest.mark.parametrize("to", ["ann", f"{ANN}>\r\nRCPT TO:<{BOB}", f"{ANN}, {BOB}", f"A\nBcc: x <{ANN}>", "a@b..c"])
async def test_invalid_address_is_refused_before_any_send(smtp, to):
    outcome = await send_mail(smtp, to=[CAT, to])
    assert (outcome.kind, outcome.code, smtp.attempted_recipients) == (Kind.REFUSED, "bad_address", [])


async def test_only_deferred_recipients_are_retried_and_refusal_is_reported(smtp):
    smtp.recipient_replies = {BOB: [450], CAT: [550]}
    to = [ANN, BOB, CAT, "ANN@example.com"]
    first = await send_mail(smtp, to=to)
    second = await send_mail(smtp, to=to, progress=first.progress)
    assert (first.kind, second.kind, second.code) == (Kind.RETRY, Kind.REFUSED, "partly_refused")
    assert second.detail == f"sent to 2 of 3 recipients; {CAT}: 550 Refused"
    results = {address: result["status"] for address, result in second.response["recipients"].items()}
    assert (results, smtp.attempted_recipients) == ({ANN: "sent", BOB: "sent", CAT: "refused"}, [ANN, BOB, CAT, BOB])

    replay = await send_mail(smtp, to=to, progress=second.progress)
    assert replay.kind is Kind.SENT
    assert [mail.recipients for mail in smtp.messages] == [[ANN], [BOB], [CAT]]
    assert {mail["Message-ID"] for mail in smtp.messages} == {replay.receipt}


async def test_failed_attempt_keeps_progress_of_sent_recipients(smtp):
    smtp.recipient_replies, smtp.data_replies = {BOB: [450]}, [250, 451]
    progress = {}
    for expected in (Kind.RETRY, Kind.RETRY, Kind.SENT):
        outcome = await send_mail(smtp, to=[ANN, BOB], progress=progress)
        assert outcome.kind is expected
        progress = outcome.progress
    assert [mail.recipients for mail in smtp.messages] == [[ANN], [BOB]]


async def test_no_data_is_sent_if_all_recipients_are_refused(smtp):
    smtp.recipient_replies = {ANN: 550}
    outcome = await send_mail(smtp)
    assert (outcome.kind, outcome.code, outcome.receipt, smtp.messages) == (Kind.REFUSED, "smtp_550", None, [])


async def test_timeout_before_data_is_retryable(smtp):
    smtp.hangs_on_rcpt = True
    outcome = await send_mail(smtp, settings={"timeout": "300ms"})
    assert (outcome.kind, smtp.messages) == (Kind.RETRY, [])


async def test_unknown_outcome_has_receipt_for_matching_replies(smtp):
    smtp.disconnects_after_data = True
    outcome = await send_mail(smtp)
    assert (outcome.kind, outcome.receipt) == (Kind.UNKNOWN, smtp.messages[0]["Message-ID"])


async def test_mails_of_same_agent_and_thread_share_references_header(smtp):
    for key, agent, thread in (("1", "a", "t"), ("2", "a", "t"), ("3", "b", "t"), ("4", "a", None)):
        await send_mail(smtp, key=key, envelope=Envelope(key, agent, thread))
    first, second, other, without_thread = (mail["References"] for mail in smtp.messages)
    assert first == second != other and without_thread is None
    assert len({mail["Message-ID"] for mail in smtp.messages}) == 4


async def test_prompt_link_is_in_text_and_html_parts(smtp):
    link = "https://reach.example.com/a/" + "T0k_en" * 30
    await send_mail(smtp, prompt=Prompt("answer", link, "r1", ["<b>yes", "no"]))
    (mail,) = smtp.messages
    assert mail.text.endswith(f"Answer (<b>yes / no):\n{link}\n")
    assert f'<a href="{link}">Answer (&lt;b&gt;yes / no)</a>' in mail.html


async def test_attachment_bytes_are_preserved(smtp):
    binary = bytes(range(256)) * 40
    attachments = [{"filename": "报告 1.pdf", "base64": base64.b64encode(binary).decode()}]
    attachments += [{"filename": 'a"b.csv', "text": "名,n\n甲,1\n"}]
    await send_mail(smtp, {"text": "See files", "attachments": attachments})
    pdf, csv = smtp.messages[0].message.iter_attachments()
    assert (pdf.get_filename(), pdf.get_content_type(), pdf.get_content()) == ("报告 1.pdf", "application/pdf", binary)
    assert (csv.get_filename(), csv.get_content_type(), csv.get_content()) == ('a"b.csv', "text/csv", "名,n\n甲,1\n")
    assert smtp.messages[0].text == "See files\n"


@pytest.mark.parametrize(
    ("attachments", "expected_message"),
    [
        ("report.pdf", "must be a list"),
        ([{"filename": "a", "path": "report.pdf"}], "unknown key 'path'"),
        ([{"filename": "a"}], "either text or base64"),
        ([{"filename": "a", "base64": "@@"}], "0.base64: is not valid"),
        ([{"filename": "a\r\nX: 1", "text": ""}], "plain name"),
    ],
)
async def test_invalid_attachment_is_refused_and_names_field(smtp, attachments, expected_message):
    outcome = await send_mail(smtp, {"text": "x", "attachments": attachments})
    assert outcome.kind is Kind.REFUSED and expected_message in outcome.detail and not smtp.attempted_recipients


async def test_unsubscribe_link_is_personal_to_each_recipient(smtp):
    page_url = "https://example.com/" + "preferences/" * 8
    settings = {"unsubscribe": [page_url + "?who={{ to }}", "mailto:stop@example.com"]}
    smtp.recipient_replies = {ANN: [450]}
    progress = {}
    for expected in (Kind.PART, Kind.RETRY, Kind.SENT):
        outcome = await send_mail(smtp, settings=settings, to=[ANN, BOB], progress=progress)
        assert outcome.kind is expected
        progress = outcome.progress
    assert [(mail.recipients, mail["To"]) for mail in smtp.messages] == [([BOB], BOB), ([ANN], ANN)]
    assert f"<{page_url}?who=bob%40example.com>,\r\n <mailto:stop@example.com>".encode() in smtp.messages[0].raw
    assert smtp.messages[0]["List-Unsubscribe-Post"] == "List-Unsubscribe=One-Click"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    issuer, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "ca.pem"
    issuer.cert_pem.write_to_path(path)

    def create_server_context(name="127.0.0.1"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        issuer.issue_cert(name).configure_cert(context)
        return context

    return str(path), create_server_context


@pytest.mark.parametrize("is_implicit_tls", [False, True])
async def test_credentials_and_mail_require_verified_certificate(authority, is_implicit_tls):
    ca_file, create_server_context = authority
    login = {"username": LOGIN[0], "password": LOGIN[1]}
    mismatched_context = create_server_context("other.example")
    with SmtpServer(tls=mismatched_context, implicit_tls=is_implicit_tls, login=LOGIN) as mismatched_server:
        wrong_name = await send_mail(mismatched_server, settings=login | {"ca_file": ca_file})
    with SmtpServer(tls=create_server_context(), implicit_tls=is_implicit_tls, login=LOGIN) as smtp:
        untrusted = await send_mail(smtp, settings=login)
        assert (wrong_name.code, untrusted.code, untrusted.kind) == ("tls_failed", "tls_failed", Kind.RETRY)
        assert not (mismatched_server.login_attempts or smtp.login_attempts or smtp.attempted_recipients)
        assert (await send_mail(smtp, settings=login | {"ca_file": ca_file})).kind is Kind.SENT
    assert smtp.login_attempts == [LOGIN] and smtp.messages[0].is_encrypted


async def test_required_tls_sends_no_credentials_without_starttls():
    with SmtpServer(login=LOGIN) as smtp:
        outcome = await send_mail(smtp, settings={"tls": "required", "username": LOGIN[0], "password": LOGIN[1]})
    assert (outcome.kind, outcome.code, smtp.login_attempts, smtp.attempted_recipients) == (
        Kind.REFUSED,
        "tls_unavailable",
        [],
        [],
    )


async def test_unencrypted_send_requires_loopback_or_tls_none(smtp):
    peers = ("127.0.0.1", "::1", "10.0.0.5", "203.0.113.9")
    async with open_email_channel(smtp) as default_channel, open_email_channel(smtp, tls="none") as unencrypted_channel:
        assert [may_skip_tls(default_channel.settings, peer) for peer in peers] == [True, True, False, False]
        assert all(may_skip_tls(unencrypted_channel.settings, peer) for peer in peers)


async def test_wrong_password_is_refused_and_reported_by_available():
    with SmtpServer(login=LOGIN) as smtp:
        async with open_email_channel(smtp, username=LOGIN[0], password=LOGIN[1]) as channel:
            assert await channel.available() is None
        async with open_email_channel(smtp, username=LOGIN[0], password="mistyped-word") as channel:
            assert (await channel.available()).startswith("535")
            outcome = await channel.send(sample_delivery())
    assert (outcome.kind, outcome.code, smtp.attempted_recipients) == (Kind.REFUSED, "smtp_535", [])


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"url": "http://127.0.0.1"}, "url: must have the form smtp://"),
        ({"url": "smtp://me:unescaped/word@127.0.0.1"}, "percent-encode"),
        ({"from": None}, "from: is required"),
        ({"from": "agent"}, "from: 'agent' is not an e-mail address"),
        ({"to": "ops"}, "to: 'ops' is not an e-mail address"),
        ({"ca_file": "missing.pem"}, "ca_file: missing.pem is not a readable"),
        ({"dedup_window": "1h"}, "do not deduplicate"),
    ],
)
async def test_invalid_settings_error_names_field_without_password(smtp, settings, expected_message):
    with pytest.raises(ConfigError, match=expected_message) as exc_info:
        async with open_email_channel(smtp, **settings):
            pass
    assert "unescaped" not in str(exc_info.value)

"""A scriptable SMTP server for tests."""

import asyncio
import ssl
from dataclasses import dataclass
from email import message_from_bytes, policy
from email.message import EmailMessage
from typing import Any, cast

from aiosmtpd.smtp import SMTP, AuthResult, Envelope, Session

from .background import BackgroundServer


@dataclass
class ReceivedEmail:
    """One message that the server got. `email[name]` is the value of a header, or None."""

    sender: str
    recipients: list[str]  # the accepted recipients of the SMTP envelope
    raw: bytes
    message: EmailMessage
    is_encrypted: bool

    def __getitem__(self, header_name: str) -> str | None:
        value = self.message[header_name]
        return None if value is None else str(value)

    @property
    def text(self) -> str:
        """The text/plain body, or an empty string."""
        return self._get_body("plain")

    @property
    def html(self) -> str:
        """The text/html body, or an empty string."""
        return self._get_body("html")

    def _get_body(self, subtype: str) -> str:
        part: Any = self.message.get_body((subtype,))
        return str(part.get_content()).replace("\r\n", "\n") if part is not None else ""


class SmtpServer(BackgroundServer):
    """A context manager that runs an SMTP server at `url`.

    With `tls` it offers STARTTLS, or with `implicit_tls` too, requires TLS on connect. With `login`, a user name and
    password, it accepts mail only after that login.
    """

    def __init__(
        self, *, tls: ssl.SSLContext | None = None, implicit_tls: bool = False, login: tuple[str, str] | None = None
    ) -> None:
        self.messages: list[ReceivedEmail] = []
        self.rejected_messages: list[ReceivedEmail] = []  # the messages whose DATA got a 4xx or 5xx reply
        self.attempted_recipients: list[str] = []  # the address of every RCPT, accepted or not
        self.login_attempts: list[tuple[str, str]] = []  # the credentials of every AUTH, accepted or not
        # By address: a constant reply code, or a code or line for each of the next attempts, followed by 250.
        self.recipient_replies: dict[str, int | list[int | str]] = {}
        # A reply code or line for each of the next DATA commands, followed by 250.
        self.data_replies: list[int | str] = []
        self.hangs_after_data = False  # store each message, and never reply
        self.disconnects_after_data = False  # store each message, and close the connection instead of replying
        self.hangs_on_rcpt = False  # never reply to RCPT
        self._implicit_tls_context = tls if implicit_tls else None
        self._starttls_context = None if implicit_tls else tls
        self._login = login
        self._protocols: list[SMTP] = []

    @property
    def url(self) -> str:
        """The `smtp://` or `smtps://` URL, without credentials."""
        return f"{'smtps' if self._implicit_tls_context else 'smtp'}://127.0.0.1:{self.port}"

    async def _create_listener(self) -> asyncio.Server:
        context = self._implicit_tls_context
        return await self._loop.create_server(self._create_protocol, "127.0.0.1", 0, ssl=context, backlog=1024)

    def _drop_connections(self) -> None:
        for protocol in self._protocols:
            if protocol.transport:
                cast(asyncio.Transport, protocol.transport).abort()

    def _create_protocol(self) -> SMTP:
        protocol = SMTP(
            self,
            hostname="localhost",
            enable_SMTPUTF8=True,
            tls_context=self._starttls_context,
            auth_require_tls=False,
            authenticator=self._authenticate,
            loop=self._loop,
        )
        self._protocols.append(protocol)
        return protocol

    def _authenticate(self, server: SMTP, session: Session, envelope: Envelope, method: str, auth: Any) -> AuthResult:
        self.login_attempts.append((auth.login.decode(), auth.password.decode()))
        return AuthResult(success=self.login_attempts[-1] == self._login, handled=False)

    async def handle_RCPT(self, server: SMTP, session: Session, envelope: Envelope, address: str, options: Any) -> str:
        """Record `address`, and return its entry in `recipient_replies`. aiosmtpd calls this hook."""
        self.attempted_recipients.append(address)
        if self.hangs_on_rcpt:
            await asyncio.Event().wait()
        if self._login and not session.authenticated:
            return "530 Authentication required"
        replies = self.recipient_replies.get(address, [])
        reply = _pop_reply_line([replies] if isinstance(replies, int) else replies)
        if reply.startswith("2"):
            envelope.rcpt_tos.append(address)
        return reply

    async def handle_DATA(self, server: SMTP, session: Session, envelope: Envelope) -> str:
        """Record the message in `envelope`, and return the next of `data_replies`. aiosmtpd calls this hook."""
        reply = _pop_reply_line(self.data_replies)
        transport = cast(asyncio.Transport, server.transport)
        # Read before the message is published: a test may change these flags as soon as it sees the message.
        should_hang, should_disconnect = self.hangs_after_data, self.disconnects_after_data
        raw = envelope.original_content or b""
        message = cast(EmailMessage, message_from_bytes(raw, policy=policy.default))
        is_encrypted = transport.get_extra_info("ssl_object") is not None
        email = ReceivedEmail(envelope.mail_from or "", [*envelope.rcpt_tos], raw, message, is_encrypted)
        (self.rejected_messages if reply.startswith(("4", "5")) else self.messages).append(email)
        if should_disconnect:
            transport.abort()
        if should_hang or should_disconnect:
            await asyncio.Event().wait()
        return reply


def _pop_reply_line(replies: list[int | str]) -> str:
    reply = replies.pop(0) if replies else 250
    if isinstance(reply, str):
        return reply
    return f"{reply} {'OK' if reply < 400 else 'Try again later' if reply < 500 else 'Refused'}"

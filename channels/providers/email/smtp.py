"""SMTP connections that track their stage: an outcome is unknown only if no reply follows the end of the data."""

import asyncio
import re
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import ip_address
from typing import cast
from urllib.parse import unquote, urlsplit

from aiosmtplib import SMTP, SMTPException, SMTPHeloError, SMTPResponseException

from ....core.delivery import Kind, Outcome
from ...classify import create_excerpt
from ...transport import TransportFault, describe_connect_error
from .settings import EmailSettings

# Servers wait minutes for a command. If one has closed sooner, MAIL FROM detects that without risk of a duplicate.
KEEP_ALIVE_SECONDS = 10.0
_MAILBOX_OR_SIZE_STATUS = re.compile(r"5\.2\.\d|5\.3\.4")
_SMTP_ERRORS = (TransportFault, SMTPException, OSError, ValueError)


def may_skip_tls(settings: EmailSettings, peer_ip: str) -> bool:
    """Return whether mail and credentials may be sent unencrypted to the server at `peer_ip`."""
    if settings.tls == "auto":
        return not settings.ca_file and ip_address(peer_ip).is_loopback
    return settings.tls == "none"


def _classify_reply(code: int, text: str) -> Outcome:
    """Return the outcome of an SMTP reply. A `code` of -1 stands for a malformed or unexpected one."""
    kind = Kind.SENT if 200 <= code < 300 else Kind.REFUSED if 500 <= code < 600 else Kind.RETRY
    text = text.encode(errors="replace").decode()
    return Outcome(kind, f"smtp_{code}" if code > 0 else "bad_reply", create_excerpt(f"{code} {text}"))


class SmtpConnection:
    """Connects on first use, and returns every error as an outcome. It stays open only after a successful send."""

    def __init__(self, settings: EmailSettings, tls_context: ssl.SSLContext) -> None:
        self._settings = settings
        url = urlsplit(settings.url.get_secret_value())
        self._username = settings.username or unquote(url.username or "")
        self._password = settings.password.get_secret_value() if settings.password else unquote(url.password or "")
        is_implicit_tls = url.scheme == "smtps"
        self.client = SMTP(
            hostname=url.hostname,
            port=url.port or (465 if is_implicit_tls else 587 if self._username else 25),
            use_tls=is_implicit_tls,
            start_tls=False if is_implicit_tls or settings.tls == "none" else None,  # None: if the server offers it
            tls_context=tls_context,
            local_hostname=settings.sender.domain,  # the default makes a blocking DNS lookup
            timeout=None,
        )
        self._has_connected = False
        # The progress of the latest message: the server accepted MAIL FROM; the final dot was written.
        self.is_sender_accepted = self._is_data_sent = False

    async def check_login(self) -> str | None:
        """Connect, log in and close. Return the error message, or None on success."""
        try:
            async with asyncio.timeout(self._settings.timeout):
                await self._connect_and_log_in()
        except _SMTP_ERRORS as error:
            return self._classify_error(error).detail
        finally:
            self.close()
        return None

    async def send_mail(self, recipients: list[str], mail: bytes, deadline: float) -> dict[str, Outcome]:
        """Send `mail` before `deadline`, on the event loop's clock. Return the outcome for each of `recipients`."""
        rejections: dict[str, Outcome] = {}
        self.is_sender_accepted = self._is_data_sent = False
        outcome = None
        try:
            async with asyncio.timeout_at(deadline):
                if not self._has_connected:
                    await self._connect_and_log_in()
                outcome = await self._run_transaction(recipients, mail, rejections)
        except _SMTP_ERRORS as error:
            outcome = self._classify_error(error)
        finally:
            if not outcome or outcome.kind is not Kind.SENT:
                self.close()
        return {address: rejections.get(address, outcome) for address in recipients}

    def close(self) -> None:
        """Close the connection, and discard any data that is not yet sent."""
        transport = cast(asyncio.Transport | None, self.client.transport)
        if transport and not transport.is_closing():
            if transport.get_write_buffer_size():
                transport.abort()  # close() would flush the rest of the message
            else:
                transport.write(b"QUIT\r\n")  # the reply changes nothing, so it is not awaited
        self.client.close()

    async def _connect_and_log_in(self) -> None:
        client = self.client
        await client.connect()
        self._has_connected = True
        if client.get_transport_info("sslcontext"):
            assert client.protocol
            # Bytes received before STARTTLS may be injected. aiosmtplib 2.0 keeps them, and has no public way to reset.
            client.protocol._buffer.clear()
        elif not may_skip_tls(self._settings, client.get_transport_info("peername")[0]):
            detail = "the server offers no STARTTLS; use smtps://, or set tls: none to send unencrypted"
            raise TransportFault(Kind.REFUSED, "tls_unavailable", detail)
        if client.is_ehlo_or_helo_needed:
            try:
                await client.ehlo()
            except SMTPHeloError:
                await client.helo()
        if self._username:
            if not client.supported_auth_methods:
                detail = "the server offers no login by PLAIN, LOGIN or CRAM-MD5; check the port"
                raise TransportFault(Kind.REFUSED, "login_unavailable", detail)
            await client.login(self._username, self._password)

    async def _run_transaction(self, recipients: list[str], mail: bytes, rejections: dict[str, Outcome]) -> Outcome:
        """Add the recipients that the server rejects to `rejections`, and return the outcome for all others."""
        client = self.client
        mail_command = f"MAIL FROM:<{self._settings.sender.address}>"
        if client.supports_extension("size"):
            mail_command += f" SIZE={len(mail)}"
        if not mail.isascii():
            if not client.supports_extension("smtputf8"):
                detail = "an address is not ASCII, and the server does not offer SMTPUTF8"
                return Outcome(Kind.REFUSED, "smtputf8_unavailable", detail)
            mail_command += " SMTPUTF8 BODY=8BITMIME"
        outcome = _classify_reply(*await client.execute_command(mail_command.encode()))
        if outcome.kind is not Kind.SENT:
            return outcome
        self.is_sender_accepted = True
        for address in recipients:
            code, text = await client.execute_command(f"RCPT TO:<{address}>".encode())
            outcome = _classify_reply(code, text)
            if code == 552 and not _MAILBOX_OR_SIZE_STATUS.match(text):
                outcome.kind = Kind.RETRY  # older servers' "too many recipients": RFC 5321, 4.5.3.1.10
            if outcome.kind is not Kind.SENT:
                rejections[address] = outcome
        if len(rejections) == len(recipients):
            return outcome
        code, text = await client.execute_command(b"DATA")
        if code != 354:
            return _classify_reply(code if code >= 400 else -1, text)
        if not (protocol := client.protocol):
            raise ConnectionResetError
        protocol.write(re.sub(rb"(?m)^\.", b"..", mail.removesuffix(b"\r\n")) + b"\r\n.\r\n")
        self._is_data_sent = True
        code, text = await protocol.read_response()
        if not (200 <= code < 300 or 400 <= code < 600):
            raise ValueError
        return _classify_reply(code, text)

    def _classify_error(self, error: Exception) -> Outcome:
        code = "timeout" if isinstance(error, TimeoutError) else "connection_lost"
        if self._is_data_sent:
            return Outcome(Kind.UNKNOWN, code, "the whole message was sent, and the server did not confirm it")
        if isinstance(error, TransportFault):
            return error.outcome
        if isinstance(error, SMTPResponseException):
            return _classify_reply(error.code if error.code >= 400 else -1, error.message)
        if not self._has_connected:
            return Outcome(Kind.RETRY, *describe_connect_error(error))
        reason = "the server stopped responding" if code == "timeout" else "the connection closed"
        return Outcome(Kind.RETRY, code, f"{reason} before the message was sent")


@dataclass
class SmtpConnectionPool:
    """Keeps connections open for `KEEP_ALIVE_SECONDS`, because a handshake and a login cost more than a message."""

    settings: EmailSettings
    _idle_timers: dict[SmtpConnection, asyncio.TimerHandle] = field(default_factory=dict)

    def create_connection(self) -> SmtpConnection:
        """Return a new connection that is not yet open, and not in the pool."""
        return SmtpConnection(self.settings, self._tls_context)

    async def send_mail(self, recipients: list[str], mail: bytes, deadline: float) -> dict[str, Outcome]:
        """Send as `SmtpConnection.send_mail` does. If an idle connection fails at MAIL FROM, use a new one."""
        connection = None
        if self._idle_timers:
            connection, timer = self._idle_timers.popitem()
            timer.cancel()
            outcomes = await connection.send_mail(recipients, mail, deadline)
        if not (connection and connection.is_sender_accepted):
            connection = self.create_connection()
            outcomes = await connection.send_mail(recipients, mail, deadline)
        if connection.client.is_connected:
            loop = asyncio.get_running_loop()
            self._idle_timers[connection] = loop.call_later(KEEP_ALIVE_SECONDS, self._evict_connection, connection)
        return outcomes

    def close(self) -> None:
        """Close all idle connections."""
        for connection in list(self._idle_timers):
            self._evict_connection(connection)

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.settings.ca_file)

    def _evict_connection(self, connection: SmtpConnection) -> None:
        self._idle_timers.pop(connection).cancel()
        connection.close()

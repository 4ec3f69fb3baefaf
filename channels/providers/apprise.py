"""The `apprise` channel, which sends to any one service that the Apprise library supports."""

import asyncio
import html
import logging
import re
import sys
from functools import cached_property
from typing import Any

from apprise import Apprise
from pydantic import SecretStr, validator

from ...core.delivery import Delivery, Kind, Outcome
from ...text.lines import TextLine, build_literal_lines
from ...text.message import TextMessage
from ...text.provider_dialects import GenericText
from ...text.split import Layout
from ..chat import ChatChannel, ChatSettings, MessagePart, create_sent_outcome
from ..classify import classify
from ..provider_api import ProviderApi, ProviderAttempt, ProviderError, create_path_reader
from ..transport import HttpResponse

# ntfy's error codes are the HTTP status followed by two digits.
_LOGGED_STATUS = re.compile(r"error=([45]\d\d)\b|^Failed to send ntfy .*error=([45]\d\d)\d\d\b")
_CONNECT_ERROR_NAMES = ("NewConnectionError", "ConnectTimeoutError")


def _create_service(url: SecretStr) -> Any:
    return Apprise.instantiate(url.get_secret_value())


def _create_unknown_outcome() -> Outcome:
    return Outcome(Kind.UNKNOWN, "apprise_failed", "Apprise reported a failure, but not whether the message was sent")


class AppriseSettings(ChatSettings):
    """The chat settings, and the Apprise `url` of the service."""

    url: SecretStr

    @validator("url")
    def _validate_url(cls, url: SecretStr) -> SecretStr:
        if _create_service(url) is None:
            raise ValueError("is not an Apprise URL; expected one such as ntfys://host/topic")
        return url


class _OutcomeLogHandler(logging.Handler):
    """Infers the outcome of a failed send from Apprise's log, because `notify` only returns False."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._outcomes: list[Outcome] = []

    @property
    def outcome(self) -> Outcome:
        """The last outcome. An unknown one takes precedence: a later request's failure does not resolve it."""
        unknown_outcomes = [outcome for outcome in self._outcomes if outcome.kind is Kind.UNKNOWN]
        return (unknown_outcomes or self._outcomes or [_create_unknown_outcome()])[-1]

    def emit(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        reason = getattr(error.args[0], "reason", None) if error and error.args else None
        if type(reason).__name__ in _CONNECT_ERROR_NAMES:
            self._outcomes.append(Outcome(Kind.RETRY, "connect_failed", "no connection was made"))
        elif match := _LOGGED_STATUS.search(record.getMessage()):
            self._outcomes.append(classify(HttpResponse(int(match[1] or match[2]), {}, b"")))
        elif error:
            self._outcomes.append(_create_unknown_outcome())


class AppriseChannel(ChatChannel[AppriseSettings]):
    """Sends through Apprise's blocking client, on a thread."""

    Settings = AppriseSettings
    api = ProviderApi(
        "apprise", create_path_reader("code"), create_path_reader("message")
    )  # Apprise makes the requests
    many_recipients = is_group_channel = True  # the URL contains the recipients

    def layout(self, message: TextMessage) -> Layout:
        """Return the service's length limit, which applies to the rendered body."""
        dialect = GenericText(self.settings.allow_mentions)
        return Layout(dialect, self._service_info.body_maxlen, lambda text: len(self._render_body(text)))

    def get_lines(self, message: TextMessage) -> list[TextLine]:
        """Return the lines of `message`, with its title unless that goes into the service's title field."""
        return message.lines if self._render_title(message) else message.get_lines_with_title()

    async def post(self, part: MessagePart, delivery: Delivery, attempt: ProviderAttempt) -> Outcome:
        """Send `part`. Raises `ProviderError` with the outcome that Apprise's log implies."""
        # A new service object for each send, because they are stateful and not thread-safe.
        service, log_handler = _create_service(self.settings.url), _OutcomeLogHandler()
        # A detached logger, because the log can quote the message.
        service.logger = logging.Logger("apprise")
        service.logger.addHandler(log_handler)
        service.socket_connect_timeout = self.settings.timeout / 2
        service.socket_read_timeout = self.settings.timeout
        body, title = self._render_body(part.text), self._render_title(part.message)
        try:
            async with asyncio.timeout(self.settings.timeout):
                if await asyncio.to_thread(service.notify, body=body, title=title, body_format="text"):
                    return create_sent_outcome()
        except TimeoutError:
            raise ProviderError(Outcome(Kind.UNKNOWN, "timeout", "Apprise did not finish in time")) from None
        # If the URL has several targets, the message may have reached those that did not fail.
        raise ProviderError(log_handler.outcome if len(service) == 1 else _create_unknown_outcome())

    @cached_property
    def _service_info(self) -> Any:
        """A service object that is only read, for its limits and format."""
        return _create_service(self.settings.url)

    def _render_title(self, message: TextMessage) -> str:
        """Return the title of `message`, or "" if the service's title field cannot hold it."""
        title = GenericText(self.settings.allow_mentions).render_lines(build_literal_lines(message.title))
        # Some services insert the title into their HTML without escaping it.
        is_markup = self._service_info.notify_format == "html" and html.escape(title, quote=False) != title
        return title if not is_markup and len(title) <= self._service_info.title_maxlen else ""

    def _render_body(self, text: str) -> str:
        if self._service_info.body_max_line_count:  # Apprise would drop the lines beyond that count
            text = text.replace("\n", " ")
        if self._service_info.notify_format == "html":
            return html.escape(text, quote=False).replace("\n", "<br/>")
        return text

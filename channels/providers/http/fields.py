"""The URL and header settings of `http` and `webhook` channels, and the redaction of the credentials in them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, Self, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

from ....core.delivery import Delivery, Kind, Outcome
from ....core.fields import ParsedField
from ....core.security.redaction import redact_response_secrets, register_secrets
from ....core.validation import parse_web_url
from ...classify import classify
from ...transport import HEADER_NAME, INVALID_HEADER_CHARACTER, HttpResponse

ValueT = TypeVar("ValueT")

_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection")
_SECRET_NAME = re.compile(r"auth(?!or(?!iz))|token|secret|passw|signature|cookie|credential|(^|api.?)key$", re.I)
_KEY_LIKE_VALUE = re.compile(r"(?=.*\d)(?=.*[a-z])[\w.:=+~-]{20,}", re.I)
_TEMPLATE_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)


@dataclass(repr=False, frozen=True)
class _MaskedField(ParsedField, Generic[ValueT]):
    """A setting that is never printed, although only parts of `value` are secret.

    A `SecretStr` would be redacted from every response as a whole, which corrupts the links and names in it.
    """

    value: ValueT

    def __repr__(self) -> str:
        return "**********"


class MaskedUrl(_MaskedField[str]):
    """A URL that may contain credentials, and templates in its path and query."""

    @classmethod
    def parse(cls, value: object) -> Self:
        """Validate `value`, and register the credentials in it as secrets. Raises `ValueError`."""
        url = parse_web_url(value)
        parts = urlsplit(url)
        if "{" in parts.netloc:
            raise ValueError("the host must be a literal; use templates in the path and the query only")
        register_secrets([parts.password or "", unquote(parts.password or "")])
        for name, text in parse_qsl(parts.query):
            _register_credentials(name, text)
        if any(map(_KEY_LIKE_VALUE.fullmatch, parts.path.split("/"))):
            register_secrets([parts.path])
        return cls(url)


class MaskedHeaders(_MaskedField[dict[str, str]]):
    """Headers that may contain credentials, by lowercase name."""

    @classmethod
    def parse(cls, value: object) -> Self:
        """Validate `value`, and register the credentials in it as secrets. Raises `ValueError`."""
        if not isinstance(value, dict):
            raise ValueError("must map header names to values")
        headers = {}
        for name, raw_value in value.items():
            if not HEADER_NAME.fullmatch(str(name)) or str(name).lower() in _FRAMING_HEADERS:
                raise ValueError(f"{str(name)[:80]!r} is not a header that can be set; remove it")
            text = str(raw_value).strip()
            if isinstance(raw_value, bool | dict | list | None) or INVALID_HEADER_CHARACTER.search(text):
                raise ValueError(f"{name} must be one line of text; put it in quotes")
            _register_credentials(name, text)
            headers[str(name).lower()] = text
        return cls(headers)


def _register_credentials(name: str, value: str) -> None:
    """Register the literal parts of the template `value` that look like keys, or all if `name` suggests a secret."""
    for literal in _TEMPLATE_TAG.split(value):
        word = literal.strip().rpartition(" ")[2]  # without a scheme such as "Bearer"
        if _KEY_LIKE_VALUE.fullmatch(word) or (_SECRET_NAME.search(name) and word.lower() != "bearer"):
            register_secrets([word])


def register_body_credentials(body: Any, name: str = "") -> None:
    """Register the credentials in the template `body` as secrets. `name` is the key of `body` in its parent."""
    if isinstance(body, dict):
        for key, item in body.items():
            register_body_credentials(item, str(key))
    elif isinstance(body, str) and " " not in body and (_SECRET_NAME.search(name) or "key" in name.lower()):
        _register_credentials(name, body)


def _iterate_request_parts(url: str, headers: Mapping[str, str]) -> Iterator[str]:
    """Yield the path, query and header values. A generator, so that a successful send never parses `url`."""
    parts = urlsplit(url)
    query_values = [value for _, value in parse_qsl(parts.query)]
    yield from (text for text in (parts.path, parts.query, *query_values, *headers.values()) if len(text) >= 6)


def list_link_secrets(delivery: Delivery) -> list[str]:
    """Return the personal link of `delivery` and its token. A receiver may echo them to the agent that asked."""
    return [prompt.link, *re.findall(r"[\w-]{20,}", prompt.link)] if (prompt := delivery.prompt) else []


def classify_and_redact(
    response: HttpResponse, delivery: Delivery, url: str, headers: Mapping[str, str], server_error_kind: Kind
) -> Outcome:
    """Return the outcome of `response`, without the personal link of `delivery`.

    An error page can echo the request, so the detail also omits the parts of `url` and `headers`, secret or not.
    """
    link_secrets = list_link_secrets(delivery)
    secrets = chain(_iterate_request_parts(url, headers), link_secrets)
    outcome = classify(response, server_error_kind=server_error_kind, secrets=secrets)
    if link_secrets:
        outcome.response = redact_response_secrets(outcome.response, None, link_secrets)
    return outcome

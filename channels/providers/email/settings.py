"""The `email` channel's settings."""

import ssl
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from pydantic import Field, SecretStr, root_validator, validator

from ....core.channel_settings import DAY_RETRY_DELAYS_SECONDS, ChannelSettings
from ....core.fields import Duration, StrictModel, StringList
from ....core.security.redaction import register_secrets
from ....core.templates import validate_template
from ..http.settings import parse_callback_secrets
from .address import Mailbox


class EmailCallbackSettings(StrictModel):
    """The tokens that authenticate inbound mail."""

    token: list[SecretStr]

    _parse_token = validator("token", pre=True, allow_reuse=True)(parse_callback_secrets)


class EmailSettings(ChannelSettings):
    """The common settings, the SMTP server with its credentials, and the headers of outgoing mail."""

    url: SecretStr
    # For credentials that would need percent-encoding in `url`.
    username: str | None = None
    password: SecretStr | None = None
    tls: Literal["auto", "required", "none"] = "auto"
    ca_file: str | None = None
    sender: Mailbox = Field(alias="from")
    reply_to: Mailbox | None = None
    template: str | None = None
    unsubscribe: StringList = Field([], repr=False)
    callback: EmailCallbackSettings | None = None
    concurrency: int = Field(10, ge=1)  # each send in flight needs a connection, and servers limit those
    timeout: Duration = 30.0
    retry: list[Duration] = DAY_RETRY_DELAYS_SECONDS

    @validator("url")
    def _validate_url(cls, url: SecretStr) -> SecretStr:
        with suppress(ValueError):  # its message can quote part of the password
            parts = urlsplit(url.get_secret_value())
            has_suffix = parts.path.strip("/") or parts.query or parts.fragment
            if parts.scheme in ("smtp", "smtps") and parts.hostname and parts.port != 0 and not has_suffix:
                register_secrets([unquote(parts.password or "")])
                return url
        raise ValueError(
            "must have the form smtp://user:password@host:587 or smtps://user:password@host:465; "
            "percent-encode the credentials, or set username and password"
        )

    @validator("to")
    def _validate_addresses(cls, addresses: list[str]) -> list[str]:
        for address in addresses:
            Mailbox.parse(address)
        return addresses

    @validator("ca_file")
    def _validate_ca_file(cls, path: str) -> str:
        try:
            ssl.create_default_context(cafile=path)
        except OSError:
            raise ValueError(f"{path} is not a readable PEM file of certificates") from None
        return path

    @validator("template", "unsubscribe")
    def _validate_templates(cls, template: Any) -> Any:
        validate_template(template)
        return template

    @validator("unsubscribe")
    def _validate_unsubscribe_urls(cls, urls: list[str]) -> list[str]:
        if not all(url.startswith(("https://", "http://", "mailto:")) and url.isascii() for url in urls):
            raise ValueError("each must be an https:// or mailto: URL, in ASCII")
        return urls

    @root_validator(skip_on_failure=True)
    def _validate_dependencies(cls, values: dict[str, Any]) -> dict[str, Any]:
        url = urlsplit(values["url"].get_secret_value())
        if values["tls"] == "none" and url.scheme == "smtps":
            raise ValueError("tls: none requires smtp://, not smtps://")
        if values["password"] and not (values["username"] or url.username):
            raise ValueError("username: is required with password; add it")
        if values["dedup_window"]:
            raise ValueError("dedup_window: mail servers do not deduplicate; remove it")
        return values

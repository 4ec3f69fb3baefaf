"""What Twilio's SMS and voice channels share: the account's API, and signed callbacks."""

import base64
import hmac
from collections.abc import Iterable
from ipaddress import ip_address
from typing import TypeVar
from urllib.parse import parse_qsl, quote, urlsplit

from pydantic import Field, SecretStr

from ....core.delivery import Callback
from ....core.fields import Rate, RateList
from ....core.security.redaction import register_secrets
from ....core.validation import MINUTE_SECONDS
from ...base import ChannelServices, Inbound, Received
from ...callback_auth import require_callback_secret, verify_credential
from ...chat import ChatChannel, ChatSettings
from ...provider_api import SUCCESS_CODE, BaseUrl, JsonObject, ProviderApi, ProviderAttempt, get_string

# Without this URL fragment, Twilio does not retry a callback after a 5xx or a timeout.
RETRY_FRAGMENT = "#rc=3&rp=5xx,ct,rt"


def compute_signature(auth_token: str, url: str, fields: Iterable[tuple[str, str]]) -> str:
    """Return the `X-Twilio-Signature` of a callback to `url` with the form `fields`."""
    signed = url + "".join(name + value for name, value in sorted(set(fields)))
    return base64.b64encode(hmac.digest(auth_token.encode(), signed.encode(errors="replace"), "sha1")).decode()


class TwilioSettings(ChatSettings):
    """The settings that `twilio_sms` and `twilio_voice` share."""

    account_sid: str = Field(regex=r"^\w+$")
    auth_token: SecretStr
    sender: str = Field(alias="from")
    base_url: BaseUrl = "https://api.twilio.com"
    rate: RateList = [Rate(1, 1)]  # the limit for an ordinary number's messages, and for an account's new calls


SettingsT = TypeVar("SettingsT", bound=TwilioSettings)


class TwilioChannel(ChatChannel[SettingsT]):
    """Calls the REST API of one Twilio account, and verifies its callbacks."""

    api = ProviderApi(
        "twilio",
        lambda body: SUCCESS_CODE if "sid" in body else get_string(body, "code"),
        lambda body: get_string(body, "message"),
        # 21611 and 22005: Twilio's queue is full.
        throttle_seconds_by_code={"20429": 1.0, "21611": MINUTE_SECONDS, "22005": MINUTE_SECONDS},
    )

    def __init__(self, name: str, settings: SettingsT, services: ChannelServices) -> None:
        super().__init__(name, settings, services)
        credentials = f"{settings.account_sid}:{settings.auth_token.get_secret_value()}"
        self._basic_credentials = base64.b64encode(credentials.encode()).decode()
        register_secrets([self._basic_credentials])

    @property
    def callback_url(self) -> str | None:
        """The URL for Twilio's callbacks, or None if Twilio cannot reach `public_url`: it would refuse the message."""
        is_reachable = not _is_private_url(self.services.config.public_url) or _is_private_url(self.settings.base_url)
        return self._endpoint_url if is_reachable else None

    @property
    def _endpoint_url(self) -> str:
        return f"{self.services.config.public_url}/v1/callbacks/{quote(self.name)}"

    async def create_resource(self, attempt: ProviderAttempt, resource: str, to: str, **fields: str) -> JsonObject:
        """Create a message or call to `to` under `resource`, with the form `fields`. Raises `ProviderError`."""
        if url := self.callback_url:
            fields["StatusCallback"] = url + RETRY_FRAGMENT
        return await self.call_api(attempt, f"/{resource}", To=to, From=self.settings.sender, **fields)

    async def call_api(self, attempt: ProviderAttempt, path: str, **form: str) -> JsonObject:
        """POST `form` to `path` under the account, or GET `path` if there is no `form`. Raises `ProviderError`."""
        url = f"{self.settings.base_url}/2010-04-01/Accounts/{self.settings.account_sid}{path}.json"
        headers = {"Authorization": f"Basic {self._basic_credentials}"}
        return await attempt.call_api("POST" if form else "GET", url, headers=headers, form=form or None)

    async def check_credentials(self, attempt: ProviderAttempt) -> None:
        """Fetch the account resource."""
        await self.call_api(attempt, "")

    def read_verified_fields(self, call: Inbound) -> dict[str, str]:
        """Return the query of a GET `call`, or else its form. Raises `Unauthorized` if the signature is wrong."""
        token = require_callback_secret(self.settings.auth_token, "auth_token")
        fields = parse_qsl(call.body.decode(errors="replace"), keep_blank_values=True)
        # The gateway has decoded the path, but Twilio signed it percent-encoded.
        encoded_url = self._endpoint_url + "".join(call.url.partition("?")[1:])
        urls = {call.url, encoded_url, _toggle_port(call.url), _toggle_port(encoded_url)}
        signatures = [compute_signature(token, url, fields) for url in urls]
        error_message = "the signature does not match; check auth_token and public_url"
        verify_credential([call.headers.get("x-twilio-signature", "")], signatures, error_message)
        return dict(call.query) if call.method == "GET" else dict(fields)


def _is_private_url(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return not ip_address(host).is_global
    except ValueError:
        return "." not in host or "_" in host or host.endswith((".localhost", ".local", ".internal"))


def _toggle_port(url: str) -> str:
    """Remove the port from `url`, or add the scheme's default port if it has none. Twilio signs either form."""
    parts = urlsplit(url)
    default_port = 443 if parts.scheme == "https" else 80
    netloc = parts.netloc.rpartition(":")[0] if parts.port else f"{parts.netloc}:{default_port}"
    return parts._replace(netloc=netloc).geturl()


def build_receipt_callbacks(fields: dict[str, str], sid: str, status: str) -> list[Callback]:
    """Return the receipt for the message or call `sid`, with any error code in `fields`, or [] without a `status`."""
    data = {"status": status, "error_code": fields.get("ErrorCode") or None}
    return [Callback("receipt", f"{sid}:{status}", status, data, reference=sid)] if sid and status else []


def build_twiml_response(callbacks: list[Callback], verbs: str = "") -> Received:
    """Return `callbacks`, with a response that makes Twilio run the TwiML `verbs`."""
    return Received(callbacks, f"<Response>{verbs}</Response>".encode(), "text/xml")

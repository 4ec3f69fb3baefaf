"""Authenticates callbacks that carry a shared token or a signature, in the format that their sender uses."""

import base64
import hmac
from contextlib import suppress

from pydantic import SecretStr

from ..core.channel_settings import get_secret_values
from ..core.errors import Unauthorized
from ..core.signing import compare_constant_time, validate_timestamp
from .base import Inbound
from .providers.http.settings import HmacSettings


def require_callback_secret(secret: SecretStr | None, setting_name: str) -> str:
    """Return the value of `secret`. Raises `Unauthorized`, naming `setting_name`, if it is not configured."""
    if not secret:
        raise Unauthorized(f"this channel cannot verify callbacks; set its {setting_name}")
    return secret.get_secret_value()


def verify_credential(candidates: list[str], valid_values: list[str], error_message: str) -> None:
    """Raise `Unauthorized` with `error_message` unless one of `candidates` is in `valid_values`, in constant time."""
    if not any(compare_constant_time(candidate, value) for candidate in candidates for value in valid_values):
        raise Unauthorized(error_message)


def verify_token(call: Inbound, tokens: list[SecretStr], header: str = "authorization") -> None:
    """Raise `Unauthorized` unless `call` carries one of `tokens`.

    The token may be in `header` (bare, after `Bearer`, or as the Basic password), or in the `token` query parameter.
    """
    value = call.headers.get(header, "").strip()
    scheme, _, credentials = value.partition(" ")
    candidates = [value, credentials.strip(), call.query.get("token", "")]
    if scheme.lower() == "basic":
        with suppress(ValueError):
            candidates.append(base64.b64decode(credentials).decode().partition(":")[2])
    error_message = f"the token is missing or wrong; send it in the {header} header"
    verify_credential(candidates, get_secret_values(tokens), error_message)


def verify_hmac(call: Inbound, settings: HmacSettings) -> None:
    """Raise `Unauthorized` unless one of the secrets in `settings` signed `call`, and any timestamp is recent."""
    timestamp = ""
    if settings.timestamp_header:
        validate_timestamp(timestamp := call.headers.get(settings.timestamp_header, ""))
    signed_bytes = settings.signed.replace("{timestamp}", timestamp).encode().replace(b"{body}", call.body)
    macs = [hmac.digest(key.encode(), signed_bytes, settings.algorithm) for key in get_secret_values(settings.secrets)]
    verify_credential(
        call.headers.get(settings.header, "").replace(",", " ").split(),
        [settings.prefix + signature for mac in macs for signature in _encode_mac(mac, settings.encoding)],
        f"the signature in {settings.header} is missing, or matches no current secret",
    )


def _encode_mac(mac: bytes, encoding: str) -> list[str]:
    return [mac.hex(), mac.hex().upper()] if encoding == "hex" else [base64.b64encode(mac).decode()]

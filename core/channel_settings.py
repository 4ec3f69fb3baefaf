"""The settings that every channel has, and the handling of secrets in settings."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field, SecretStr

from .fields import Duration, RateList, StrictModel, StringList, create_field_type, ensure_list
from .signing import decode_secret
from .validation import HOUR_SECONDS, MINUTE_SECONDS

SHORT_RETRY_DELAYS_SECONDS = [1.0, 3.0, 10.0, 30.0, 2 * MINUTE_SECONDS]
DAY_RETRY_DELAYS_SECONDS = [
    *SHORT_RETRY_DELAYS_SECONDS,
    *(minutes * MINUTE_SECONDS for minutes in (10, 30)),
    *(hours * HOUR_SECONDS for hours in (1, 2, 4, 8, 8)),
]


def _parse_signing_secret(value: object) -> SecretStr:
    secret = str(value).strip()
    decode_secret(secret)
    return SecretStr(secret)


# One `whsec_` secret, or two during a rotation.
if TYPE_CHECKING:
    SigningSecrets = list[SecretStr]
else:
    SigningSecrets = create_field_type(lambda value: [*map(_parse_signing_secret, ensure_list(value))])


def get_secret_values(secrets: list[SecretStr]) -> list[str]:
    """Return the plaintext of each of `secrets`."""
    return [secret.get_secret_value() for secret in secrets]


def find_secrets(value: Any) -> Iterator[str]:
    """Yield the plaintext of every `SecretStr` in `value`, searching models, dicts and lists recursively."""
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, BaseModel):
        yield from find_secrets(value.__dict__)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find_secrets(item)


class ChannelSettings(StrictModel):
    """The base of a channel type's settings, which adds fields and sets its provider's defaults."""

    type: str
    to: StringList = []  # the default recipients, for a request that names none
    rate: RateList = []  # the provider's quota; 80% of it is used
    recipient_rate: RateList = []  # the provider's quota for each recipient
    concurrency: int = Field(64, ge=1)
    timeout: Duration = 15.0  # for one whole attempt
    retry: list[Duration] = Field(SHORT_RETRY_DELAYS_SECONDS, max_items=100)
    dedup_window: Duration = 0.0  # how long the receiver deduplicates a delivery ID
    safe_compensation: bool = False  # compensating a step that never arrived is harmless
    poll_every: Duration = 30.0  # the initial interval for polling `status()` for a verdict

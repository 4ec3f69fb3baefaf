"""The models of the routing rules and the external router."""

from typing import Any

from pydantic import Field, SecretStr, root_validator, validator

from ..fields import Duration, Identifier, StrictModel, StringList, create_integer_validator, ensure_list
from ..ids import compute_hash
from ..request import Priority
from ..validation import MINUTE_SECONDS, parse_web_url
from .rule_matching import validate_condition

MAX_ROUTER_TIMEOUT_SECONDS = 5.0


def hash_to_fraction(value: object) -> float:
    """Map `value` to a number in [0, 1), uniformly distributed and the same in every process."""
    return int(compute_hash(value, 8), 16) / 16**8


class Fallback(StrictModel):
    """A channel to use when the previous one fails."""

    channel: str
    after: Duration | None = None  # also start it if the message is unacknowledged this long after acceptance


class Canary(StrictModel):
    """A channel that gets `traffic_ratio` of a rule's requests."""

    channel: str
    traffic_ratio: float = Field(ge=0, le=1)


class ApprovalRule(StrictModel):
    """The approval that a matching request needs before it is sent."""

    approvers: StringList = []  # by default, the operators
    quorum: int = Field(1, ge=1)
    timeout: Duration = 30 * MINUTE_SECONDS

    _validate_quorum = create_integer_validator("quorum")


class Rule(StrictModel):
    """How to route the requests that meet the conditions in `match`."""

    name: Identifier | None = None
    match: dict[str, Any] = {}
    channel: str | list[str] | None = None  # with several, each gets a copy
    fallback: list[Fallback] = Field([], max_items=10)
    canary: Canary | None = None
    online: str | None = None  # the channel for a `target_user` who is connected
    digest: Duration | None = None  # collect messages for this long, and send one summary
    priority: Priority | None = None
    approval: ApprovalRule | None = None

    @validator("match")
    def _validate_conditions(cls, match: dict[str, Any]) -> dict[str, Any]:
        for path, condition in match.items():
            validate_condition(path, condition)
        return match

    @validator("fallback", pre=True)
    def _expand_channel_names(cls, value: object) -> list[object]:
        return [{"channel": item} if isinstance(item, str) else item for item in ensure_list(value)]

    @validator("approval", pre=True)
    def _expand_boolean(cls, value: object) -> object:
        return {} if value is True else None if value is False else value

    @root_validator(skip_on_failure=True)
    def _validate_combination(cls, values: dict[str, Any]) -> dict[str, Any]:
        channel = values["channel"]
        if not (channel or values["priority"] or values["approval"]):
            raise ValueError("a rule needs a channel, a priority or an approval")
        for name in ("fallback", "canary", "online", "digest"):
            if values[name] and not channel:
                raise ValueError(f"{name} requires a channel; add one")
            if values[name] and name != "digest" and isinstance(channel, list) and len(channel) > 1:
                raise ValueError(f"{name} requires a single channel, not several")
        if values["digest"] and (values["fallback"] or values["canary"]):
            raise ValueError("a digest is sent on its rule's channel; remove fallback and canary, or digest")
        return values

    @property
    def channels(self) -> list[str]:
        """The distinct names in `channel`, as a list."""
        return [self.channel] if isinstance(self.channel, str) else [*dict.fromkeys(self.channel or [])]

    def list_channel_names(self) -> list[str]:
        """Return every channel name that the rule mentions, for validation."""
        alternatives = [self.online, self.canary.channel if self.canary else None]
        return [*self.channels, *(fallback.channel for fallback in self.fallback), *filter(None, alternatives)]

    def to_config_dict(self) -> dict[str, Any]:
        """Return the rule as a configuration file would have it, without default values."""
        return self.dict(exclude_defaults=True)


class RuleSet(StrictModel):
    """The routing rules, in order of evaluation."""

    rules: list[Rule] = Field(max_items=500)


class RouterConfig(StrictModel):
    """The section `router`: the user's own router, either at `url` or as a Python `callable`."""

    url: SecretStr | None = None
    headers: dict[str, SecretStr] = {}
    callable: str | None = Field(None, regex=r"[\w.]+:\w+$")
    timeout: Duration = 0.5

    @root_validator(skip_on_failure=True)
    def _validate_router(cls, values: dict[str, Any]) -> dict[str, Any]:
        if bool(values["url"]) == bool(values["callable"]):
            raise ValueError("set either url, or callable as module:function")
        if values["url"]:
            parse_web_url(values["url"].get_secret_value())
        if not 0 < values["timeout"] <= MAX_ROUTER_TIMEOUT_SECONDS:
            raise ValueError(
                f"timeout: delays each message, so it must be over 0s and at most {MAX_ROUTER_TIMEOUT_SECONDS:g}s"
            )
        return values

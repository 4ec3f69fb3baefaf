"""The model of the configuration file, and the validation across its sections."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, IPvAnyNetwork, PrivateAttr, SecretStr, root_validator, validator

from ..channel_settings import DAY_RETRY_DELAYS_SECONDS, SigningSecrets
from ..fields import (
    Duration,
    Rate,
    RateList,
    StrictModel,
    StringList,
    create_integer_validator,
    create_pair_validator,
    ensure_list,
    suggest_name,
)
from ..request import MAX_RECIPIENTS, Priority, WebUrl
from ..validation import MINUTE_SECONDS
from .archive import ArchiveConfig
from .dify import DifyConfig
from .people import Contact
from .rules import RouterConfig, Rule

_NAME_PATTERN = re.compile(r"\w[\w.@-]{0,63}")
MIN_KEY_LENGTH = 16
_KEY_LENGTH_HINT = f"{MIN_KEY_LENGTH} characters or more: openssl rand -base64 32"


def validate_name(name: object) -> None:
    """Raise `ValueError` unless `name` is valid for an agent, a person, a group or a channel."""
    if not _NAME_PATTERN.fullmatch(str(name)):
        raise ValueError(f"{name!r} is not a valid name; use up to 64 letters, digits and _ . @ -")


class TlsConfig(StrictModel):
    """The section `temporal.tls`: paths of PEM files. Without `ca`, the system's root CAs verify the server."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    server_name: str | None = None

    _validate_client_certificate = create_pair_validator("cert", "key")


class TemporalConfig(StrictModel):
    """The section `temporal`."""

    address: str = "127.0.0.1:7233"
    namespace: str = "default"
    task_queue: str = "agent-reach"
    tls: TlsConfig | None = None
    ui_url: WebUrl | None = None


class RedisConfig(StrictModel):
    """The section `redis`."""

    url: SecretStr = SecretStr("redis://127.0.0.1:6379/0")
    cluster: bool = False

    @validator("url")
    def _validate_scheme(cls, url: SecretStr) -> SecretStr:
        if not url.get_secret_value().startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("must start with redis://, rediss:// or unix://")
        return url


class AgentConfig(StrictModel):
    """An entry of `agents`: an agent's credentials, push destination, permissions and limits."""

    key: SecretStr | None = None  # without one, the agent can only submit directly to Temporal
    callback_url: WebUrl | None = None
    secrets: SigningSecrets = []
    approvers: StringList | None = None  # the people whom it may ask; by default, the operators
    min_approvals: int = Field(1, ge=1)
    channels: StringList | None = None  # the channels that it may use; by default, all
    recipients: StringList | None = None  # patterns for `to` and `target_user`; by default, anyone
    max_priority: Priority = "P0"
    quota: RateList = []
    suppress_repeats: Duration = 0.0  # for this long, the same content under a new key is dropped
    key_repeats: RateList = [Rate(300, MINUTE_SECONDS)]
    dify: DifyConfig | None = None

    _validate_min_approvals = create_integer_validator("min_approvals")


class Person(Contact):
    """An entry of `people`. A person with an `operator_key` is an operator."""

    operator_key: SecretStr | None = None
    # By channel, the person's user ID in callbacks, if that differs from the address.
    accounts: dict[str, str] = {}


class EscalationConfig(StrictModel):
    """The section `escalation`: where and when operators are notified of dead, unknown and stuck requests."""

    channel: str | None = None
    to: StringList = []
    stuck_after: Duration = 30 * MINUTE_SECONDS
    notice_every: Duration = 5 * MINUTE_SECONDS


class ThreadsConfig(StrictModel):
    """The section `threads`."""

    gap_timeout: Duration = 30.0  # how long to wait for a missing `sequence`
    push_retry: list[Duration] = Field(DAY_RETRY_DELAYS_SECONDS[:8], min_items=1)  # the last delay repeats


class ClientConfig(StrictModel):
    """The sections that a client needs to connect to Temporal directly."""

    temporal: TemporalConfig = TemporalConfig()
    payload_keys: list[SecretStr]

    @validator("payload_keys", "link_keys", pre=True, check_fields=False)  # `Config` adds `link_keys`
    def _validate_key_lengths(cls, value: object) -> object:
        if not (keys := ensure_list(value)) or any(len(str(key)) < MIN_KEY_LENGTH for key in keys):
            raise ValueError(f"set at least one key, of {_KEY_LENGTH_HINT}")
        return keys


class Config(ClientConfig):
    """The whole configuration file."""

    redis: RedisConfig = RedisConfig()
    public_url: WebUrl = "http://127.0.0.1:8080"
    link_keys: list[SecretStr]
    agents: dict[str, AgentConfig] = {}
    people: dict[str, Person] = {}
    groups: dict[str, StringList] = {}
    # Each channel type parses its own settings: see `channels.registry`.
    channels: dict[str, dict[str, Any]] = Field(repr=False)
    rules: list[Rule] = []
    router: RouterConfig | None = None
    default_channel: str | None = None
    escalation: EscalationConfig = EscalationConfig()
    threads: ThreadsConfig = ThreadsConfig()
    # Private networks that a URL from an agent may reach.
    allowed_networks: list[IPvAnyNetwork] = []
    archive: ArchiveConfig | None = None
    call_rate: Rate = Rate(10_000, 10.0)  # for each caller, at each gateway
    body_timeout: Duration = 30.0
    _source_path: Path | None = PrivateAttr(None)  # the file that it was loaded from

    @validator("agents", "people", "groups", "channels", pre=True)
    def _validate_names(cls, entries: Any) -> Any:
        if not isinstance(entries, dict):
            raise ValueError("must map names to settings")
        for name in entries:
            validate_name(name)
        return {name: {} if settings is None else settings for name, settings in entries.items()}

    @validator("public_url")
    def _strip_trailing_slash(cls, url: str) -> str:
        return url.rstrip("/")

    @root_validator(skip_on_failure=True)
    def _validate_call_limits(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values["call_rate"].count < 1 or not values["body_timeout"]:
            raise ValueError("call_rate and body_timeout: must allow a call; write them as 500/s and 30s")
        return values

    @property
    def operators(self) -> list[str]:
        """The names of the people who have an `operator_key`."""
        return [name for name, person in self.people.items() if person.operator_key]

    def get_approvers(self, agent_id: str) -> list[str]:
        """Return the people whom the agent `agent_id` may ask for an approval."""
        agent = self.agents.get(agent_id)
        return self.operators if not agent or agent.approvers is None else agent.approvers

    def find_person_by_account(self, channel: str, user: str | None) -> str | None:
        """Return the name of the person whose user ID on `channel` is `user`, if there is one."""
        for name, person in self.people.items():
            if user and person.accounts.get(channel, person.addresses.get(channel)) == user:
                return name
        return None

    def get_rule_errors(self, rules: list[Rule]) -> list[str]:
        """Return a message for each unknown channel, unknown approver and unreachable quorum in `rules`."""
        errors = []
        for index, rule in enumerate(rules):
            path = f"rules.{index}"
            errors += _list_reference_errors("channel", {path: rule.list_channel_names()}, self.channels)
            if approval := rule.approval:
                errors += _list_reference_errors("person", {path: approval.approvers}, self.people)
                if approval.quorum > len(set(approval.approvers or self.operators)):
                    errors.append(f"{path}.approval: needs {approval.quorum} approvers; name that many")
        return errors

    def list_sections_requiring_restart(self, new_config: "Config") -> list[str]:
        """Return the sections that differ in `new_config` and that a running process cannot reload."""
        section_names = ("temporal", "redis", "payload_keys", "archive")
        return [name for name in section_names if getattr(self, name) != getattr(new_config, name)]

    def get_validation_errors(self) -> list[str]:
        """Return a message for each error that involves more than one section or entry."""
        channels_by_path = {"default_channel": [self.default_channel], "escalation.channel": [self.escalation.channel]}
        people_by_path = {f"groups.{name}": members for name, members in self.groups.items()}
        for name, person in self.people.items():
            channels_by_path[f"people.{name}"] = [*person.list_channel_names(), *person.accounts]
        for name, agent in self.agents.items():
            people_by_path[f"agents.{name}.approvers"] = agent.approvers or []
            channels_by_path[f"agents.{name}.channels"] = [*(agent.channels or [])]
        errors = _list_reference_errors("channel", channels_by_path, self.channels)
        errors += _list_reference_errors("person", people_by_path, self.people)
        errors += self.get_rule_errors(self.rules)
        errors += [
            f"groups.{name}: needs 1 to {MAX_RECIPIENTS} members, and a name that no person has"
            for name, members in self.groups.items()
            if name in self.people or not 1 <= len(members) <= MAX_RECIPIENTS
        ]
        errors += [
            f"agents.{name}.secrets: is required with callback_url, to sign the events; add a whsec_ secret"
            for name, agent in self.agents.items()
            if agent.callback_url and not agent.secrets
        ]
        if set(self.link_keys) & set(self.payload_keys):
            errors.append("link_keys: must differ from payload_keys, which agents can hold")
        keys = [agent.key for agent in self.agents.values()] + [person.operator_key for person in self.people.values()]
        key_values = [key.get_secret_value() for key in keys if key is not None]
        if len(key_values) != len(set(key_values)) or "" in key_values:
            errors.append("agents, people: a key is empty or used twice; give each its own")
        # A correct key is accepted even from a locked-out address, so only its length prevents guessing.
        is_local = urlsplit(self.public_url).hostname in ("127.0.0.1", "localhost", "::1")
        if not is_local and any(len(key) < MIN_KEY_LENGTH for key in key_values):
            errors.append(f"agents, people: a key can be guessed; use {_KEY_LENGTH_HINT}")
        return errors


def _list_reference_errors(
    noun: str, names_by_path: Mapping[str, Sequence[str | None]], valid_names: Collection[str]
) -> list[str]:
    return [
        f"{path}: there is no {noun} {name!r}; {suggest_name(name, valid_names)}"
        for path, names in names_by_path.items()
        for name in names
        if name is not None and name not in valid_names
    ]

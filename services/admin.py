"""What operators can view and change at run time, through the gateway and the console."""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from ..core.config.models import Config, validate_name
from ..core.config.people import Contact, PersonGroup
from ..core.config.rules import Rule, RuleSet
from ..core.control_state import MAX_RULE_VERSIONS, ControlChange, apply_change
from ..core.errors import Conflict, InvalidRequest, NotFound, TooLarge
from ..core.fields import suggest_name
from ..core.serialization import encode_json, to_builtins
from ..core.views import format_timestamp
from ..stores.temporal.control_log import ControlLog
from .audit import AuditLog
from .channel_health import HealthTracker
from .live_config import LiveConfig

# With all versions of the rules, the state must stay below Temporal's size limit for a workflow's input.
MAX_RULES_BYTES = 40_000
MAX_DIRECTORY_BYTES = 1_000_000
MAX_COMMENT_LENGTH = 500


def parse_rules(config: Config, rules: object) -> list[Rule]:
    """Return the submitted `rules` as models. Raises `InvalidRequest` if one is malformed or does not fit `config`."""
    parsed = RuleSet.parse({"rules": rules}, InvalidRequest).rules
    if errors := config.get_rule_errors(parsed):
        raise InvalidRequest("\n".join(errors))
    return parsed


@dataclass
class AdminService:
    """Results are the API's JSON. A change is recorded in the audit log under the name `operator`.

    A change to the rules takes the `version` that the operator saw, and raises `Conflict` if that is not current.
    """

    live_config: LiveConfig
    control_log: ControlLog
    health: HealthTracker
    audit: AuditLog

    async def get_rules(self) -> dict[str, Any]:
        """Return the rules in force, with their version, their source and their errors against the configuration."""
        await self.control_log.refresh_state()
        policy = self.live_config.policy
        saved = policy.state.rules
        return {
            **to_builtins(saved),
            "source": "file" if saved.rules is None else "saved",
            "rules": [rule.to_config_dict() for rule in policy.rules],
            "faults": policy.config.get_rule_errors(policy.rules),
        }

    async def list_rule_versions(self) -> list[dict[str, Any]]:
        """Return the saved versions, newest first. `rules` is None in one that restored the file's rules."""
        return [*map(to_builtins, reversed((await self.control_log.refresh_state()).versions))]

    async def save_rules(self, operator: str, rules: object, version: int, comment: str = "") -> dict[str, Any]:
        """Put `rules` in force as a new version, and return that. Raises `InvalidRequest` if they are invalid."""
        rule_dicts = [rule.to_config_dict() for rule in parse_rules(self.live_config.config, rules)]
        if len(encode_json(rule_dicts)) > MAX_RULES_BYTES:
            raise TooLarge(f"rules: up to {MAX_RULES_BYTES:,} bytes can be saved; put more in the file")
        return await self._replace_rules(operator, rule_dicts, version, comment)

    async def restore_file_rules(self, operator: str, version: int) -> dict[str, Any]:
        """Put the configuration file's rules in force as a new version, and return that."""
        return await self._replace_rules(operator, None, version, "returned to the file")

    async def roll_back_rules(self, operator: str, to_version: int, version: int) -> dict[str, Any]:
        """Save the rules of `to_version`, where 0 is the file, as a new version, and return that. Raises `NotFound`."""
        state = await self.control_log.refresh_state()
        rules_by_version = {0: None} | {saved.version: saved.rules for saved in state.versions}
        if to_version not in rules_by_version:
            raise NotFound(f"there is no version {to_version} of the rules; the last {MAX_RULE_VERSIONS} are kept")
        if (rules := rules_by_version[to_version]) is None:
            return await self.restore_file_rules(operator, version)
        return await self.save_rules(operator, rules, version, f"rolled back to version {to_version}")

    async def _replace_rules(self, operator: str, rules: Any, version: int, comment: str) -> dict[str, Any]:
        fields = {"value": rules, "expected_version": version, "comment": comment}
        if not await self._submit_change(operator, "rules", f"version {version + 1}", **fields):
            current_version = self.control_log.state.rules.version
            raise Conflict(f"the rules are at version {current_version}, not {version}; read them again, then save")
        return await self.get_rules()

    async def list_agents(self) -> list[dict[str, Any]]:
        """Return every configured or paused agent, with its pause."""
        paused = (await self.control_log.refresh_state()).paused
        return [*map(self._describe_agent, self.live_config.config.agents | paused)]

    def _describe_agent(self, agent_id: str) -> dict[str, Any]:
        pause = self.control_log.state.paused.get(agent_id)
        return {"name": agent_id, "paused": pause is not None, "pause": to_builtins(pause)}

    async def pause_agent(self, operator: str, agent_id: str, comment: str = "") -> dict[str, Any]:
        """Hold the deliveries of the agent `agent_id`, and return its entry. Raises `NotFound`."""
        return await self._change_pause(operator, "pause", agent_id, comment)

    async def resume_agent(self, operator: str, agent_id: str, comment: str = "") -> dict[str, Any]:
        """End the pause of the agent `agent_id`, and return its entry. Raises `NotFound`."""
        return await self._change_pause(operator, "resume", agent_id, comment)

    async def _change_pause(self, operator: str, kind: str, agent_id: str, comment: str) -> dict[str, Any]:
        if agent_id not in (agent_ids := [entry["name"] for entry in await self.list_agents()]):
            raise NotFound(f"there is no agent {agent_id!r}; {suggest_name(agent_id, agent_ids)}")
        await self._submit_change(operator, kind, agent_id, name=agent_id, comment=comment)
        return self._describe_agent(agent_id)

    def list_channels(self) -> list[dict[str, Any]]:
        """Return each channel's health, which is at most a second old while Redis is available."""
        return [
            {
                "name": name,
                "type": channel.settings.type,
                "score": round((health := self.health.get_health(name)).score, 3),
                "success": round(health.success_rate, 3),
                "latency_ms": round(health.latency_seconds * 1000, 1),
                "state": "open" if health.is_open else "degraded" if health.traffic_share < 1 else "healthy",
            }
            for name, channel in self.live_config.channels.items()
        ]

    async def get_directory(self) -> dict[str, Any]:
        """Return the people and groups, each with its source: the file or the API."""
        await self.control_log.refresh_state()
        policy, config = self.live_config.policy, self.live_config.config

        def describe_person(name: str, person: Contact) -> dict[str, Any]:
            entry = person.dict(include=set(Contact.__fields__))
            hours = person.quiet_hours
            entry["quiet_hours"] = hours and f"{hours.start:%H:%M}-{hours.end:%H:%M}"
            return entry | {"source": "file" if name in config.people else "api"}

        return {
            "people": {name: describe_person(name, person) for name, person in policy.people.items()},
            "groups": {
                name: {"members": members, "source": "file" if name in config.groups else "api"}
                for name, members in policy.groups.items()
            },
        }

    async def put_person(self, operator: str, name: str, entry: dict[str, Any] | None) -> None:
        """Save `entry` as the person `name`, or with None, remove that person.

        Raises `InvalidRequest`, `NotFound`, or `Conflict` if the file or a group has that name.
        """
        channels = self.live_config.channels
        for channel in Contact.parse(entry or {}, InvalidRequest).list_channel_names():
            if channel not in channels:
                raise InvalidRequest(f"there is no channel {channel!r}; {suggest_name(channel, channels)}")
        await self._put_entry(operator, "person", name, entry)

    async def put_group(self, operator: str, name: str, entry: dict[str, Any] | None) -> None:
        """Save `entry` as the group `name`, or with None, remove that group. It raises what `put_person` does."""
        await self.control_log.refresh_state()
        members = None if entry is None else PersonGroup.parse(entry, InvalidRequest).members
        for member in members or []:
            if member not in self.live_config.policy.people:
                raise InvalidRequest(f"members: there is no person {member!r}; add them first")
        await self._put_entry(operator, "group", name, members)

    async def _put_entry(self, operator: str, kind: str, name: str, value: Any) -> None:
        state, config = await self.control_log.refresh_state(), self.live_config.config
        entries, other_entries = (state.people, state.groups) if kind == "person" else (state.groups, state.people)
        try:
            validate_name(name)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        is_removal = value is None and name in entries
        if not is_removal and (name in config.people or name in config.groups):
            raise Conflict(f"{name} is defined in the configuration file; change it there")
        if value is None and not is_removal:
            raise NotFound(f"there is no {kind} {name!r}")
        if value is not None and name in other_entries:
            raise Conflict(f"people and groups share one namespace, and {name} is taken; choose another")
        if value is not None and len(encode_json([entries | {name: value}, other_entries])) > MAX_DIRECTORY_BYTES:
            raise TooLarge(f"API entries are limited to {MAX_DIRECTORY_BYTES:,} bytes; use the file")
        await self._submit_change(operator, kind, name, name=name, value=value, comment="removed" if is_removal else "")

    async def _submit_change(self, operator: str, kind: Any, target: str, **fields: Any) -> bool:
        """Audit and signal the `ControlChange` of `kind` with `fields`, and return whether it took effect."""
        change = ControlChange(uuid.uuid4().hex, kind, operator, format_timestamp(time.time()), **fields)
        if len(change.comment) > MAX_COMMENT_LENGTH:
            raise InvalidRequest(f"comment: the limit is {MAX_COMMENT_LENGTH} characters")
        state = await self.control_log.refresh_state()
        if apply_change(state, change) is state:
            return False
        await self.audit.record_entry(operator, kind, target, change.comment)
        return await self.control_log.append_change(change)

"""The channels, recipients and priority that an agent may use."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ..core.config.models import AgentConfig, Config
from ..core.errors import Forbidden
from ..core.ids import RESERVED_PREFIX, SYSTEM_AGENT
from ..core.request import AddressedMessage, Request

_UNLIMITED_AGENT = AgentConfig()


@lru_cache(maxsize=1024)
def _compile_recipient_pattern(pattern: str) -> re.Pattern[str]:
    """A `*` matches within one name, so it cannot cover a second address, or a URL's real host."""
    has_path = pattern.endswith("/*")
    prefix = "[A-Za-z0-9_.+'-]*".join(map(re.escape, (pattern[:-1] if has_path else pattern).split("*")))
    return re.compile(prefix + (r"(?!.*(\.|%2e){2})[^\s\\]*" if has_path else ""), re.IGNORECASE | re.ASCII)


def list_messages(request: Request) -> Sequence[AddressedMessage]:
    """Return the steps of `request`, or the request itself if it is no saga."""
    return request.steps or (request,)


class AgentLimits:
    """The limits that `config` sets for the agent of `request`. Raises `Forbidden` if that agent is unknown."""

    def __init__(self, config: Config, request: Request) -> None:
        self.request = request
        # Notices, summaries and operators' resends have keys that no agent can use.
        self.is_internal = request.envelope_id.startswith(RESERVED_PREFIX)
        self.is_notice = self.is_internal and request.agent_id == SYSTEM_AGENT
        agent = _UNLIMITED_AGENT if self.is_notice else config.agents.get(request.agent_id)
        if not agent:
            raise Forbidden(f"there is no agent {request.agent_id!r}; add it under agents")
        self.agent = agent

    def may_use_channel(self, channel: str) -> bool:
        """Return whether the agent may send on `channel`."""
        return self.agent.channels is None or channel in self.agent.channels

    def cap_priority(self, priority: str) -> str:
        """Return `priority`, lowered to the agent's `max_priority` if it is more urgent."""
        return max(priority, self.agent.max_priority)

    def validate_addressing(self) -> None:
        """Raise `Forbidden` if the request names a channel or a recipient that the agent may not use."""
        request, patterns, steps = self.request, self.agent.recipients, self.request.steps or []
        for message in (request, *steps, *(step.compensate for step in steps if step.compensate)):
            if message.channel and not self.may_use_channel(message.channel):
                allowed = ", ".join(self.agent.channels or ["none"])
                raise Forbidden(f"channel: this agent may not use {message.channel!r}; it may use {allowed}")
            if patterns is None or self.is_internal:
                continue
            for name in filter(None, (*message.to, message.target_user)):
                if not any(_compile_recipient_pattern(pattern).fullmatch(name) for pattern in patterns):
                    raise Forbidden(
                        f"this agent may not write to {name[:200]!r}; see agents.{request.agent_id}.recipients"
                    )

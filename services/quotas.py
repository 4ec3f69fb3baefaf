"""How much an agent may send: its quota, its repeats of one content, and its repeats of one key."""

from dataclasses import dataclass

from ..core.errors import Forbidden, RateLimited
from ..core.fields import Rate
from ..core.ids import encode_canonical_json
from ..core.security.encryption import PayloadCipher
from ..routing.agent_limits import AgentLimits, list_messages
from ..stores.redis.sliding_windows import SlidingWindows

# The fields that a looping agent may vary while it sends the same content to the same recipients.
_NON_CONTENT_FIELDS = ("envelope_id", "task_id", "sequence", "priority", "send_at", "expires_at", "ordered")


@dataclass
class AgentQuotas:
    """Every method counts the request of `limits` at the time `at`."""

    windows: SlidingWindows
    cipher: PayloadCipher

    async def consume_quota(self, limits: AgentLimits, at: float) -> None:
        """Count the request against `quota`, once for each key. Raises `RateLimited`."""
        request, quota = limits.request, limits.agent.quota
        if not quota or limits.is_internal:
            return
        cost = sum(len(message.to) or 1 for message in list_messages(request))
        if rate := await self.windows.consume(f"quota {request.agent_id}", quota, request.envelope_id, at, cost):
            raise RateLimited(f"this agent has used its quota of {_format_rate(rate)}; send it later, under a new key")

    async def suppress_repeated_content(self, limits: AgentLimits, at: float) -> None:
        """Raise `Forbidden` if another key had the same content within `suppress_repeats`."""
        request, period_seconds = limits.request, limits.agent.suppress_repeats
        if not period_seconds or limits.is_internal:
            return
        content = {name: value for name, value in request.to_stored_dict().items() if name not in _NON_CONTENT_FIELDS}
        window_name = f"content {self.cipher.compute_fingerprint(encode_canonical_json(content))}"
        if await self.windows.consume(window_name, [Rate(1, period_seconds)], request.envelope_id, at):
            raise Forbidden(f"suppressed: the same content was sent under another key within {period_seconds:g} s")

    async def count_submission(self, limits: AgentLimits, at: float) -> None:
        """Count one submission of the request's key against `key_repeats`. Raises `RateLimited`."""
        window_name = f"key {limits.request.agent_id} {limits.request.envelope_id}"
        if rate := await self.windows.consume_repeat(window_name, limits.agent.key_repeats, at):
            raise RateLimited(f"this key was repeated more than {_format_rate(rate)}; ask for its status instead")


def _format_rate(rate: Rate) -> str:
    return f"{rate.count:g} in {rate.period_seconds:g} s"

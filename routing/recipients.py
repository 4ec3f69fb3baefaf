"""Turns a route and a message's addressing into one fallback chain for each channel and recipient."""

from dataclasses import dataclass

from msgspec.structs import replace

from ..core.plan import DeliveryTarget, RecipientPlan
from ..core.request import AddressedMessage
from .agent_limits import AgentLimits
from .channel_selection import NoRoute, Route
from .policy import Policy
from .targets import build_target, build_user_target


@dataclass(eq=False)
class RecipientResolver:
    """Resolves the recipients of the request of `limits`. `notes` collects which targets it excludes, and why."""

    policy: Policy
    limits: AgentLimits
    online_users: set[tuple[str, str]]

    def __post_init__(self) -> None:
        self.notes: list[str] = []

    def resolve_recipients(self, message: AddressedMessage, route: Route, part: str) -> list[RecipientPlan]:
        """Return a plan for each copy of `message`, with delivery ID parts under `part`. Raises `NoRoute` if none."""
        target_user, note_count = message.target_user or self.limits.request.target_user, len(self.notes)
        chains: dict[str, list[DeliveryTarget]] = {}
        for channel in route.channels or [""]:
            if target_user and not message.to:
                new_chains = [
                    self._build_user_chain(user, channel, route) for user in self.policy.expand_group(target_user)
                ]
            else:
                new_chains = self._build_address_chains(message.to, target_user, channel, route)
            # A room, or a system, gets one copy for a whole group.
            for chain in filter(None, new_chains):
                chains.setdefault(_build_destination_key(chain), chain)
        if not chains:
            raise NoRoute("; ".join(dict.fromkeys(self.notes[note_count:])))
        return [RecipientPlan(f"{part}/{key}" if len(chains) > 1 else part, targets) for key, targets in chains.items()]

    def _build_user_chain(self, user: str, channel: str, route: Route) -> list[DeliveryTarget]:
        def build_for_user(channel_name: str, reason: str) -> DeliveryTarget:
            return build_user_target(self.policy, user, channel_name, reason)

        person = self.policy.people.get(user)
        preferred = [build_for_user(name, f"{user} prefers it") for name in person.prefer] if person else []
        routed, reason = build_for_user(channel, route.reason), route.reason
        is_online = (route.online_channel, user) in self.online_users
        if route.online_channel:
            routed.reason = reason = f"{reason}; {user} is {'online' if is_online else 'offline'}"
        routed.digest_window_seconds = window_seconds = route.digest_window_seconds
        fallbacks = (
            replace(build_for_user(item.channel, "fallback"), start_after_seconds=item.after)
            for item in route.fallbacks
        )
        targets = [routed, *fallbacks]
        if route.is_default and preferred:
            preferred[0].reason += route.router_note
            targets = preferred
        elif len(route.channels) == 1 and not route.is_explicit and (routed.error or self._find_opt_out(routed)):
            targets[1:1] = [
                replace(target, reason=f"{reason}; {target.reason}", digest_window_seconds=window_seconds)
                for target in preferred
            ]
        if route.canary_channel:
            targets.insert(0, build_for_user(route.canary_channel, f"{reason}; canary"))
        if route.online_channel and is_online:
            targets.insert(0, build_for_user(route.online_channel, reason))
        return self._filter_usable(targets)

    def _build_address_chains(
        self, to: list[str], user: str | None, name: str, route: Route
    ) -> list[list[DeliveryTarget]]:
        policy, is_trusted = self.policy, self.limits.is_notice
        if not self._have_same_type(name, route.channels[0] if route.channels else ""):
            to = []
        channel = policy.channels.get(name)
        default_addresses = channel.settings.to if channel and not to and len(channel.settings.to) > 1 else []
        allowed = [
            address for address in to if not self._exclude_target(build_target(policy, name, [address], is_trusted, ""))
        ]
        if to and not allowed:
            return []
        all_addresses = allowed or default_addresses
        is_one_delivery = len(all_addresses) <= 1 or not channel or channel.many_recipients
        chains = []
        for addresses in [all_addresses] if is_one_delivery else [[address] for address in all_addresses]:
            targets = [build_target(policy, name, addresses, is_trusted or bool(default_addresses), route.reason)]
            targets[0].digest_window_seconds = route.digest_window_seconds
            requested = [] if default_addresses else addresses
            for fallback in route.fallbacks:
                target = self._map_to_channel(name, requested, user, fallback.channel)
                targets.append(replace(target, start_after_seconds=fallback.after))
            # With another type of address, a canary would reach someone else.
            canary = route.canary_channel and self._map_to_channel(name, requested, user, route.canary_channel)
            if canary and (canary.to or not requested):
                targets.insert(0, replace(canary, reason=f"{route.reason}; canary"))
            chains.append(self._filter_usable(targets))
        return chains

    def _map_to_channel(self, channel: str, to: list[str], user: str | None, other_channel: str) -> DeliveryTarget:
        """Return the same recipient on `other_channel` if that is known, or else that channel's default recipient."""
        user = user or (self.policy.find_address_owner(channel, to[0]) if len(to) == 1 else None)
        portable_addresses = to if self._have_same_type(channel, other_channel) else []
        user_target = build_user_target(self.policy, user, other_channel, "fallback") if user else None
        if user_target and (user_target.to or not portable_addresses):
            return user_target
        return build_target(self.policy, other_channel, portable_addresses, False, "fallback")

    def _have_same_type(self, channel: str, other_channel: str) -> bool:
        """Return whether an address on one channel means the same on the other."""
        settings = self.policy.config.channels
        return settings.get(channel, {}).get("type") == settings.get(other_channel, {}).get("type")

    def _filter_usable(self, targets: list[DeliveryTarget]) -> list[DeliveryTarget]:
        """If every allowed target has an error, keep the first, so that the request ends dead with that error."""
        targets = [target for target in targets if not self._exclude_target(target)]
        if len(targets) > 1 and (usable := [target for target in targets if not target.error]):
            self.notes += [f"{target.channel} is left out: {target.error}" for target in targets if target.error]
            return usable
        return targets[:1]

    def _exclude_target(self, target: DeliveryTarget) -> bool:
        """Return whether the agent's limits or an opt-out forbid `target`, and add a note if so."""
        note = self._find_opt_out(target)
        if target.channel and not self.limits.may_use_channel(target.channel):
            note = f"this agent may not use the channel {target.channel}"
        self.notes += [note] if note else []
        return bool(note)

    def _find_opt_out(self, target: DeliveryTarget) -> str | None:
        policy, intent = self.policy, self.limits.request.intent
        name = target.user or (policy.find_address_owner(target.channel, target.to[0]) if len(target.to) == 1 else None)
        if not (person := policy.people.get(name or "")) or self.limits.is_notice:
            return None
        if target.channel in person.opt_out.channels:
            return f"{name} has opted out of {target.channel}"
        return f"{name} has opted out of {intent} messages" if intent in person.opt_out.intents else None


def _build_destination_key(chain: list[DeliveryTarget]) -> str:
    """Identify where `chain` leads. Chains that share a room still differ if they fall back to different people."""
    return " ".join(f"{target.channel}:{target.user if target.error else ','.join(target.to)}" for target in chain)

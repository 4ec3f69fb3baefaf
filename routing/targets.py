"""Builds a `DeliveryTarget` from a channel's name and a recipient. One that cannot work has its `error` set."""

from ..core.fields import suggest_name
from ..core.plan import DeliveryTarget, RerouteInput
from .policy import Policy

CAPABILITIES = ("status", "recall", "show_outcome")


def build_target(policy: Policy, channel_name: str | None, to: list[str], trusted: bool, reason: str) -> DeliveryTarget:
    """Return the target for the addresses `to`, which are `trusted` unless an agent supplied them."""
    target = DeliveryTarget(channel_name or "", to, trusted, reason)
    if not channel_name:
        target.error = "no rule matches and there is no default_channel; name a channel, or add either"
    elif not (channel := policy.channels.get(channel_name)):
        target.error = f"there is no channel {channel_name!r}; {suggest_name(channel_name, policy.channels)}"
    else:
        settings = channel.settings
        target.retry_delays_seconds, target.timeout_seconds = settings.retry, settings.timeout
        target.dedup_window_seconds, target.safe_compensation = settings.dedup_window, settings.safe_compensation
        target.for_people, target.capabilities = channel.for_people, [*filter(channel.can, CAPABILITIES)]
        target.poll_interval_seconds = settings.poll_every if channel.polls_for_verdict else None
    return target


def build_user_target(policy: Policy, user: str, channel_name: str | None, reason: str) -> DeliveryTarget:
    """Return the target for `user`. A channel for people needs their address; for a system, `user` is only a label."""
    person, channel = policy.people.get(user), policy.channels.get(channel_name or "")
    address = person.addresses.get(channel_name or "") if person else None
    if not address and channel and channel.settings.type == "websocket":
        address = user  # a browser's user needs no directory entry
    target = build_target(policy, channel_name, [address] if address else [], True, reason)
    target.user = user
    if not address and channel and channel.for_people and not channel.is_group_channel:
        target.error = f"{user} has no address on {channel_name}; add one under people.{user}.addresses, or give `to`"
    return target


def find_link_address(policy: Policy, name: str, channel_name: str) -> str | None:
    """Return the configured address of the person `name` on a channel, if a personal link may be sent to it."""
    person, channel = policy.config.people.get(name), policy.channels.get(channel_name)
    if not person or not channel or not channel.carries_links:
        return None
    address = person.addresses.get(channel_name)
    return None if not address or channel.is_shared(address) else address


def build_approver_target(policy: Policy, name: str, channel_name: str | None, reason: str) -> DeliveryTarget:
    """Return the target for the approver `name`: on `channel_name` if possible, or at their first private address."""
    person = policy.config.people.get(name)
    for candidate in (channel_name or "", *([*person.prefer, *person.addresses] if person else ())):
        if address := find_link_address(policy, name, candidate):
            return build_target(
                policy, candidate, [address], True, reason if candidate == channel_name else f"{name}'s own channel"
            )
    error = f"{name} has no private address for a link; add one under people.{name}.addresses"
    return DeliveryTarget(channel_name or "", reason=reason, error=error)


def rebuild_target(policy: Policy, reroute: RerouteInput) -> DeliveryTarget:
    """Return the target for a replay: `reroute.target` under the current `policy`, with the operator's corrections."""
    previous = reroute.target
    channel_name = reroute.channel or previous.channel or policy.config.default_channel
    if reroute.person:
        return build_approver_target(policy, reroute.person, channel_name, "replay")
    if reroute.to:
        return build_target(policy, channel_name, reroute.to, True, "replay")
    if previous.user:
        return build_user_target(policy, previous.user, channel_name, "replay")
    # A configured address belongs to its channel, and is meaningless on another.
    keeps_address = channel_name == previous.channel or not previous.trusted_to
    return build_target(policy, channel_name, previous.to if keeps_address else [], previous.trusted_to, "replay")

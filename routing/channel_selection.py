"""Selects a message's channel: the one that it names, else a rule's, else the router's, else the default."""

from dataclasses import dataclass, field
from typing import Any

from ..core.config.rule_matching import matches_conditions
from ..core.config.rules import ApprovalRule, Fallback, Rule, hash_to_fraction
from ..core.errors import Forbidden
from ..core.request import AddressedMessage, Request
from .agent_limits import AgentLimits, list_messages
from .policy import Policy


class NoRoute(Forbidden):
    """No allowed target is left. A router's response or a user's presence can change that."""


@dataclass
class RouterResponse:
    """The `channel` and `priority` from the external router, or the `error` that prevented them."""

    channel: str | None = None
    priority: str | None = None
    error: str | None = None


@dataclass
class Route:
    """The channels for one message, before its recipients are resolved."""

    channels: list[str]  # each gets a copy; empty if none could be selected
    reason: str
    fallbacks: list[Fallback] = field(default_factory=list)
    is_explicit: bool = False  # the request named the channel, so no other may replace it
    is_default: bool = False  # a person's preferred channel takes precedence
    router_note: str = ""  # the end of `reason`, if the default applies because the router failed
    canary_channel: str | None = None  # tried before `channels`
    online_channel: str | None = None  # tried first, for a user who is connected
    digest_window_seconds: float | None = None


def _describe_rule(number: int, rule: Rule) -> str:
    """Omit the values, so that an agent cannot learn how to stay just below an approval's threshold."""
    name = f" ({rule.name})" if rule.name else ""
    return f"rule {number}{name} matches {', '.join(rule.match) or 'everything'}"


class ChannelSelector:
    """Applies `rules` to one `request`.

    Unless it `is_static`, the caller first fills in `online_users` and calls `accept_router_response`.
    """

    def __init__(self, policy: Policy, request: Request, rules: list[Rule], limits: AgentLimits) -> None:
        self._policy = policy
        self.request = request
        self._rules = rules
        self._limits = limits
        self._messages = list_messages(request)
        self._router_response: RouterResponse | None = None
        self._matched_rules = {id(message): self._match_rules(message) for message in self._messages}
        self.online_users: set[tuple[str, str]] = set()  # those of `list_presence_checks` who are connected
        self.is_static = not (self.needs_router() or self.list_presence_checks())

    @property
    def depends_only_on_rules(self) -> bool:
        """False if a router reads the request, a canary reads its key, or a digest reads its payload's size."""
        rules = (rule for matches in self._matched_rules.values() for _, rule in matches)
        return self.is_static and not any(rule.canary or rule.digest for rule in rules)

    def needs_router(self) -> bool:
        """Return whether a router is configured, and neither the request nor a rule gives some message a channel."""
        if not self._policy.config.router or self.request.channel:
            return False
        return any(not (message.channel or self._find_channel_rule(message)) for message in self._messages)

    def list_presence_checks(self) -> set[tuple[str, str]]:
        """Return the pairs of channel and user whose presence affects the route."""
        checks: set[tuple[str, str]] = set()
        for message in self._messages:
            match, user = self._find_channel_rule(message), message.target_user or self.request.target_user
            # A browser subscribes to a thread, so a request without one cannot reach it.
            if match and match[1].online and user and self.request.thread_id:
                checks.update((match[1].online, name) for name in self._policy.expand_group(user))
        return checks

    def accept_router_response(self, response: RouterResponse) -> None:
        """Use `response` for the messages that have no channel, unless its channel is unknown or not allowed."""
        if response.channel and response.channel not in self._policy.channels:
            response = RouterResponse(error=f"named {response.channel[:64]!r}, which is no channel")
        elif response.channel and not self._limits.may_use_channel(response.channel):
            response = RouterResponse(error=f"named {response.channel}, which this agent may not use")
        self._router_response = response

    def select_route(self, message: AddressedMessage) -> Route:
        """Return the route of `message`, which is the request or one of its steps."""
        if channel := message.channel or self.request.channel:
            return Route([channel], "named by the request", is_explicit=True)
        if match := self._find_channel_rule(message):
            return self._build_rule_route(*match)
        if self._router_response and self._router_response.channel:
            return Route([self._router_response.channel], "chosen by the router")
        default = self._policy.config.default_channel
        note = f", since the router {self._router_response.error}" if self._router_response else ""
        return Route([default] if default else [], f"default channel{note}", is_default=True, router_note=note)

    def select_priority(self) -> tuple[str, str] | None:
        """Return the priority that a rule or the router sets, and why. Only a rule can exceed `max_priority`."""
        for matches in self._matched_rules.values():
            for number, rule in matches:
                if rule.priority:
                    return rule.priority, _describe_rule(number, rule)
        if self._router_response and self._router_response.priority:
            return self._limits.cap_priority(self._router_response.priority), "the router sets it"
        return None

    def find_approval_rules(
        self, message: AddressedMessage, routed_values: dict[str, list[str]]
    ) -> dict[str, ApprovalRule]:
        """Return the approvals that `message` needs, by their rule's description. Every rule counts, in any position.

        A field matches by its own value, or by one of its `routed_values`.
        """
        fields = self._build_match_fields(message)
        for name, values in routed_values.items():
            own_values = fields[name] if isinstance(fields[name], list) else [fields[name]]
            fields[name] = [value for value in (*own_values, *values) if value]
        return {
            _describe_rule(number, rule): rule.approval
            for number, rule in enumerate(self._rules, 1)
            if rule.approval and matches_conditions(rule.match, fields, match_if_undecidable=True)
        }

    def _build_match_fields(self, message: AddressedMessage) -> dict[str, Any]:
        """Return the request's fields, overridden by those of `message` if that is a saga's step."""
        fields = self.request.__dict__ | {name: value for name, value in message if value}
        fields["to"], fields["payload"] = message.to, message.payload
        fields["expect"] = fields["expect"] and fields["expect"].dict()
        fields["steps"] = fields["steps"] and [step.__dict__ for step in fields["steps"]]
        return fields

    def _match_rules(self, message: AddressedMessage) -> list[tuple[int, Rule]]:
        """Return the matching rules with their numbers, up to the first that names a channel."""
        matches, fields = [], self._build_match_fields(message) if self._rules else {}
        for number, rule in enumerate(self._rules, 1):
            if matches_conditions(rule.match, fields):
                matches.append((number, rule))
                if rule.channel:
                    break
        return matches

    def _find_channel_rule(self, message: AddressedMessage) -> tuple[int, Rule] | None:
        matches, is_explicit = self._matched_rules[id(message)], message.channel or self.request.channel
        return matches[-1] if matches and matches[-1][1].channel and not is_explicit else None

    def _build_rule_route(self, number: int, rule: Rule) -> Route:
        route = Route(rule.channels, _describe_rule(number, rule), rule.fallback, online_channel=rule.online)
        route.digest_window_seconds, request = rule.digest, self.request
        if canary := rule.canary:
            conversation = canary.channel, request.agent_id, request.thread_id or request.envelope_id
            if hash_to_fraction(conversation) < canary.traffic_ratio:
                route.canary_channel = canary.channel
        return route

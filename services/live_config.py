"""The configuration in force, with the objects that are built from it and that a reload replaces."""

import asyncio
from collections.abc import Iterable
from typing import Any

from ..channels.base import Channel, ChannelServices, EventSink
from ..channels.registry import load_channel_class, parse_channel_settings
from ..channels.transport import HttpClient
from ..core.attempts import ATTEMPT_OVERHEAD_SECONDS
from ..core.channel_settings import get_secret_values
from ..core.config.models import Config
from ..core.errors import ConfigError
from ..core.security.tokens import TokenCodec
from ..routing.policy import Policy
from ..stores.redis.connection import RedisConnection
from ..stores.temporal.control_log import ControlLog
from .external_router import ExternalRouter
from .task_supervisor import TaskSupervisor


class LiveConfig:
    """Holds `config`, `channels`, `http`, `router` and `tokens`. Read them at each use: a reload replaces them."""

    _policy: Policy

    def __init__(
        self, config: Config, control_log: ControlLog, redis: RedisConnection, events: EventSink, tasks: TaskSupervisor
    ) -> None:
        self._control_log = control_log
        self._tasks = tasks
        self.config = config
        self.http = HttpClient(config.allowed_networks)
        self.router: ExternalRouter | None = None
        self.channels: dict[str, Channel[Any]] = {}
        self._channel_services = ChannelServices(config, self.http, redis, events)
        self.apply_config(config)

    @property
    def policy(self) -> Policy:
        """The policy for routing, with the operators' changes that this process has seen so far."""
        if self._policy.state is not self._control_log.state:
            self._policy = Policy(self.config, self._control_log.state, self.channels)
        return self._policy

    async def load_policy(self) -> Policy:
        """Return `policy`, after reading the operators' changes if that has not happened yet. Raises `Unavailable`."""
        await self._control_log.ensure_loaded()
        return self.policy

    def apply_config(self, config: Config) -> None:
        """Put all of `config` in force, or raise `ConfigError` and change nothing. Unchanged channels are kept."""
        old, services, router = self.config, self._channel_services, self.router
        if sections := old.list_sections_requiring_restart(config):
            raise ConfigError(f"{', '.join(sections)}: cannot change while running; restart to apply this file")
        if config.router != (router and router.config):
            router = ExternalRouter(config.router) if config.router else None
        keeps_services = (config.public_url, config.allowed_networks) == (old.public_url, old.allowed_networks)
        if not keeps_services:
            services = ChannelServices(config, HttpClient(config.allowed_networks), services.redis, services.threads)
        unchanged = {
            name: channel
            for name, channel in self.channels.items()
            if keeps_services and config.channels.get(name) == old.channels[name]
        }
        channels = {
            name: unchanged.get(name) or load_channel_class(settings.type)(name, settings, services)
            for name, settings in parse_channel_settings(config).items()
        }
        if retired := [channel for name, channel in self.channels.items() if name not in unchanged]:
            self._tasks.start_task(_close_after_attempts(retired, None if keeps_services else self.http))
        self.config = services.config = config
        self._channel_services, self.http, self.router, self.channels = services, services.http, router, channels
        self.tokens = TokenCodec(get_secret_values(config.link_keys))
        self._policy = Policy(config, self._control_log.state, channels)

    async def close(self) -> None:
        """Close the channels and the HTTP client."""
        await _close_channels(self.channels.values(), self.http)


async def _close_after_attempts(channels: list[Channel[Any]], http: HttpClient | None) -> None:
    """Let the attempts in flight finish with the settings that they started with."""
    try:
        await asyncio.sleep(max(channel.settings.timeout for channel in channels) + ATTEMPT_OVERHEAD_SECONDS)
    finally:
        await _close_channels(channels, http)


async def _close_channels(channels: Iterable[Channel[Any]], http: HttpClient | None) -> None:
    for channel in channels:
        await channel.close()
    if http:
        await http.close()

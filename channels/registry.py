"""Looks up built-in and third-party channel types by name, and builds the configured channels."""

import pkgutil
from importlib.metadata import entry_points
from typing import Any, cast

from ..core.channel_settings import ChannelSettings, find_secrets
from ..core.config.models import Config
from ..core.errors import ConfigError
from ..core.fields import suggest_name
from ..core.security.redaction import register_secrets
from .base import Channel, ChannelServices

ENTRY_POINT_GROUP = "agent_reach.channels"

# Class paths under `providers`, by channel type. Only the configured types are imported.
_BUILT_IN_CLASSES = {
    "agent": "agent:AgentChannel",
    "apprise": "apprise:AppriseChannel",
    "capture": "capture:CaptureChannel",
    "dingtalk": "dingtalk:DingtalkChannel",
    "email": "email.channel:EmailChannel",
    "feishu": "feishu.channel:FeishuChannel",
    "http": "http.channel:HttpChannel",
    "kafka": "kafka:KafkaChannel",
    "slack": "slack:SlackChannel",
    "telegram": "telegram:TelegramChannel",
    "twilio_sms": "twilio.sms:TwilioSmsChannel",
    "twilio_voice": "twilio.voice:TwilioVoiceChannel",
    "webhook": "webhook:WebhookChannel",
    "websocket": "websocket:WebsocketChannel",
    "wecom_app": "wecom.app:WecomAppChannel",
    "wecom_robot": "wecom.robot:WecomRobotChannel",
}


def load_channel_class(type_name: object, field_path: str = "type") -> type[Channel[Any]]:
    """Import the class for `type_name`. Raises `ConfigError` at `field_path` if it is unknown or not installed."""
    if class_path := _BUILT_IN_CLASSES.get(str(type_name)):
        try:
            return cast(type[Channel[Any]], pkgutil.resolve_name(f"{__package__}.providers.{class_path}"))
        except ModuleNotFoundError as error:
            raise ConfigError(f"{field_path}: needs {error.name}; install agent-reach's [{type_name}] extra") from None
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if not isinstance(type_name, str) or type_name not in plugins.names:
        reason = "is required" if type_name is None else f"there is no channel type {type_name!r}"
        raise ConfigError(f"{field_path}: {reason}; {suggest_name(type_name, {*_BUILT_IN_CLASSES, *plugins.names})}")
    return cast(type[Channel[Any]], plugins[type_name].load())


def parse_channel_settings(config: Config) -> dict[str, ChannelSettings]:
    """Return the validated settings by channel name, and register their secrets. Raises `ConfigError`."""
    settings = {}
    for name, raw_settings in config.channels.items():
        channel_class = load_channel_class(raw_settings.get("type"), f"channels.{name}.type")
        settings[name] = channel_class.Settings.parse(raw_settings, ConfigError, f"channels.{name}")
    register_secrets(find_secrets(settings))
    return settings


def build_channels(services: ChannelServices) -> dict[str, Channel[Any]]:
    """Return an instance of each channel in `services.config`, by name. Raises `ConfigError`."""
    return {
        name: load_channel_class(settings.type)(name, settings, services)
        for name, settings in parse_channel_settings(services.config).items()
    }

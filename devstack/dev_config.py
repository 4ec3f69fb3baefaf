"""Chooses the addresses for `agent-reach dev`, and completes a partial configuration with defaults."""

import re
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from ..channels.registry import parse_channel_settings
from ..core.config_file import parse_config, read_sections
from ..core.errors import ConfigError
from .config_template import render_initial_config
from .data_directory import DataDirectory, write_private_file
from .ports import LOOPBACK, find_free_port, is_port_free
from .process import StartError

DEFAULT_GATEWAY_PORT, DEFAULT_TEMPORAL_PORT, DEFAULT_REDIS_PORT = 8080, 7233, 6379
_EXTERNAL_SERVERS_HINT = "for external servers, run `agent-reach worker` and `agent-reach gateway`"


class Endpoint(NamedTuple):
    """A TCP address on loopback."""

    host: str
    port: int


class DevAddresses(NamedTuple):
    """Where the stack listens. These stay fixed until `dev` exits, even if the configuration changes."""

    gateway_port: int
    temporal: Endpoint
    redis: Endpoint
    ui_port: int
    namespace: str

    @property
    def gateway_url(self) -> str:
        """The gateway's base URL."""
        return f"http://{LOOPBACK}:{self.gateway_port}"


def ensure_default_config(directory: DataDirectory, port: int | None) -> Path:
    """Write the configuration of `directory` if it is missing, and return its path.

    Other commands find the gateway by its `public_url`, so a loopback URL there is updated to `port`.
    """
    path = directory.default_config_path
    public_url_line = f"public_url: http://{LOOPBACK}:{port or DEFAULT_GATEWAY_PORT}"
    if not path.exists():
        # An explicit port suggests several concurrent stacks, which must not race for Temporal's default port.
        temporal_port = find_free_port() if port else _choose_port(DEFAULT_TEMPORAL_PORT)
        servers_yaml = f'temporal: {{address: "{LOOPBACK}:{temporal_port}"}}\n'
        servers_yaml += f'redis: {{url: "redis://{LOOPBACK}:{find_free_port()}/0"}}\n{public_url_line}'
        write_private_file(path, render_initial_config(directory.load_keys(), servers_yaml))
    elif port:
        pattern = rf"^public_url: http://{re.escape(LOOPBACK)}:\d+\b"
        write_private_file(path, re.sub(pattern, public_url_line, path.read_text("utf-8"), flags=re.MULTILINE))
    return path


def choose_addresses(config_path: Path, directory: DataDirectory, port: int | None) -> DevAddresses:
    """Return the addresses that `config_path` and `port` specify. The others get their default port or a free one.

    Raises `ConfigError` for a server that `dev` cannot run, and `StartError` if a required port is in use.
    """
    sections = read_sections(config_path)
    config = parse_config(_apply_defaults(sections, directory))
    parse_channel_settings(config)
    if config.temporal.tls:
        raise ConfigError(f"temporal.tls: `dev` runs Temporal without TLS; {_EXTERNAL_SERVERS_HINT}")
    redis_url = urlsplit(config.redis.url.get_secret_value())
    if config.redis.cluster or redis_url.scheme != "redis" or redis_url.password:
        raise ConfigError(f"redis: `dev` runs one Redis node without TLS or a password; {_EXTERNAL_SERVERS_HINT}")

    gateway = Endpoint(LOOPBACK, port or _get_loopback_port(config.public_url) or DEFAULT_GATEWAY_PORT)
    required = [(gateway, "the gateway", "pass another --port")]
    if _get_section(sections, "temporal").get("address"):
        temporal = _parse_endpoint(urlsplit(f"//{config.temporal.address}"), DEFAULT_TEMPORAL_PORT, "temporal.address")
        required.append((temporal, "Temporal", f"change temporal.address in {config_path}"))
    else:
        temporal = Endpoint(LOOPBACK, _choose_port(DEFAULT_TEMPORAL_PORT, gateway.port))
    if _get_section(sections, "redis").get("url"):
        redis = _parse_endpoint(redis_url, DEFAULT_REDIS_PORT, "redis.url")
        required.append((redis, "Redis", f"change redis.url in {config_path}"))
    else:
        redis = Endpoint(LOOPBACK, _choose_port(DEFAULT_REDIS_PORT, gateway.port, temporal.port))
    for index, (endpoint, server_name, hint) in enumerate(required):
        if not is_port_free(endpoint.port, endpoint.host) or endpoint in [other[0] for other in required[:index]]:
            raise StartError(f"port {endpoint.port}, required for {server_name}, is in use; free it, or {hint}")

    preferred_ui_port = _get_loopback_port(config.temporal.ui_url or "") or temporal.port + 1000
    ui_port = _choose_port(preferred_ui_port, gateway.port, temporal.port, redis.port)
    return DevAddresses(gateway.port, temporal, redis, ui_port, config.temporal.namespace)


def build_effective_sections(config_path: Path, directory: DataDirectory, addresses: DevAddresses) -> dict[str, Any]:
    """Return the sections of `config_path` with defaults and `addresses` applied, and variables left unexpanded.

    Raises `ConfigError`.
    """
    sections = _apply_defaults(read_sections(config_path), directory)
    config = parse_config(sections)
    sections["temporal"] = _get_section(sections, "temporal") | {
        "address": f"{addresses.temporal.host}:{addresses.temporal.port}",
        "namespace": addresses.namespace,
        "ui_url": f"http://{LOOPBACK}:{addresses.ui_port}",
    }
    database_path = urlsplit(config.redis.url.get_secret_value()).path
    sections["redis"] = {"url": f"redis://{addresses.redis.host}:{addresses.redis.port}{database_path}"}
    # The URL of a tunnel or a proxy is kept. A loopback URL must follow --port, or links would be broken.
    if _get_loopback_port(config.public_url) not in (None, addresses.gateway_port):
        sections["public_url"] = addresses.gateway_url
    return sections


def _apply_defaults(user_sections: dict[str, Any], directory: DataDirectory) -> dict[str, Any]:
    keys = directory.load_keys()
    sections = {name: section for name, section in user_sections.items() if section is not None}
    payload_keys = sections.setdefault("payload_keys", [keys.payload])
    sections.setdefault("link_keys", [keys.link])
    sections.setdefault("agents", {"my-agent": {"key": keys.agent}})
    sections.setdefault("people", {"me": {"operator_key": keys.operator}})
    if "channels" not in sections:
        sections["channels"] = {"inbox": {"type": "capture"}}
        sections.setdefault("default_channel", "inbox")
    # Data that an earlier run encrypted with the generated key must stay readable.
    if isinstance(payload_keys, list) and payload_keys and keys.payload not in payload_keys:
        sections["payload_keys"] = [*payload_keys, keys.payload]
    for channel in _get_section(sections, "channels").values():
        if isinstance(channel, dict) and channel.get("type") == "capture" and not channel.get("path"):
            channel["path"] = str(directory.inbox_path)
    return sections


def _get_section(sections: dict[str, Any], name: str) -> dict[str, Any]:
    section = sections.get(name)
    return section if isinstance(section, dict) else {}


def _choose_port(preferred: int, *reserved: int) -> int:
    return (
        preferred if preferred < 2**16 and preferred not in reserved and is_port_free(preferred) else find_free_port()
    )


def _get_loopback_port(url: str) -> int | None:
    parts = urlsplit(url)
    is_loopback = parts.scheme == "http" and parts.hostname in (LOOPBACK, "localhost") and not parts.path.strip("/")
    return parts.port if is_loopback else None


def _parse_endpoint(parts: SplitResult, default_port: int, field_name: str) -> Endpoint:
    with suppress(ValueError):
        host = IPv4Address(LOOPBACK if parts.hostname == "localhost" else parts.hostname)
        if host.is_loopback:
            return Endpoint(str(host), parts.port or default_port)
    raise ConfigError(
        f"{field_name}: expected a loopback address, as in {LOOPBACK}:{default_port}; {_EXTERNAL_SERVERS_HINT}"
    )

"""Connects to Temporal."""

from pathlib import Path

from temporalio.client import Client
from temporalio.service import RetryConfig, TLSConfig

from ...core.channel_settings import get_secret_values
from ...core.config.models import ClientConfig, TlsConfig
from ...core.errors import ConfigError
from ...core.security.encryption import PayloadCipher
from .calls import guard_temporal_call
from .codec import create_data_converter

# A caller learns quickly that Temporal is unavailable, and retries with the same key.
_CLIENT_RETRY_CONFIG = RetryConfig(initial_interval_millis=50, max_elapsed_time_millis=1000, max_retries=5)


def create_payload_cipher(config: ClientConfig) -> PayloadCipher:
    """Return the cipher for `config.payload_keys`."""
    return PayloadCipher(get_secret_values(config.payload_keys))


def _load_tls_config(tls: TlsConfig) -> TLSConfig:
    try:
        ca, cert, key = (Path(path).read_bytes() if path else None for path in (tls.ca, tls.cert, tls.key))
    except OSError as error:
        raise ConfigError(f"temporal.tls: cannot read {error.filename}: {error.strerror}") from None
    return TLSConfig(server_root_ca_cert=ca, domain=tls.server_name, client_cert=cert, client_private_key=key)


async def connect_to_temporal(config: ClientConfig, for_worker: bool = False) -> Client:
    """Return a client that encrypts payloads. Raises `ConfigError` if a TLS file cannot be read.

    With `for_worker` it connects now, or raises `Unavailable`. Otherwise it connects on first use, so that a
    process can start while Temporal is down.
    """
    temporal = config.temporal
    async with guard_temporal_call("Temporal"):
        return await Client.connect(
            temporal.address,
            namespace=temporal.namespace,
            data_converter=create_data_converter(create_payload_cipher(config)),
            tls=_load_tls_config(temporal.tls) if temporal.tls else False,
            retry_config=None if for_worker else _CLIENT_RETRY_CONFIG,
            lazy=not for_worker,
        )

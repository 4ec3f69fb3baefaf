"""Reloads the configuration file when it changes. An invalid version is rejected, and the previous one stays."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tenacity import retry, retry_if_exception_type, wait_fixed

from ..channels.registry import parse_channel_settings
from ..core.channel_settings import find_secrets
from ..core.config.models import Config
from ..core.config_file import load_config
from ..core.errors import ConfigError, Unavailable
from ..core.observability.logs import log_event, log_exception, log_warning
from ..core.security.encryption import PayloadCipher
from .audit import AuditLog
from .live_config import LiveConfig
from .task_supervisor import TaskSupervisor

POLL_INTERVAL_SECONDS = 0.3
AUDIT_RETRY_SECONDS = 2.0


def _read_file_version(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        stat = path.stat()
        return stat.st_mtime_ns, stat.st_size, stat.st_ino
    return None


@dataclass
class ConfigReloader:
    """Applies changes of the file to `live_config`, and records them in the audit log."""

    live_config: LiveConfig
    audit: AuditLog
    cipher: PayloadCipher
    tasks: TaskSupervisor

    async def watch_config_file(self, path: Path) -> None:
        """Poll `path` until cancelled, and reload each new version."""
        # Starting with no loaded version catches a change that was made since the process read the file.
        loaded_version, version = None, _read_file_version(path)
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            previous_version, version = version, _read_file_version(path)
            # The version must be stable for one interval, because half a file can be valid and mean something else.
            if version and version == previous_version != loaded_version:
                loaded_version = version
                try:
                    await self._reload_config(path, modified_ns=version[0])
                except Exception:
                    log_exception("config_refused", file=str(path))

    async def audit_keys(self, config: Config) -> None:
        """Record the fingerprints of the keys in `config`, once for each set of keys, after a reload or a restart."""
        holders: dict[str, object] = {"payload_keys": config.payload_keys, "link_keys": config.link_keys}
        holders |= {f"agents.{name}": agent for name, agent in config.agents.items()}
        holders |= {f"people.{name}": person for name, person in config.people.items()}
        holders |= {f"channels.{name}": settings for name, settings in parse_channel_settings(config).items()}
        fingerprints = [
            f"{name} {' '.join(self.cipher.compute_fingerprint(secret.encode())[:8] for secret in secrets)}"
            for name, holder in holders.items()
            if (secrets := list(find_secrets(holder)))
        ]
        await self._record_audit_entry("keys", "configuration", "; ".join(fingerprints), fingerprints)

    async def _reload_config(self, path: Path, modified_ns: int) -> None:
        try:
            old, new = self.live_config.config, await asyncio.to_thread(load_config, path)
            if not (changed_sections := [name for name, section in new if section != getattr(old, name)]):
                return
            self.live_config.apply_config(new)
        except ConfigError as error:
            action, detail = "reload_refused", str(error)
            log_warning("config_refused", file=str(path), error=detail)
        else:
            action, detail = "reload", f"changed: {', '.join(changed_sections)}"
            log_event("config_reloaded", file=str(path), sections=changed_sections)
            self.tasks.start_task(self.audit_keys(new))
        # In the background, because neither revoking a key nor the next reload may wait for Temporal.
        self.tasks.start_task(self._record_audit_entry(action, path.name, detail, modified_ns))

    @retry(retry=retry_if_exception_type(Unavailable), wait=wait_fixed(AUDIT_RETRY_SECONDS))
    async def _record_audit_entry(self, action: str, target: str, detail: str, dedup_key: object) -> None:
        await self.audit.record_entry("file", action, target, detail, dedup_key=dedup_key)

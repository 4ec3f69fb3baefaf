"""The `capture` channel, a local inbox for development."""

import asyncio
import fcntl
import json
import os
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from ...core.channel_settings import ChannelSettings
from ...core.delivery import Delivery, Kind, Outcome
from ...text.message import MessageFault, read_message
from ..base import Channel


class CaptureSettings(ChannelSettings):
    """The common settings, and the `path` of the inbox file."""

    path: Path = Path(".agent-reach/inbox.jsonl")


class CaptureChannel(Channel[CaptureSettings]):
    """Writes each message to a file, as one line of JSON."""

    Settings = CaptureSettings

    async def send(self, delivery: Delivery) -> Outcome:
        """Append `delivery` to the file. Returns `Kind.RETRY` if the file cannot be opened."""
        try:
            message = read_message(delivery)
        except MessageFault as error:
            return Outcome(Kind.REFUSED, "bad_message", str(error))
        record = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "channel": self.name,
            "delivery_id": delivery.id,
            **asdict(delivery.envelope),
            "to": delivery.to or self.settings.to,
            "title": message.title if message.shows_title else "",
            "text": message.plain(),
            "payload": delivery.payload,
            "prompt": delivery.prompt and asdict(delivery.prompt),
            "reply_url": delivery.reply_url,
            "compensates": delivery.compensates,
        }
        if error_message := await asyncio.to_thread(self._append_line, json.dumps(record, ensure_ascii=False) + "\n"):
            return Outcome(Kind.RETRY, "cannot_write", error_message)
        return Outcome(Kind.SENT, receipt=delivery.id)

    async def available(self) -> str | None:
        """Create the file if it is missing. Return the error message if it cannot be opened for writing."""
        return await asyncio.to_thread(self._append_line, "")

    def _append_line(self, line: str) -> str | None:
        """Return the error message if the file cannot be opened. A later error is raised: its outcome is unknown."""
        path = self.settings.path
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Owner-only, because the file contains payloads and approval links in plain text.
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            return f"cannot write {path}: {error.strerror}"
        with open(descriptor, "a", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(line)
        return None

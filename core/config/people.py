"""A person's addresses and contact preferences."""

import re
from dataclasses import dataclass
from datetime import datetime, time
from zoneinfo import ZoneInfo

from pydantic import Field, validator

from ..fields import ParsedField, StrictModel, StringList
from ..request import MAX_RECIPIENTS
from ..validation import DAY_SECONDS, MINUTE_SECONDS

_TIME_RANGE_PATTERN = re.compile(r"([01]?\d|2[0-3]):([0-5]\d) *- *([01]?\d|2[0-3]):([0-5]\d)")


@dataclass(frozen=True)
class TimeRange(ParsedField):
    """A daily range of local time, which may cross midnight."""

    start: time
    end: time

    @classmethod
    def parse(cls, value: object) -> "TimeRange":
        """Return the range that `value` gives as `HH:MM-HH:MM`. Raises `ValueError`."""
        if not (match := _TIME_RANGE_PATTERN.fullmatch(str(value).strip())):
            raise ValueError(f"{value!r} is not a time range; write it as 22:00-07:30")
        start, end = time(int(match[1]), int(match[2])), time(int(match[3]), int(match[4]))
        if start == end:
            raise ValueError("the start and the end must differ")
        return cls(start, end)

    def __contains__(self, time_of_day: time) -> bool:
        if self.start < self.end:
            return self.start <= time_of_day < self.end
        return time_of_day >= self.start or time_of_day < self.end


class OptOut(StrictModel):
    """The channels and intents for which a person wants no messages."""

    channels: StringList = []
    intents: StringList = []


class Contact(StrictModel):
    """A person's addresses, by channel, and preferences."""

    addresses: dict[str, str] = {}
    prefer: StringList = []  # channel names, most preferred first
    timezone: str = "UTC"
    quiet_hours: TimeRange | None = None
    opt_out: OptOut = OptOut()

    @validator("timezone")
    def _validate_timezone(cls, name: str) -> str:
        try:
            return ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{name!r} is not a time zone; write it as Europe/Berlin") from None

    def list_channel_names(self) -> list[str]:
        """Return every channel name that the contact mentions, for validation."""
        return [*self.addresses, *self.prefer, *self.opt_out.channels]

    def get_quiet_hours_end(self, now: float) -> float | None:
        """Return the Unix time at which the quiet hours end, or None if `now` is outside them."""
        if not (hours := self.quiet_hours):
            return None
        zone, at = ZoneInfo(self.timezone), now
        # Stepping through Unix time, and converting to local time, is correct across daylight saving transitions.
        while (local_time := datetime.fromtimestamp(at, zone).replace(tzinfo=None)).time() in hours:
            remaining_seconds = (datetime.combine(local_time, hours.end) - local_time).total_seconds() % DAY_SECONDS
            at = round(at + min(remaining_seconds, 15 * MINUTE_SECONDS - at % (15 * MINUTE_SECONDS)), 3) + 0.001
        return at if at > now else None


class PersonGroup(StrictModel):
    """A group of people, who each get a copy of a message to the group."""

    members: list[str] = Field(min_items=1, max_items=MAX_RECIPIENTS)

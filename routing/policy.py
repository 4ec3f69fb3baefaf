"""Everything that routing reads: the configuration, the operators' changes to it, and the channels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..channels.base import Channel
from ..core.config.models import Config
from ..core.config.people import Contact
from ..core.config.rules import Rule
from ..core.control_state import ControlState


@dataclass
class Policy:
    """A snapshot of the `rules`, `people` and `groups` in force: those of `config`, with the changes in `state`."""

    config: Config
    state: ControlState
    channels: Mapping[str, Channel[Any]]

    def __post_init__(self) -> None:
        saved_rules = self.state.rules.rules
        self.rules = self.config.rules if saved_rules is None else [Rule(**rule) for rule in saved_rules]
        self.people: dict[str, Contact] = {name: Contact(**entry) for name, entry in self.state.people.items()}
        self.people |= self.config.people
        self.groups: dict[str, list[str]] = self.state.groups | self.config.groups
        self._owners_by_address = {
            (channel, address.casefold()): name
            for name, person in self.people.items()
            for channel, address in person.addresses.items()
        }

    def expand_group(self, name: str) -> list[str]:
        """Return the members of the group `name`, or just `name` if it is no group."""
        return self.groups.get(name) or [name]

    def find_address_owner(self, channel: str, address: str) -> str | None:
        """Return whose `address` on `channel` this is, so that their preferences apply even if they are not named."""
        return self._owners_by_address.get((channel, address.strip().casefold()))

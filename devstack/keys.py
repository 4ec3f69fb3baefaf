"""Random keys for generated configurations."""

import secrets
from dataclasses import dataclass, fields
from typing import Self


def generate_key(purpose: str) -> str:
    """Return a random key. The prefix `purpose` identifies it, and keeps it from parsing as a number or an option."""
    return f"{purpose}_{secrets.token_urlsafe(32)}"


@dataclass(repr=False)
class GeneratedKeys:
    """The keys of a minimal configuration. The field names are stored in `keys.json`."""

    payload: str
    link: str
    agent: str
    operator: str

    @classmethod
    def generate(cls) -> Self:
        """Return an instance with a random key in each field."""
        return cls(*(generate_key(field.name) for field in fields(cls)))

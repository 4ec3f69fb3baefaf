"""E-mail addresses. Parsing is strict, because they are inserted into SMTP commands and headers."""

import re
from contextlib import suppress
from dataclasses import dataclass
from email.header import Header
from email.utils import quote
from typing import Self

from ....core.fields import ParsedField

_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_ADDRESS = re.compile(rf"({_ATOM}(?:\.{_ATOM})*)@([\w-]+(?:\.[\w-]+)*)")
_NAME_AND_ADDRESS = re.compile(r'(?:"([^"]*)" *|([^<>"@]*))<([^<>]*)>')


def encode_header_text(text: str, header_name: str = "") -> str:
    """Return `text` as one logical header line, in RFC 2047 encoding if it would not otherwise decode unchanged."""
    line = " ".join("".join(char if char.isprintable() or char == "\u200d" else " " for char in text).split())
    # "=?" would start an encoded word, which can decode to anything, so it is itself encoded.
    is_plain = line.isascii() and "=?" not in line and len(line) < 900
    return line if is_plain else Header(line, "utf-8", header_name=header_name).encode()


@dataclass(frozen=True)
class Mailbox(ParsedField):
    """An `address` with an IDNA-encoded domain, and an optional display `name`."""

    address: str
    name: str = ""

    @classmethod
    def parse(cls, value: object) -> Self:
        """Parse `ann@example.com` or `Ann <ann@example.com>`. Raises `ValueError` for anything else."""
        text, name = str(value).strip(), ""
        if match := _NAME_AND_ADDRESS.fullmatch(text):
            name, text = " ".join(filter(None, (match[1] or match[2] or "").split(" "))), match[3]
        match = _ADDRESS.fullmatch(text)
        if match and name.isprintable() and len(name) <= 200 and len(text) <= 254 and "=?" not in text:
            with suppress(UnicodeError):
                return cls(f"{match[1]}@{match[2].lower().encode('idna').decode()}", name)
        raise ValueError(f"{str(value)[:80]!r} is not an e-mail address; use ann@example.com or Ann <ann@example.com>")

    @property
    def domain(self) -> str:
        """The part of `address` after the @."""
        return self.address.rpartition("@")[2]

    def format_header(self) -> str:
        """Return the mailbox as the value of a From, To or Reply-To header."""
        if not self.name:
            return self.address
        name = encode_header_text(self.name)
        return f'"{quote(name)}" <{self.address}>' if name == self.name else f"{name} <{self.address}>"

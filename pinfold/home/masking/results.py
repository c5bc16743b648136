"""What masking returns. Printing any of these shows no real value."""

from enum import Enum
from typing import NamedTuple

Key = tuple[str, ...]


class Credential(NamedTuple):
    """One masked value.

    `value` and `stand_in` are as a client sends them: out of the file's quotes, percent-encoding and base64.
    `place` is the URL, `//host/path` or host that the file ties the value to, or empty if it names none.
    `in_url` says that it is sent in a URL's path or query, where a swap of headers will not find it.
    """

    key: Key
    value: str
    stand_in: str
    place: str = ""
    in_url: bool = False

    def __repr__(self) -> str:
        return f"Credential({'.'.join(self.key)!r})"


class MaskedFile(NamedTuple):
    """The masked copy of one file.

    `includes` are the further files that this one names, as it spells them. They are not masked yet.
    """

    content: bytes
    credentials: tuple[Credential, ...]
    includes: tuple[str, ...]


class MaskedVariable(NamedTuple):
    """A variable's value with stand-ins, and the credentials that they replace."""

    value: str
    credentials: tuple[Credential, ...]


class Flaw(Enum):
    """Why a file cannot be masked. Each value completes a sentence that starts with the file's name."""

    TOO_LARGE = "is too large for a settings file"
    TOO_COMPLEX = "is nested too deeply, or repeats its parts too often"
    NOT_TEXT = "is not UTF-8 text. Save it as UTF-8"
    SYNTAX = "has a syntax error"


class Unreadable(NamedTuple):
    """A file that must be left out. `line` counts from 1, and is 0 where it is not known."""

    flaw: Flaw
    line: int = 0

    def __str__(self) -> str:
        return self.flaw.value + (f" in line {self.line}" if self.line else "")


class ReadError(Exception):
    """How a reader gives up. It carries no text, since a parser's own message may quote a secret."""

    def __init__(self, line: int = 0, flaw: Flaw = Flaw.SYNTAX) -> None:
        self.unreadable = Unreadable(flaw, line)

    @classmethod
    def at(cls, text: str, position: int) -> "ReadError":
        return cls(text.count("\n", 0, position) + 1)

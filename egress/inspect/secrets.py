"""Secrets that the sandbox knows only by a stand-in, and the swap between the two."""

import binascii
import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from egress.rules.accounts import CREDENTIAL_HEADERS, Header

# Some clients tell the kind of a token by its prefix. These are public, so a stand-in may keep them.
PUBLIC_PREFIXES = ("sk-ant-oat01-", "sk-ant-api03-", "sk-proj-", "sk-", "github_pat_", "ghp_", "gho_", "ghs_")
# A shorter value turns up in unrelated text by chance, and replacing it there would damage that text.
SHORTEST_SOUGHT = 8


class Swap(NamedTuple):
    """A stand-in and the real value that replaces it.

    `headers` is a pattern for the names of the headers that may get the real value.
    """

    inside: bytes
    outside: bytes
    headers: str = CREDENTIAL_HEADERS

    def __repr__(self) -> str:
        return "Swap(...)"


def stand_in(name: str, salt: str = "", value: str = "") -> str:
    """The same in each run with this `salt`, since programs save a key or ask about a new one."""
    prefix = next((prefix for prefix in PUBLIC_PREFIXES if value.startswith(prefix)), "")
    return f"{prefix}pinfold_stand_in_{hashlib.sha256(f'{salt} {name}'.encode()).hexdigest()[:32]}"


def put_in(text: bytes, swaps: Sequence[Swap]) -> bytes:
    for swap in swaps:
        text = text.replace(swap.inside, swap.outside)
    return text


def sought(swaps: Iterable[Swap]) -> list[Swap]:
    """The longest comes first, since one secret may contain another."""
    long_enough = (swap for swap in swaps if len(swap.outside) >= SHORTEST_SOUGHT)
    return sorted(long_enough, key=lambda swap: -len(swap.outside))


def take_out(text: bytes, swaps: Sequence[Swap]) -> bytes:
    for swap in sought(swaps):
        text = text.replace(swap.outside, swap.inside)
    return text


def basic_swap(value: bytes, swaps: Sequence[Swap]) -> Swap | None:
    scheme, _, encoded = value.partition(b" ")
    try:
        inside = binascii.a2b_base64(encoded) if scheme.lower() == b"basic" else b""
    except binascii.Error:
        return None
    outside = put_in(inside, swaps)
    return Swap(encoded.strip(), binascii.b2a_base64(outside, newline=False)) if outside != inside else None


def reveal(headers: Iterable[Header], swaps: Sequence[Swap]) -> tuple[list[Header], list[Swap]]:
    """The headers with real values in them, and every swap to undo in the response."""
    revealed, undo = [], list(swaps)
    for name, value in headers:
        fitting = [swap for swap in swaps if re.fullmatch(swap.headers.encode(), name, re.IGNORECASE)]
        if basic := basic_swap(value, fitting):
            revealed.append((name, b"Basic " + basic.outside))
            undo.append(basic)
        else:
            revealed.append((name, put_in(value, fitting)))
    return revealed, undo


def carries(headers: Sequence[Header], inside: bytes, names: str) -> bool:
    """Whether `reveal` would find this stand-in."""
    return reveal(headers, [Swap(inside, b"", names)])[0] != list(headers)


def conceal(headers: Iterable[Header], swaps: Sequence[Swap]) -> list[Header]:
    return [(take_out(name, swaps), take_out(value, swaps)) for name, value in headers]


class BodyMask:
    """Overwrites secrets in a streamed body with as many `*`, so that its stated length stays true."""

    def __init__(self, swaps: Iterable[Swap]) -> None:
        self.values = [swap.outside for swap in sought(swaps)]
        self.buffered = b""

    def feed(self, piece: bytes) -> list[bytes]:
        """What may be sent now. An empty `piece` ends the body.

        Only an end that could be the start of a secret waits, which the end of a line never is.
        """
        data = self.buffered + piece
        for value in self.values:
            data = data.replace(value, b"*" * len(value))
        cut = min((open_start(data, value) for value in self.values if piece), default=len(data))
        self.buffered = data[cut:]
        return [data[:cut]] if cut else []


def open_start(data: bytes, value: bytes) -> int:
    """Where the longest end of `data` begins that more bytes could complete into `value`."""
    start = max(len(data) - len(value) + 1, 0)
    while (start := data.find(value[0], start)) >= 0:
        if value.startswith(data[start:]):
            return start
        start += 1
    return len(data)

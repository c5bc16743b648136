"""Secrets that the sandbox knows only by a stand-in, and the swap between the two in headers."""

import binascii
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from egress.policy import HostRule

# Some clients tell the kind of a token by its prefix. These are public, so a stand-in may keep them.
PUBLIC_PREFIXES = ("sk-ant-oat01-", "sk-ant-api03-", "sk-proj-", "sk-", "github_pat_", "ghp_", "gho_", "ghs_")
# Servers quote other headers, such as Accept or an API's version, in the bodies of their errors.
CREDENTIAL_HEADER = rb"(?i)auth|key|token|secret|password|credential|cookie"

Header = tuple[bytes, bytes]


class Swap(NamedTuple):
    inside: bytes
    outside: bytes

    def __repr__(self) -> str:
        return "Swap(...)"


class Secret(NamedTuple):
    """Inside, `variable` is set to `stand_in`. Printing a Secret leaves its value out."""

    variable: str
    hosts: tuple[HostRule, ...]
    value: str
    stand_in: str

    def __repr__(self) -> str:
        return f"Secret({self.variable!r})"


def make_secret(variable: str, hosts: Iterable[HostRule], value: str) -> Secret:
    """`hosts` come from `parse_inspected_host`. Space around the value, as a file's last newline, is cut."""
    value = value.strip()
    if not (value and value.isascii() and value.isprintable()):
        raise ValueError(f"the secret for {variable} must be one line of printable ASCII, and not empty")
    prefix = next((prefix for prefix in PUBLIC_PREFIXES if value.startswith(prefix)), "")
    return Secret(variable, tuple(hosts), value, f"{prefix}pinfold_stand_in_{os.urandom(16).hex()}")


def put_in(text: bytes, swaps: Sequence[Swap]) -> bytes:
    for swap in swaps:
        text = text.replace(swap.inside, swap.outside)
    return text


def take_out(text: bytes, swaps: Sequence[Swap]) -> bytes:
    for swap in sorted(swaps, key=lambda swap: -len(swap.outside)):  # One secret may contain another.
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
        if not re.search(CREDENTIAL_HEADER, name):
            revealed.append((name, value))
        elif basic := basic_swap(value, swaps):
            revealed.append((name, b"Basic " + basic.outside))
            undo.append(basic)
        else:
            revealed.append((name, put_in(value, swaps)))
    return revealed, undo


def conceal(headers: Iterable[Header], swaps: Sequence[Swap]) -> list[Header]:
    return [(take_out(name, swaps), take_out(value, swaps)) for name, value in headers]

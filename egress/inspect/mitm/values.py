"""Puts the accounts' values into a request. Each is asked for anew, since only its source knows its life."""

import asyncio
import collections
import contextlib
import math
import re
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import Protocol, TypeVar

from egress.inspect.secrets import Swap, carries, reveal
from egress.rules.accounts import Account, Header, depth

RECENT_SECONDS = 2
Reply = TypeVar("Reply")


class Source(Protocol):
    """Supplies accounts' values by number. It takes one call at a time for each, and raises ValueError."""

    async def fetch(self, number: int, refused: bool) -> str:
        """The value. With `refused`, the server has turned the last one down."""

    async def issue(self, number: int, body: str, agent: str) -> tuple[int, str]:
        """The status and body with which to answer a request to a token endpoint."""


def wanted(accounts: Mapping[int, Account], path: str, headers: Sequence[Header]) -> list[int]:
    """The accounts whose values this request gets. Of those that set one header, the longest prefix wins."""
    depths = {number: it for number, account in accounts.items() if (it := depth(account, path)) is not None}
    present = {name.decode().lower() for name, _ in headers}
    chosen: dict[str, int] = {}
    for number in sorted(depths, key=lambda number: -depths[number]):
        account = accounts[number]
        if account.stand_in:
            is_wanted = carries(headers, account.stand_in.encode(), account.headers)
        else:
            is_wanted = account.replaces or (bool(account.sets) and account.sets.lower() not in present)
        if is_wanted:
            chosen.setdefault(account.sets.lower() or account.stand_in, number)
    return list(chosen.values())


class Values:
    """Fetches the accounts' values from a `Source`, and remembers the last of each."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._last: dict[int, str] = {}
        self._fetched: dict[int, float] = {}
        self.is_public: dict[int, bool] = {}  # For a git remote's account: whether a fetch can do without it.
        self._turns: dict[int, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    async def get(self, number: int) -> str:
        return await self._in_turn(number, self._fetch(number, None))

    async def get_recent(self, number: int) -> str:
        """For a registry, which gets hundreds of requests in a second."""
        is_recent = time.monotonic() < self._fetched.get(number, -math.inf) + RECENT_SECONDS
        return self._last[number] if is_recent else await self.get(number)

    async def note_refusal(self, used: Mapping[int, str]) -> None:
        """Before the client hears of it, since it may ask for a renewal at once."""
        for number, value in used.items():
            with contextlib.suppress(ValueError):
                await self._in_turn(number, self._fetch(number, value))

    async def issue(self, number: int, body: str, agent: str) -> tuple[int, str]:
        return await self._in_turn(number, self._source.issue(number, body, agent))

    def swaps(self, accounts: Mapping[int, Account]) -> list[Swap]:
        """What to take out of any response from the host of these accounts."""
        return [swap_for(account, self._last[it]) for it, account in accounts.items() if self._last.get(it)]

    async def _fetch(self, number: int, refused: str | None) -> str:
        self._last[number] = await self._source.fetch(number, self._last.get(number, "") == refused)
        self._fetched[number] = time.monotonic()
        return self._last[number]

    async def _in_turn(self, number: int, call: Awaitable[Reply]) -> Reply:
        """A client that hangs up must not end the turn while the source is still at work."""

        async def run() -> Reply:
            async with self._turns[number]:
                return await call

        return await asyncio.shield(run())


def swap_for(account: Account, value: str) -> Swap:
    secret = re.sub(r"\A\w+ +", "", value) if account.sets else value
    return Swap((account.stand_in or "pinfold_stand_in").encode(), secret.encode(), account.headers)


def with_values(
    headers: Sequence[Header], values: Sequence[tuple[Account, str]]
) -> tuple[list[Header], list[Swap]]:
    """The headers to send, and every swap to undo in the response."""
    revealed, undo = reveal(headers, [swap_for(*it) for it in values if not it[0].sets])
    for account, value in values:
        if name := account.sets.lower().encode():
            revealed = [*(it for it in revealed if it[0].lower() != name), (name, value.encode())]
            undo.append(swap_for(account, value))
    return revealed, undo

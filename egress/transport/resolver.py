"""Looks up allowed names, with a time limit, a short cache and one look-up for a burst of connections."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from egress.expiring import ExpiringTable
from egress.rules.names import normalise

MOST_LOOKUPS = 64
# getaddrinfo hides the record's lifetime. This is short of any in common use.
KEEP_SECONDS = 5

# Gives a name's addresses, or raises OSError.
Lookup = Callable[[str], Awaitable[Sequence[str]]]
LookupResult = tuple[str, ...] | Exception


class Unresolved(Exception):
    """A name has no address. The message says why."""


class NameResolver:
    """Resolves names, with a short cache and one look-up for all who want the same name.

    A look-up outlasts a caller that has given up, so at most MOST_LOOKUPS are under way.
    """

    def __init__(self, lookup: Lookup) -> None:
        self.lookup = lookup
        self.slots = asyncio.Semaphore(MOST_LOOKUPS)
        self.running: dict[str, asyncio.Task[LookupResult]] = {}
        self.recent: ExpiringTable[str, tuple[str, ...]] = ExpiringTable(KEEP_SECONDS)

    async def resolve(self, name: str, seconds: float) -> tuple[str, ...]:
        if known := self.recent.get(name):
            return known
        try:
            async with asyncio.timeout(seconds):
                outcome = await asyncio.shield(await self.start(name))
        except TimeoutError:
            raise Unresolved(f"no answer in {seconds:g} s") from None
        if isinstance(outcome, Exception) or not outcome:
            raise Unresolved(getattr(outcome, "strerror", None) or str(outcome or "no address"))
        return outcome

    async def start(self, name: str) -> asyncio.Task[LookupResult]:
        if name not in self.running:
            await self.slots.acquire()
            if name in self.running:
                self.slots.release()
            else:
                self.running[name] = asyncio.create_task(self.work(name))
        return self.running[name]

    async def work(self, name: str) -> LookupResult:
        try:
            addresses = tuple(dict.fromkeys(map(normalise, await self.lookup(name))))
        except Exception as error:
            return error
        finally:
            self.slots.release()
            del self.running[name]
        self.recent.put(name, addresses)
        return addresses

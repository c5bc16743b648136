"""Puts the gate's parts together."""

from typing import NamedTuple, Protocol

from fsguard.channel import Channel
from fsguard.linux.gate import handlers
from fsguard.linux.gate.attributes import Attributes
from fsguard.linux.gate.entries import Entries
from fsguard.linux.gate.landing import SharedLinks, VettedFiles
from fsguard.linux.gate.opening import Opening
from fsguard.linux.gate.processes import Chains
from fsguard.linux.gate.programs import Programs
from fsguard.linux.gate.resolver import Resolver
from fsguard.linux.gate.rulings import Rulings
from fsguard.linux.gate.sockets import Sockets
from fsguard.linux.gate.waits import Waits
from fsguard.linux.layout import Layout
from fsguard.policy import Policy
from fsguard.wall import Listeners


class Chore(Protocol):
    def __bool__(self) -> bool:
        """Whether `review` is wanted now and then."""

    def review(self) -> None: ...


class Parts(NamedTuple):
    resolver: Resolver
    rulings: Rulings
    entries: Entries
    sockets: Sockets
    waits: Waits
    chores: tuple[Chore, ...]
    handlers: dict[str, handlers.Handler]


def around(
    resolver: Resolver,
    rulings: Rulings,
    opening: type[Opening],
    socket_calls: type[Sockets],
    network: Channel,
    listeners: Listeners,
) -> Parts:
    """The first four are what differs between the walls."""
    waits, vetted, links = Waits(), VettedFiles(resolver, rulings), SharedLinks(resolver)
    entries = Entries(resolver, rulings, vetted, links)
    sockets = socket_calls(resolver, rulings, entries, waits, network, listeners)
    table = {
        **handlers.for_opening(opening(resolver, rulings, vetted, links, waits), vetted),
        **handlers.for_entries(entries),
        **handlers.for_attributes(Attributes(resolver, rulings, vetted, links)),
        **handlers.for_programs(Programs(resolver, rulings)),
        **handlers.for_sockets(sockets),
    }
    return Parts(resolver, rulings, entries, sockets, waits, (waits,), table)


def assemble(policy: Policy, layout: Layout, reaper: int, network: Channel, listeners: Listeners) -> Parts:
    """`reaper` is that process's id."""
    resolver, rulings = Resolver(), Rulings(policy, layout, Chains(reaper))
    return around(resolver, rulings, Opening, Sockets, network, listeners)

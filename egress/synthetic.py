"""Synthetic addresses: DNS gives one to each name, so a `connect` tells which name the program is after."""

import socket
from collections import OrderedDict

# 28.254.0.0/15. Tools that guard against SSRF refuse every special-purpose range, so this is ordinary unicast
# space, from a block of the US military's that serves nothing to the public. No packet is ever sent there:
# the gate leads such a connection to the proxy.
FIRST = int.from_bytes(socket.inet_aton("28.254.0.1"))
COUNT = 2**17 - 2


class SyntheticAddresses:
    """A two-way table of names and their synthetic addresses.

    A name keeps its address until all are taken. Then the one that was unused longest gives it up.
    """

    def __init__(self, count: int = COUNT) -> None:
        self.count = count
        self.addresses: OrderedDict[str, str] = OrderedDict()
        self.names: dict[str, str] = {}

    def address_for(self, name: str) -> str:
        if name not in self.addresses:
            if len(self.addresses) < self.count:
                address = socket.inet_ntoa((FIRST + len(self.addresses)).to_bytes(4))
            else:
                address = self.addresses.popitem(last=False)[1]
            self.addresses[name], self.names[address] = address, name
        self.addresses.move_to_end(name)
        return self.addresses[name]

    def name_for(self, address: str) -> str | None:
        name = self.names.get(address)
        if name:
            self.addresses.move_to_end(name)
        return name

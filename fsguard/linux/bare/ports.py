"""Which of the host's loopback ports are the tree's at this moment, by the kernel's own tables."""

import contextlib
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from typing import Literal

Protocol = Literal["tcp", "udp"]
Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_LISTENING = b"0A"


def plain_address(text: str | bytes) -> Address:
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address


def _bound(protocol: Protocol, port: int) -> Iterator[tuple[Address, int]]:
    """The address and inode of each socket that takes what is sent to this port."""
    for table in (protocol, f"{protocol}6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}", "rb") as lines:
            next(lines)
            for fields in map(bytes.split, lines):
                if protocol == "tcp" and fields[3] != _LISTENING:
                    break  # Listeners come first, and the rest of the table can be long.
                words, _, number = fields[1].partition(b":")
                if int(number, 16) == port:
                    packed = b"".join(
                        struct.pack("I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8)
                    )
                    yield plain_address(packed), int(fields[9])


class Ports:
    def __init__(self) -> None:
        self._inodes: dict[tuple[Protocol, int], set[int]] = {}

    def add(self, protocol: Protocol, bound: socket.socket) -> None:
        port = bound.getsockname()[1]
        known = self._inodes.setdefault((protocol, port), set())
        if len(known) > 16:
            known &= {inode for _, inode in _bound(protocol, port)}
        known.add(os.fstat(bound.fileno()).st_ino)

    def is_served(self, protocol: Protocol, address: Address, port: int) -> bool:
        """Whether a socket of the tree's would take this, and none of the host's could."""
        if not (address.is_loopback and (known := self._inodes.get((protocol, port)))):
            return False
        takers = {
            inode for bound, inode in _bound(protocol, port) if bound == address or bound.is_unspecified
        }
        return bool(takers) and takers <= known

    def is_the_hosts(self, protocol: Protocol, port: int) -> bool:
        known = self._inodes.get((protocol, port), set())
        return any(inode not in known for _, inode in _bound(protocol, port))

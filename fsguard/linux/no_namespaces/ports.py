"""Which of the host's loopback ports are the tree's at this moment, by the kernel's own tables."""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from fsguard.linux.gate.hooks import Transport
from fsguard.linux.kernel.libc import fail

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

_TCP_LISTEN = 10
_ADDITIONS_PER_SWEEP = 1024
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_DUMP_REQUEST, _NLMSG_DONE = 4, 20, 0x301, 3
# A `struct nlmsghdr`, followed by an errno, a `struct inet_diag_req_v2` and a `struct inet_diag_msg`.
_NETLINK_HEAD = struct.Struct("IH10xi")
_DIAG_REQUEST = struct.Struct("IHH8xBB2xI48x")
_DIAG_REPLY = struct.Struct("16x4xH2x16s44xI")


class _Row(NamedTuple):
    """One socket in the kernel's table, with its local address and port."""

    address: bytes
    port: int
    inode: int


def plain_address(text: str | bytes) -> IpAddress:
    """The address, or the IPv4 one that it maps."""
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address


def _rows(transport: Transport) -> Iterator[_Row]:
    for table in (transport, f"{transport}6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}", "rb") as lines:
            next(lines)
            for fields in map(bytes.split, lines):
                if transport == "tcp" and int(fields[3], 16) != _TCP_LISTEN:
                    break  # Listeners come first, and the rest of the table can be long.
                words, _, port = fields[1].partition(b":")
                packed = b"".join(
                    struct.pack("I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8)
                )
                yield _Row(packed, int(port, 16), int(fields[9]))


def _listeners(family: int) -> Iterator[_Row]:
    """The listening TCP sockets, by sock_diag(7). Raises OSError if the kernel lacks that."""
    request = _DIAG_REQUEST.pack(
        _DIAG_REQUEST.size,
        _SOCK_DIAG_BY_FAMILY,
        _NLM_F_DUMP_REQUEST,
        family,
        socket.IPPROTO_TCP,
        1 << _TCP_LISTEN,
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        while True:
            data, at = kernel.recv(1 << 16), 0
            while at < len(data):
                size, kind, error = _NETLINK_HEAD.unpack_from(data, at)
                if kind == _NLMSG_DONE and not error:
                    return
                if kind != _SOCK_DIAG_BY_FAMILY:
                    fail(errno.EOPNOTSUPP)
                port, address, inode = _DIAG_REPLY.unpack_from(data, at)
                yield _Row(address[:4] if family == socket.AF_INET else address, socket.ntohs(port), inode)
                at += size + -size % 4


def _table(transport: Transport) -> list[_Row]:
    """The sockets in the kernel's table. Of TCP's, it may give only those that listen.

    To list /proc/net/tcp the kernel walks its whole hash of connections, which takes milliseconds.
    """
    if transport == "tcp":
        with contextlib.suppress(OSError):
            return [*_listeners(socket.AF_INET), *_listeners(socket.AF_INET6)]
    return list(_rows(transport))


def _bound(transport: Transport, port: int) -> Iterator[tuple[IpAddress, int]]:
    """The address and inode of each socket that takes what is sent to this port."""
    return ((plain_address(row.address), row.inode) for row in _table(transport) if row.port == port)


class Ports:
    """The tree's bound sockets by port and inode, which are checked against the kernel's at each use."""

    def __init__(self) -> None:
        self._inodes: dict[tuple[Transport, int], set[int]] = {}
        self._room = _ADDITIONS_PER_SWEEP

    def add(self, transport: Transport, bound: socket.socket) -> None:
        if not self._room:
            self._forget_closed()
        known = self._inodes.setdefault((transport, bound.getsockname()[1]), set())
        inode = os.fstat(bound.fileno()).st_ino
        self._room -= inode not in known
        known.add(inode)

    def _forget_closed(self) -> None:
        """Each table is read twice, since one pass can skip a row while others come and go."""
        transports: tuple[Transport, ...] = ("tcp", "udp") * 2
        alive = {row.inode for transport in transports for row in _table(transport)}
        self._inodes = {key: left for key, known in self._inodes.items() if (left := known & alive)}
        self._room = _ADDITIONS_PER_SWEEP

    def is_served(self, transport: Transport, address: IpAddress, port: int) -> bool:
        """Whether a socket of the tree's would take this, and none of the host's could."""
        if not (address.is_loopback and (known := self._inodes.get((transport, port)))):
            return False
        takers = {
            inode for bound, inode in _bound(transport, port) if bound == address or bound.is_unspecified
        }
        return bool(takers) and takers <= known

    def is_the_hosts(self, transport: Transport, port: int) -> bool:
        known = self._inodes.get((transport, port), set())
        return any(inode not in known for _, inode in _bound(transport, port))

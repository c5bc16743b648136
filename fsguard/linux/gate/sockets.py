"""`connect` and `bind`, performed on the caller's own socket.

Neither may continue: another thread could swap the descriptor or the address for a host socket's.
"""

import contextlib
import errno
import os
import socket
import stat
import struct
import threading
from typing import Literal

from fsguard.channel import Channel
from fsguard.linux import kernel
from fsguard.linux.gate import processes
from fsguard.linux.gate.call import Call, Outcome, Reply
from fsguard.linux.gate.entries import Entries
from fsguard.linux.gate.resolver import Place, Resolver, identity
from fsguard.linux.gate.rulings import Rulings
from fsguard.linux.gate.waits import Waits
from fsguard.linux.kernel import AT_FDCWD, fail
from fsguard.verdict import Verdict
from fsguard.wall import Connecting, Routed

_SO_NETNS_COOKIE, _CLONE_FS = 71, 0x200
_LARGEST_ADDRESS, _LARGEST_UNIX_ADDRESS = 128, 110
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_PROTOCOLS: dict[int, Literal["tcp", "udp"]] = {socket.SOCK_STREAM: "tcp", socket.SOCK_DGRAM: "udp"}
_FOREIGN = Verdict("deny", "inherited sockets", "built-in", "the socket belongs to the host's network")
# glibc and systemd's modules try these at every look-up, and fall back when they fail.
_ROUTINE = (b"/run/nscd/", b"/var/run/nscd/", b"/run/systemd/", b"/run/avahi-daemon/", b"/var/lib/sss/")


def _network_of(connection: socket.socket) -> bytes:
    return connection.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)


def _family(address: bytes) -> int:
    return int.from_bytes(address[:2], "little")


def _unix_path(connection: socket.socket, address: bytes) -> bytes:
    """Empty for an abstract or unnamed address, which the network namespace holds."""
    if connection.family != socket.AF_UNIX or _family(address) != socket.AF_UNIX:
        return b""
    if len(address) > _LARGEST_UNIX_ADDRESS:
        fail(errno.EINVAL)
    return address[2:].partition(b"\0")[0]


def _unix_address(path: bytes) -> bytes:
    return struct.pack("H", socket.AF_UNIX) + path


def _destination(address: bytes) -> tuple[str, int] | None:
    port = int.from_bytes(address[2:4])
    if _family(address) == socket.AF_INET and len(address) >= 16:
        return socket.inet_ntop(socket.AF_INET, address[4:8]), port
    if _family(address) == socket.AF_INET6 and len(address) >= 24:
        return socket.inet_ntop(socket.AF_INET6, address[8:24]), port
    return None


def _loopback_address(family: int, port: int) -> bytes:
    head = struct.pack("H", family) + port.to_bytes(2)
    if family == socket.AF_INET:
        return head + socket.inet_aton("127.0.0.1") + bytes(8)
    return head + bytes(4) + socket.inet_pton(socket.AF_INET6, "::ffff:127.0.0.1") + bytes(4)


def _source_port(connection: socket.socket) -> int:
    if not connection.getsockname()[1]:
        if connection.family == socket.AF_INET6:
            # The proxy's listener is IPv4, and a bound socket can no longer change this.
            connection.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        connection.bind(("", 0))
    port: int = connection.getsockname()[1]
    return port


def _bind_from(folder: int, connection: socket.socket, path: bytes, umask: int) -> None:
    """`bind` takes no folder, so a thread with a working folder of its own does it."""
    failures: list[OSError] = []

    def bind() -> None:
        try:
            kernel.syscall("unshare", _CLONE_FS)
            os.fchdir(folder)
            os.umask(umask)
            kernel.syscall("bind", connection.fileno(), _unix_address(path), 2 + len(path))
        except OSError as error:
            failures.append(error)

    worker = threading.Thread(target=bind)
    worker.start()
    worker.join()
    if failures:
        raise failures[0]


class Sockets:
    def __init__(
        self,
        resolver: Resolver,
        rulings: Rulings,
        entries: Entries,
        waits: Waits,
        network: Channel,
        port: int,
    ) -> None:
        self._resolver = resolver
        self._rulings = rulings
        self._entries = entries
        self._waits = waits
        self._network = network
        self._direct_port = port
        with socket.socket() as own:
            self._own_network = _network_of(own)
        self._routing: dict[int, tuple[Call, socket.socket, bytes]] = {}
        self._count = 0
        self._ports: set[int] = set()
        # Socket files that the tree made. Each is held open, or a host socket could take its inode number.
        self._bound: dict[tuple[int, int], int] = {}

    def connect(self, call: Call, descriptor: int, pointer: int, size: int) -> Outcome:
        with contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(self._socket(call, descriptor))
            address = self._address(call, pointer, size)
            if path := _unix_path(connection, address):
                return self._connect_to_path(call, connection, path)
            self._check_network(call, connection)
            destination = _destination(address)
            if not (connection.family in _INTERNET and destination and connection.type in _PROTOCOLS):
                return self._connect(call, connection, address)
            self._count += 1
            source = (_PROTOCOLS[connection.type], _source_port(connection))
            chain = self._rulings.chains.of(call.thread)
            served = destination[1] in self._ports
            self._network.send(
                Connecting(self._count, *source, *destination, chain, call.listener.task, served)
            )
            self._routing[self._count] = (call, connection, address)
            cleanup.pop_all()
            return Reply.LATER

    def routed(self, decision: Routed) -> tuple[Call, Outcome]:
        call, connection, address = self._routing.pop(decision.number)
        with connection:
            if decision.route == "refused" or not call.is_waiting():
                return call, -errno.EACCES
            if decision.route == "direct":
                address = _loopback_address(connection.family, self._direct_port)
            try:
                return call, self._connect(call, connection, address)
            except OSError as error:
                return call, -(error.errno or errno.EIO)

    def bind(self, call: Call, descriptor: int, pointer: int, size: int) -> Outcome:
        with self._socket(call, descriptor) as connection:
            address = self._address(call, pointer, size)
            path = _unix_path(connection, address)
            if not path:
                self._check_network(call, connection)
                kernel.syscall("bind", connection.fileno(), address, size)
                if connection.family in _INTERNET:
                    self._ports.add(connection.getsockname()[1])
                return 0
            with self._resolver.entry(call, AT_FDCWD, path) as place:
                if place.status:
                    fail(errno.EADDRINUSE)
                verdict = self._entries.check_new(call, place)
                self._bind_to_path(call, connection, path, place)
                self._remember(place)
                self._rulings.note(call, "write", place.path, verdict)
                return 0

    def _bind_to_path(self, call: Call, connection: socket.socket, path: bytes, place: Place) -> None:
        """The socket reports the address that it was bound by, so use the caller's where that is safe.

        It is when it holds no link. Only the gate makes links in this run, and it is busy here.
        """
        umask = processes.umask_of(call.thread)
        with self._resolver.descriptor(call, AT_FDCWD) as start:
            if os.path.normpath(os.path.join(start.path, path)) == place.path and b".." not in path.split(
                b"/"
            ):
                _bind_from(start.descriptor, connection, path, umask)
            else:
                _bind_from(place.descriptor, connection, place.name, umask)

    def _remember(self, place: Place) -> None:
        for key in [key for key, held in self._bound.items() if not os.fstat(held).st_nlink]:
            os.close(self._bound.pop(key))
        place.pin()
        self._bound[identity(place.existing())] = os.dup(place.descriptor)

    def _socket(self, call: Call, descriptor: int) -> socket.socket:
        duplicate = processes.duplicate(call.thread, descriptor)
        try:
            return socket.socket(fileno=duplicate)
        except OSError:
            os.close(duplicate)
            raise

    def _address(self, call: Call, pointer: int, size: int) -> bytes:
        return call.memory(pointer, size) if 0 <= size <= _LARGEST_ADDRESS else fail(errno.EINVAL)

    def _check_network(self, call: Call, connection: socket.socket) -> None:
        if _network_of(connection) != self._own_network:
            self._rulings.refuse(call, "socket", b"(inherited)", _FOREIGN)

    def _connect_to_path(self, call: Call, connection: socket.socket, path: bytes) -> Outcome:
        with self._resolver.locate(call, AT_FDCWD, path, follow=True) as place:
            place.existing()
            place.pin()
            if place.type != stat.S_IFSOCK:
                fail(errno.ECONNREFUSED)
            if identity(place.existing()) not in self._bound:
                verdict = self._rulings.policy.decide_socket(b"" if place.foreign else place.path)
                if verdict.action == "deny" and place.path.startswith(_ROUTINE):
                    fail(errno.EACCES)
                self._rulings.check(call, "socket", place.path, verdict)
                self._rulings.note(call, "socket", place.path, verdict)
            pinned = os.dup(place.descriptor)
        return self._connect(call, connection, _unix_address(b"self/fd/%d" % pinned), pinned)

    def _connect(self, call: Call, connection: socket.socket, address: bytes, *owned: int) -> Outcome:
        """`owned` descriptors are closed once the connection is made."""
        if os.get_blocking(connection.fileno()) and connection.type != socket.SOCK_DGRAM:
            held = os.dup(connection.fileno())
            return self._waits.perform(
                call, lambda: kernel.syscall("connect", held, address, len(address)), [held, *owned]
            )
        try:
            return kernel.syscall("connect", connection.fileno(), address, len(address))
        finally:
            for descriptor in owned:
                os.close(descriptor)

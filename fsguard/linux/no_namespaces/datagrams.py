"""UDP on the host's network.

`sendmsg` keeps its address in memory, where no filter can see it, and a descriptor can move to any number.
So the tree gets UDP sockets that are shut down for writing, which nothing can undo, and the gate sends for
them. A send that the gate does not see fails, which is why continuing one is always safe.
"""

import collections
import contextlib
import errno
import os
import resource
import socket
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from fsguard.linux.gate import processes
from fsguard.linux.gate.call import Disposition, Outcome, TrappedCall, signed
from fsguard.linux.gate.calls import addresses
from fsguard.linux.gate.calls.sockets import socket_of
from fsguard.linux.gate.enforcer import Enforcer
from fsguard.linux.gate.handlers import Handler
from fsguard.linux.gate.hooks import INTERNET
from fsguard.linux.kernel import libc
from fsguard.linux.kernel.libc import fail
from fsguard.linux.name_service import RESOLVER
from fsguard.linux.no_namespaces.filter import DATAGRAM_SLOTS, SLOT_BLOCK
from fsguard.linux.no_namespaces.ports import plain_address
from fsguard.linux.no_namespaces.sockets import HostNetwork, keep_to_loopback
from fsguard.rules.verdict import built_in
from fsguard.wall import WallError

_LARGEST_DATAGRAM, _UIO_MAXIOV = 65535, 1024
# struct msghdr, and where it has the lengths and flags that a receive fills in. mmsghdr adds a count.
_HEADER = struct.Struct("QI4xQQQQi4x")
_NAME_LENGTH_AT, _CONTROL_LENGTH_AT, _BATCH_STEP = 8, 40, 64
_CMSGHDR = struct.Struct("Qii")
_IP, _IPV6, _UDP = socket.IPPROTO_IP, socket.IPPROTO_IPV6, socket.IPPROTO_UDP
_IP_PKTINFO, _UDP_CORK, _UDP_SEGMENT, _LOOPBACK_IFINDEX = 8, 1, 103, 1
# The settings that show in what a socket sends, by IP version.
_CARRIED_OPTIONS = {
    4: ((_IP, socket.IP_TOS), (_IP, socket.IP_TTL), (_UDP, _UDP_SEGMENT)),
    6: ((_IPV6, socket.IPV6_TCLASS), (_IPV6, socket.IPV6_UNICAST_HOPS), (_UDP, _UDP_SEGMENT)),
}
_PLAIN_CONTROL = {
    *_CARRIED_OPTIONS[4],
    *((_IPV6, it) for it in (socket.IPV6_TCLASS, socket.IPV6_HOPLIMIT, socket.IPV6_DONTFRAG)),
}
_INTERFACE_INDEX_AT = {(_IP, _IP_PKTINFO): 0, (_IPV6, socket.IPV6_PKTINFO): 16}
_UNSENDABLE = built_in(
    "UDP without namespaces", "MSG_MORE, UDP_CORK and this ancillary data are not supported"
)
_NO_SLOT = built_in("UDP without namespaces", "no descriptor number is free for it. Raise `ulimit -n`")
_BLOCKS, _MARGIN = 16, 32
# A process that frees no slot for this long means to keep its sockets.
_PATIENCE_SECONDS = 3.0

# An address in the caller's memory, and a length.
Span = tuple[int, int]
# A control message (ancillary data): its level, type and content.
Control = tuple[int, int, bytes]


class Datagram(NamedTuple):
    """Where a message's address and data lie in the caller's memory."""

    name: Span
    pieces: list[Span]
    control: Span = (0, 0)


def _pieces(call: TrappedCall, table: int, count: int) -> list[Span]:
    if count > _UIO_MAXIOV:
        fail(errno.EMSGSIZE)
    return list(struct.iter_unpack("QQ", call.memory(table, 16 * count)))


def _message(call: TrappedCall, header: int) -> Datagram:
    name, name_length, table, count, control, control_length, _ = _HEADER.unpack(
        call.memory(header, _HEADER.size)
    )
    return Datagram((name, name_length), _pieces(call, table, count), (control, control_length))


def _control_messages(call: TrappedCall, start: int, length: int) -> list[Control]:
    if length > _LARGEST_DATAGRAM:
        fail(errno.ENOBUFS)
    rest, messages = call.memory(start, length), []
    while len(rest) >= _CMSGHDR.size:
        size, level, kind = _CMSGHDR.unpack_from(rest)
        if not _CMSGHDR.size <= size <= len(rest):
            fail(errno.EINVAL)
        messages.append((level, kind, rest[_CMSGHDR.size : size]))
        rest = rest[size + -size % 8 :]
    return messages


def _stays_on_loopback(message: Control) -> bool:
    """Others, such as a routing header or another interface's index, could lead off the machine."""
    level, kind, data = message
    if (at := _INTERFACE_INDEX_AT.get((level, kind))) is not None:
        return int.from_bytes(data[at : at + 4], "little") in (0, _LOOPBACK_IFINDEX)
    return (level, kind) in _PLAIN_CONTROL


def _mute(udp: socket.socket) -> None:
    # The kernel complains that the socket is not connected, and shuts it down all the same.
    with contextlib.suppress(OSError):
        udp.shutdown(socket.SHUT_WR)


def check_muting() -> None:
    """Makes sure that a UDP socket which is shut for writing cannot send. No manual promises that."""
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind((RESOLVER, 0))
        _mute(udp)
        try:
            udp.sendto(b"?", socket.MSG_NOSIGNAL, udp.getsockname())
        except BrokenPipeError:
            return
    raise WallError("this kernel lets a closed UDP socket send. Let pinfold make user namespaces.")


def _send_as(muted: socket.socket, host: str, port: int, data: bytes, control: list[Control]) -> None:
    """Sends from a second socket on the muted one's port. Replies go to the first, as the closer match."""
    destination = plain_address(host)
    reuse = muted.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)
    with socket.socket(
        socket.AF_INET if destination.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM
    ) as second:
        for each in (muted, second):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            second.bind(("", muted.getsockname()[1]))
        finally:
            muted.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        for option in _CARRIED_OPTIONS[destination.version]:
            with contextlib.suppress(OSError):  # An IPv4 socket has no IPv6 options.
                second.setsockopt(*option, muted.getsockopt(*option))
        second.sendmsg([data], control, socket.MSG_DONTWAIT, (str(destination), port))


class _SlotRequest(NamedTuple):
    """A `socket` call that waits for a free slot, and the socket that it will get."""

    call: TrappedCall
    made: socket.socket
    flags: int


def _usable_slots(thread: int) -> list[int]:
    """The slots that lie within the thread's limit, and well above the numbers that it uses.

    Injecting a descriptor would close any file that another thread had just opened under that number.
    """
    try:
        limit, _ = resource.prlimit(thread, resource.RLIMIT_NOFILE)
    except OSError:
        return []
    return [
        block + slot
        for block in range(0, min(limit, _BLOCKS * SLOT_BLOCK), SLOT_BLOCK)
        if not processes.is_in_use(thread, block + DATAGRAM_SLOTS.start - _MARGIN)
        for slot in DATAGRAM_SLOTS
        if block + slot < limit
    ]


class Slots:
    """Gives each UDP socket a slot: one of the descriptor numbers on which the filter traps sends.

    Slots are few, and each look-up of a name takes one. So a program with many threads waits its turn.
    """

    def __init__(self, network: HostNetwork, enforcer: Enforcer) -> None:
        self._enforcer = enforcer
        self._network = network
        self._queues: dict[int, collections.deque[_SlotRequest]] = collections.defaultdict(collections.deque)
        self._deadlines: dict[int, float] = {}
        # The last process to be refused. It does not wait again until it has freed a number.
        self._hoarder = 0

    def __bool__(self) -> bool:
        return bool(self._queues)

    def place(self, call: TrappedCall, made: socket.socket, flags: int) -> Outcome:
        """Takes `made` over, and answers the call with it, now or later."""
        status = processes.Status(call.thread)
        process = status.field(b"Tgid")
        may_free_one = status.field(b"Threads") > 1 and process != self._hoarder
        self._queues[process].append(_SlotRequest(call, socket.socket(fileno=made.detach()), flags))
        self._deadlines.setdefault(process, time.monotonic() + _PATIENCE_SECONDS * may_free_one)
        self._serve(process)
        return Disposition.LATER

    def review(self) -> None:
        for process in list(self._queues):
            self._serve(process)

    def _serve(self, process: int) -> None:
        queue = self._queues[process]
        while queue:
            call, made, flags = queue[0]
            usable = _usable_slots(call.thread) if call.is_waiting() else []
            slot = processes.first_free(call.thread, usable)
            if usable and not slot and time.monotonic() < self._deadlines[process]:
                return
            queue.popleft()
            with made:
                if usable and not slot:
                    self._hoarder = process
                elif process == self._hoarder:
                    self._hoarder = 0
                if not slot:
                    if call.is_waiting():
                        self._enforcer.record_refusal(call, "socket", b"(UDP)", _NO_SLOT)
                    call.answer(-errno.EMFILE)
                    continue
                self._deadlines[process] = time.monotonic() + _PATIENCE_SECONDS
                if not call.answer(opened := self._network.hand_out(made, flags, slot)):
                    os.close(opened.descriptor)
        del self._queues[process], self._deadlines[process]


class Datagrams:
    """Handles `socket`, and the calls that send or receive on a slot."""

    def __init__(self, network: HostNetwork, slots: Slots, enforcer: Enforcer) -> None:
        self._enforcer = enforcer
        self._network = network
        self._slots = slots

    def handlers(self) -> dict[str, Handler]:
        on, send, receive, nameless = self._on_udp, self._send, self._receive, (0, 0)
        return {
            "socket": lambda call, a: self._create(call, *map(signed, a[:3])),
            "write": on(lambda call, udp, a: send(call, udp, Datagram(nameless, [(a[1], a[2])]))),
            "writev": on(lambda call, udp, a: send(call, udp, Datagram(nameless, _pieces(call, a[1], a[2])))),
            "sendto": on(
                lambda call, udp, a: send(call, udp, Datagram((a[4], signed(a[5])), [(a[1], a[2])]), a[3])
            ),
            "sendmsg": on(lambda call, udp, a: send(call, udp, _message(call, a[1]), a[2])),
            "sendmmsg": on(lambda call, udp, a: self._send_batch(call, udp, a[1], signed(a[2]), a[3])),
            "recvfrom": on(lambda call, udp, a: receive(call, udp, a[3], a[5], self._plain_buffer(call, a))),
            "recvmsg": on(lambda call, udp, a: self._receive_message(call, udp, a[1], a[2])),
        }

    def _create(self, call: TrappedCall, family: int, kind: int, protocol: int) -> Outcome:
        made = socket.socket(fileno=libc.syscall("socket", family, kind | socket.SOCK_CLOEXEC, protocol))
        with made:
            if not (made.family in INTERNET and made.type == socket.SOCK_DGRAM):
                return self._network.hand_out(made, kind)
            keep_to_loopback(made)
            _mute(made)
            return self._slots.place(call, made, kind)

    def _on_udp(self, act: Callable[[TrappedCall, socket.socket, list[int]], Outcome]) -> Handler:
        def handle(call: TrappedCall, arguments: list[int]) -> Outcome:
            try:
                connection = socket_of(self._network, call, signed(arguments[0]))
            except OSError:
                return Disposition.CONTINUE
            with connection:
                is_udp = connection.family in INTERNET and connection.type == socket.SOCK_DGRAM
                return act(call, connection, arguments) if is_udp else Disposition.CONTINUE

        return handle

    def _send(self, call: TrappedCall, udp: socket.socket, message: Datagram, flags: int = 0) -> int:
        """Sends one datagram for the tree, and only to a loopback port that the tree may reach."""
        control = _control_messages(call, *message.control)
        if (
            flags & socket.MSG_MORE
            or udp.getsockopt(_UDP, _UDP_CORK)
            or not all(map(_stays_on_loopback, control))
        ):
            self._enforcer.refuse(call, "socket", b"(UDP)", _UNSENDABLE)
        if sum(length for _, length in message.pieces) > _LARGEST_DATAGRAM:
            fail(errno.EMSGSIZE)
        data = b"".join(call.memory(*piece) for piece in message.pieces)
        if all(message.name):
            address = self._network.redirect("udp", addresses.copy(call, *message.name))
            host, port = addresses.destination(address) or fail(errno.EINVAL)
        else:
            try:
                host, port = udp.getpeername()[:2]
            except OSError:
                fail(errno.EDESTADDRREQ)
        if not plain_address(host).is_loopback:
            fail(errno.ENETUNREACH)
        if not udp.getsockname()[1]:
            udp.bind(("", 0))
        self._network.ports.add("udp", udp)
        # As with any datagram for a closed port, the sender is not told.
        if self._network.reaches("udp", host, port):
            _send_as(udp, host, port, data, control)
        return len(data)

    def _send_batch(self, call: TrappedCall, udp: socket.socket, headers: int, count: int, flags: int) -> int:
        sent = 0
        try:
            for header in range(headers, headers + min(count, _UIO_MAXIOV) * _BATCH_STEP, _BATCH_STEP):
                length = self._send(call, udp, _message(call, header), flags)
                call.write([(header + _HEADER.size, struct.pack("I", length))])
                sent += 1
        except OSError:
            if not sent:
                raise
        return sent

    def _plain_buffer(self, call: TrappedCall, a: list[int]) -> Datagram:
        room = struct.unpack("I", call.memory(a[5], 4))[0] if a[4] else 0
        return Datagram((a[4], room), [(a[1], a[2])])

    def _receive_message(self, call: TrappedCall, udp: socket.socket, header: int, flags: int) -> Outcome:
        outcome = self._receive(call, udp, flags, header + _NAME_LENGTH_AT, _message(call, header))
        if outcome is not Disposition.CONTINUE:
            call.write([(header + _CONTROL_LENGTH_AT, bytes(12))])
        return outcome

    def _receive(
        self, call: TrappedCall, udp: socket.socket, flags: int, name_length: int, into: Datagram
    ) -> Outcome:
        """Receives pinfold's DNS answers as if from port 53, since musl and dig drop any other."""
        if flags & ~socket.MSG_DONTWAIT & 0xFFFFFFFF or not (all(into.name) and into.pieces):
            return Disposition.CONTINUE
        try:
            data, sender = udp.recvfrom(_LARGEST_DATAGRAM, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return Disposition.CONTINUE
        start, room = into.pieces[0]
        if sender[1] != self._network.dns_ports["udp"] or len(data) > room:
            return Disposition.CONTINUE
        udp.recv(1, socket.MSG_DONTWAIT)
        name = addresses.internet(udp.family, RESOLVER, 53)
        call.write(
            [(start, data), (into.name[0], name[: into.name[1]]), (name_length, struct.pack("I", len(name)))]
        )
        return len(data)

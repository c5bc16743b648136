"""Undoes the side effect of tracing: a signal that a traced process ignores wakes it all the same.

Most calls then restart by themselves. But some waits fail with EINTR though no handler runs, and a transfer
that has begun returns a short count (see signal(7)). The tracer rewinds the thread to such a call, follows
the repeat with PTRACE_SYSCALL, and gives the thread its registers back with the result of both together.

Nothing tells how long a wait had lasted, so its time-out starts again, at the first such signal only.
The tracer's own PTRACE_INTERRUPT wakes a thread in the same way, and so does any SIGCONT to its process.
"""

import contextlib
import enum
import errno
import math
import os
import signal
import socket
import stat
import time

from fsguard.linux.gate.call import NAMES, signed
from fsguard.linux.gate.processes import Status
from fsguard.linux.gate.returns import Returns
from fsguard.linux.kernel import ptrace
from fsguard.linux.kernel.ptrace import Registers, Return

_IGNORED_BY_DEFAULT = sum(
    1 << it - 1 for it in (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
)
_EPOLLS = ("epoll_wait", "epoll_pwait", "epoll_pwait2")
# Which argument points to the time-out, a `struct timespec`.
_TIMESPECS = {"epoll_pwait2": 3, "rt_sigtimedwait": 2, "semtimedop": 3, "io_getevents": 4}
_WAITS = {*_EPOLLS, *_TIMESPECS, "semop"}
# The transfers, each with the argument that is its size.
_SIZES = {
    **dict.fromkeys(("read", "write", "sendto", "recvfrom"), 2),
    **{"getrandom": 1, "sendfile": 3, "splice": 4, "copy_file_range": 4},
}
# Those from one descriptor to another, each with the argument that is written to.
_COPIES = {"sendfile": 0, "splice": 2, "copy_file_range": 2}
# Those that take an array of `struct iovec`, each with the call that transfers one element.
_VECTORED = {"readv": "read", "writev": "write", "sendmsg": "sendto", "recvmsg": "recvfrom"}
_FLAGS = {"sendto": 3, "recvfrom": 3, "sendmsg": 2, "recvmsg": 2}
# Besides the waits, these fail with EINTR on a socket that has a time-out.
CALLS = {*_WAITS, *_SIZES, *_VECTORED, "accept", "accept4", "sendmmsg", "recvmmsg"}
_MSG_IOV, _MSG_IOVLEN, _MSG_CONTROL, _IOVEC_BYTES, _IOV_MAX = 16, 24, 32, 16, 1024
_STREAMS = (b"TCP", b"MPTCP", b"UNIX-STREAM")
# /dev/zero, /dev/full, /dev/random and /dev/urandom.
_ENDLESS = [os.makedev(1, minor) for minor in (5, 7, 8, 9)]
# An event loop takes EINTR in its stride, and its timers would be late by up to the whole time-out.
_LONGEST_EPOLL_SECONDS = 1.0
_OVERDUE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 3600.0


def can_block(thread: int, descriptor: int) -> bool:
    try:
        with open(b"%d/fdinfo/%d" % (thread, descriptor), "rb") as facts:
            flags = int(facts.read().partition(b"flags:")[2].split()[0], 8)
    except OSError:
        return False
    return not flags & os.O_NONBLOCK and not os.path.isfile(b"%d/fd/%d" % (thread, descriptor))


def _ignored(thread: int) -> int:
    """The mask of the signals that the thread's process ignores."""
    status = Status(thread)
    return _IGNORED_BY_DEFAULT & ~status.field(b"SigCgt", 16) | status.field(b"SigIgn", 16)


def _link(thread: int, argument: int) -> bytes:
    return b"%d/fd/%d" % (thread, signed(argument))


def _is_on_socket(thread: int, name: str, arguments: list[int]) -> bool:
    ends = {0, _COPIES.get(name, 0)} if name != "getrandom" else ()
    return any(stat.S_ISSOCK(os.stat(_link(thread, arguments[it])).st_mode) for it in ends)


def _time_out(thread: int, name: str, arguments: list[int]) -> float:
    """A wait's time-out in seconds."""
    if name in _TIMESPECS:
        address = arguments[_TIMESPECS[name]]
        return ptrace.peek(thread, address) + ptrace.peek(thread, address + 8) / 1e9 if address else math.inf
    return signed(arguments[3]) / 1000 if name in _EPOLLS and signed(arguments[3]) >= 0 else math.inf


def _would_go_on(thread: int, name: str, arguments: list[int], flags: int) -> bool:
    """Whether this transfer to or from memory, left alone, returns only when it is whole."""
    link = _link(thread, arguments[0])
    if name in ("read", "readv"):
        return stat.S_ISCHR((status := os.stat(link)).st_mode) and status.st_rdev in _ENDLESS
    if flags & socket.MSG_DONTWAIT or not can_block(thread, signed(arguments[0])):
        return False
    if name not in ("recvfrom", "recvmsg"):
        return True
    if flags & (socket.MSG_WAITALL | socket.MSG_PEEK) != socket.MSG_WAITALL:
        return False
    if name == "recvmsg" and ptrace.peek(thread, arguments[1] + _MSG_CONTROL):
        return False  # The repeat would drop a descriptor that came with the rest.
    return os.getxattr(link, "system.sockprotoname").startswith(_STREAMS)


def _buffers(thread: int, name: str, arguments: list[int]) -> list[tuple[int, int]]:
    """The address and size of each of a transfer's buffers."""
    address, count = arguments[1:3]
    if name not in _VECTORED:
        return [(address, count)]
    if name in ("sendmsg", "recvmsg"):
        address, count = ptrace.peek(thread, address + _MSG_IOV), ptrace.peek(thread, address + _MSG_IOVLEN)
    elements = range(address, address + min(count, _IOV_MAX) * _IOVEC_BYTES, _IOVEC_BYTES)
    return [(ptrace.peek(thread, it), ptrace.peek(thread, it + 8)) for it in elements]


def _rest_of(thread: int, name: str, first: Return) -> list[list[int]]:
    """The arguments of the calls that finish a transfer, one for each buffer that is left."""
    arguments, done, rest = list(first.arguments), first.result, []
    if name == "getrandom":
        return [[arguments[0] + done, arguments[1] - done, *arguments[2:]]]
    if name in _COPIES:
        # The kernel has moved the offsets on. A copy rightly ends when a pipe is empty or full.
        arguments[_SIZES[name]] -= done
        arguments[5] |= os.SPLICE_F_NONBLOCK if name == "splice" else 0
        return [] if stat.S_ISFIFO(os.stat(_link(thread, arguments[_COPIES[name]])).st_mode) else [arguments]
    flags = arguments[_FLAGS[name]] if name in _FLAGS else 0
    if _would_go_on(thread, name, arguments, flags):
        for address, size in _buffers(thread, name, arguments):
            if done < size:
                rest.append([arguments[0], address + done, size - done, flags, 0, 0])
            done = max(done - size, 0)
    return rest


class _Stage(enum.Enum):
    """How far a repeat has got."""

    REWOUND = enum.auto()
    ENTERED = enum.auto()
    # It has been cut short again, and the next stops show by what.
    INTERRUPTED = enum.auto()


class Repeat:
    """A call that is being made again. `first` is how it ended, and `rest` the arguments of what is to do."""

    def __init__(self, first: Return, rest: list[list[int]], deadline: float) -> None:
        self.first, self.rest, self.deadline = first, rest, deadline
        self.stage, self.transferred, name = _Stage.REWOUND, max(first.result, 0), NAMES[first.number]
        self.name = _VECTORED.get(name, name) if self.transferred else name
        # Whether a part has failed with EINTR. On a socket, only one with a time-out does.
        self.has_failed = first.result == -errno.EINTR
        # The thread's own signal mask, while it has another.
        self.mask: int | None = None

    def rewind(self, thread: int) -> None:
        self.stage = _Stage.REWOUND
        ptrace.rewind(thread, self.first, self.name, self.rest[0])

    def conclude(self, thread: int, last: int) -> int:
        """Gives the thread its registers back, with the result that the `last` part's makes for the whole."""
        result = self.transferred + max(last, 0) if self.transferred else last
        if result == -errno.EINTR and time.monotonic() >= self.deadline:
            result = 0 if self.name in (*_EPOLLS, "io_getevents") else -errno.EAGAIN
        if self.mask is not None:
            ptrace.set_signal_mask(thread, self.mask)
        ptrace.conclude(thread, self.first, result)
        return result


def _plan(thread: int, first: Return, ignored: int, former: Repeat | None) -> Repeat | None:
    name = NAMES[first.number]
    if name in _WAITS:
        seconds = _time_out(thread, name, first.arguments)
        if name in _EPOLLS and _LONGEST_EPOLL_SECONDS < seconds < math.inf:
            return None
        return Repeat(first, [first.arguments], former.deadline if former else time.monotonic() + seconds)
    is_on_socket = _is_on_socket(thread, name, first.arguments)
    if not (rest := _rest_of(thread, name, first) if first.result > 0 else [first.arguments] * is_on_socket):
        return None
    repeat = Repeat(first, rest, math.inf)
    repeat.has_failed |= bool(former and former.has_failed)
    if repeat.has_failed and is_on_socket:
        # Docker refuses the pidfd_getfd that would show the time-out. So the kernel keeps it, undisturbed.
        repeat.mask = ptrace.signal_mask(thread)
        ptrace.set_signal_mask(thread, repeat.mask | ignored)
    return repeat


class Repeats:
    """The calls that are being made again, by thread. For the tracer's thread, and for stopped threads."""

    def __init__(self, returns: Returns) -> None:
        self._returns = returns
        self._repeats: dict[int, Repeat] = {}

    def begin(self, thread: int, registers: Registers, signal_number: int, former: Repeat | None) -> bool:
        """Rewinds the thread, if only tracing has let this signal end its call. 0 is for a stop with none."""
        guess = ptrace.returned(registers)
        name, result = NAMES.get(guess.number, ""), guess.result
        is_short = result > 0 and (
            name in _VECTORED or (name in _SIZES and result < guess.arguments[_SIZES[name]])
        )
        # SIGPIPE is the write's own doing, and would come again.
        if not (signal_number != signal.SIGPIPE if is_short else name in CALLS and result == -errno.EINTR):
            return False
        with contextlib.suppress(OSError):
            ignored = _ignored(thread)
            if signal_number and not ignored >> signal_number - 1 & 1:
                return False
            first = self._returns.confirm(thread, guess)
            if first and (repeat := _plan(thread, first, ignored, former)):
                self._repeats[thread] = repeat
                repeat.rewind(thread)
        return thread in self._repeats

    def advance(self, thread: int) -> bool:
        """At a call's entry or exit. True if the thread must go on with PTRACE_SYSCALL."""
        repeat = self._repeats.get(thread)
        if not repeat or repeat.stage is _Stage.INTERRUPTED:
            return False
        if repeat.stage is _Stage.REWOUND:
            repeat.stage = _Stage.ENTERED
            return True
        last, arguments = ptrace.returned(ptrace.registers_of(thread)).result, repeat.rest.pop(0)
        size = arguments[_SIZES[repeat.name]] if repeat.transferred else 0
        if last == size and repeat.rest:
            repeat.transferred += last
            repeat.rewind(thread)
            return True
        result, repeat.stage = repeat.conclude(thread, last), _Stage.INTERRUPTED
        repeat.has_failed |= last == -errno.EINTR
        was_woken = last in (-errno.EINTR, -ptrace.ERESTARTSYS) or 0 < last < size
        if is_cut := was_woken if repeat.transferred else result == -errno.EINTR:
            # Another thread may take the signal meanwhile, and this one must stop all the same.
            ptrace.request(ptrace.INTERRUPT, thread)
        return is_cut

    def end(self, thread: int) -> Repeat | None:
        """At any other stop. Takes back a repeat that has not begun. `begin` can go on from the result."""
        repeat = self._repeats.pop(thread, None)
        if repeat and repeat.stage is _Stage.REWOUND:
            repeat.conclude(thread, -errno.EINTR)
        return repeat

    def forget(self, thread: int) -> None:
        self._repeats.pop(thread, None)
        self._returns.forget(thread)

    def expire(self) -> float:
        """Ends the waits whose time is up. Gives the seconds until this is due again."""
        pause, now = math.inf, time.monotonic()
        for thread, repeat in self._repeats.items():
            if repeat.stage is _Stage.INTERRUPTED:
                continue
            if now >= repeat.deadline:
                with contextlib.suppress(ProcessLookupError):
                    ptrace.request(ptrace.INTERRUPT, thread)
            pause = min(pause, max(repeat.deadline - now, _OVERDUE_SECONDS))
        return pause if pause == math.inf else min(pause, _LONGEST_PAUSE_SECONDS)

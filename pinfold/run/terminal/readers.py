"""Tells whether a program waits for input from a terminal, by Linux's /proc/PID/syscall. See proc(5).

A line that is passed on and never read is lost to the user's shell. The answer decides only who gets a line,
and is no part of the wall.
"""

import contextlib
import os
import re
import select
import struct
from collections.abc import Iterator

from fsguard.linux.kernel.syscalls import ARCHITECTURES
from pinfold.run.control import has_ended

_NAMES = {number: name for name, number in ARCHITECTURES[os.uname().machine].numbers.items()}
_CONTROLLING_TERMINAL = os.makedev(5, 0)
_MOST_DESCRIPTORS = 1024


def is_awaited(device: int, parent: int) -> bool:
    """Whether a descendant of `parent` waits to read this device. It is also so if /proc will not tell."""
    try:
        waiting = _read(f"/proc/{parent}/task/{parent}/children").split()
    except OSError:
        return not has_ended(parent)  # The relay outlasts the tree by a moment.
    for process in waiting:
        with contextlib.suppress(OSError):  # It has ended.
            for thread in os.listdir(tasks := f"/proc/{int(process)}/task"):
                if _waits_for(f"{tasks}/{thread}", device):
                    return True
                waiting += _read(f"{tasks}/{thread}/children").split()
    return False


def _read(path: str, size: int = -1, offset: int = 0) -> bytes:
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        return file.read(size)


def _waits_for(thread: str, device: int) -> bool:
    if _read(f"{thread}/stat").rpartition(b") ")[2][:1] != b"S":
        return False
    try:
        number, *arguments = _read(f"{thread}/syscall").split()
    except OSError:
        return b") S " in _read(f"{thread}/stat")
    if number.isdigit():
        name, first, second = _NAMES.get(int(number), ""), int(arguments[0], 16), int(arguments[1], 16)
        with contextlib.suppress(OSError, OverflowError, struct.error):  # It has gone on meanwhile.
            return any(_leads_to(thread, it, device) for it in _descriptors(thread, name, first, second))
    return False


def _descriptors(thread: str, call: str, first: int, second: int) -> Iterator[int]:
    """Those from which a system call with these arguments waits to read."""
    if call in ("read", "readv", "splice") or call.startswith("epoll_"):
        yield first
    elif call in ("poll", "ppoll", "restart_syscall"):  # A poll that was stopped goes on as the last.
        entries = _read(f"{thread}/mem", min(second, _MOST_DESCRIPTORS) * 8, first)
        yield from (it for it, events, _ in struct.iter_unpack("ihh", entries) if events & select.POLLIN)
    elif call in ("select", "pselect6") and second:
        count = min(first, _MOST_DESCRIPTORS)
        bits = int.from_bytes(_read(f"{thread}/mem", (count + 7) // 8, second), "little")
        yield from (it for it in range(count) if bits >> it & 1)


def _leads_to(thread: str, descriptor: int, device: int) -> bool:
    """Whether it is the terminal, or an epoll instance that watches it."""
    found = []
    with contextlib.suppress(OSError):
        watched = re.findall(rb"tfd: +(\d+)", _read(f"{thread}/fdinfo/{descriptor}"))
        found = [descriptor, *map(int, watched)]
    for each in found:
        with contextlib.suppress(OSError):
            if os.stat(f"{thread}/fd/{each}").st_rdev in (device, _CONTROLLING_TERMINAL):
                return True
    return False

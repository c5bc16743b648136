"""The tree's seccomp filter: which calls go to the gate, and which are refused outright."""

import errno
import os
import socket
import struct
from collections.abc import Iterable

from fsguard.linux import kernel
from fsguard.linux.features import Features
from fsguard.linux.syscalls import FIRST_UNKNOWN, Architecture

Program = list[tuple[int, int, int, int]]

ALLOW, NOTIFY, ERRNO, KILL = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000
_LOAD, _AND, _EQUAL, _AT_LEAST, _ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 1 << 3, 1 << 5

CHANGING_OPEN_FLAGS = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
# The gate hands out drafts of vetted files under these numbers, so that it sees them being closed
# without trapping every `close`. They lie below the usual descriptor limit of 1024.
DRAFT_SLOTS = range(992, 1008)

GATED = (
    *("connect", "bind", "execve", "execveat", "creat", "truncate"),
    *("mkdir", "mkdirat", "mknod", "mknodat", "symlink", "symlinkat", "link", "linkat"),
    *("unlink", "unlinkat", "rmdir", "rename", "renameat", "renameat2"),
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "lchown", "fchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat"),
    *("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"),
)
# These keep their flags in memory, or skip the filter altogether. Callers fall back on ENOSYS.
_ABSENT = ("clone3", "openat2", "io_uring_setup", "io_uring_enter", "io_uring_register", "uselib")
_FORBIDDEN = (
    *("mount", "umount2", "pivot_root", "chroot", "setns"),
    *("open_tree", "move_mount", "fsopen", "fsmount", "fspick", "mount_setattr"),
    *("add_key", "request_key", "keyctl", "syslog"),
    *("bpf", "perf_event_open", "userfaultfd", "fanotify_init", "open_by_handle_at"),
)
_CLONE_NEWUSER = 0x10000000
_PRIO_PGRP, _IOPRIO_WHO_PGRP = 1, 2

# Matched by type and number, the low 16 bits, so that no size or direction gives another spelling.
_FORBIDDEN_IOCTLS = (
    *(0x5412, 0x541C, 0x5423),  # TIOCSTI, TIOCLINUX and TIOCSETD can feed or cripple the terminal.
    # Flags, versions, verity and encryption change through a descriptor that is open for reading.
    *(0x6602, 0x6604, 0x7602, 0x5820, 0x6613, 0x6685, 0x7211),
    # btrfs and bcachefs make and remove subvolumes without asking Landlock.
    *(0x9401, 0x940E, 0x940F, 0x9417, 0x9418, 0x941A, 0x943F, 0xBC10, 0xBC11),
)
# Other families, vsock above all, can reach past a network namespace.
_FAMILIES = (socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
_SOCKET_TYPE_MASK = 0xF


def _give(action: int) -> Program:
    return [(_RETURN, 0, 0, action)]


def _argument(index: int) -> Program:
    """Loads the low half only, which is all that the kernel reads of an `int`."""
    return [(_LOAD, 0, 0, 16 + 8 * index)]


def _when(test: int, value: int, then: Program) -> Program:
    return [(test, 0, len(then), value), *then]


def _among(values: Iterable[int], action: int) -> Program:
    return [step for value in values for step in _when(_EQUAL, value, _give(action))]


def _open(flags_index: int, trap_reads: bool) -> Program:
    # An O_PATH descriptor gives no access, and cannot be injected.
    start = _argument(flags_index) + _when(_ANY_BIT, os.O_PATH, _give(ALLOW))
    if trap_reads:
        return start + _give(NOTIFY)
    return start + _when(_ANY_BIT, CHANGING_OPEN_FLAGS, _give(NOTIFY)) + _give(ALLOW)


def _socket(features: Features) -> Program:
    unix = _give(ALLOW)
    if not features.unix_paths:
        # A datagram socket can name any host socket in `sendmsg`, and this Landlock cannot stop it.
        connected = _among((socket.SOCK_STREAM, socket.SOCK_SEQPACKET), ALLOW)
        unix = [*_argument(1), (_AND, 0, 0, _SOCKET_TYPE_MASK), *connected, *_give(ERRNO | errno.EACCES)]
    others = _among(_FAMILIES, ALLOW) + _give(ERRNO | errno.EAFNOSUPPORT)
    return _argument(0) + _when(_EQUAL, socket.AF_UNIX, unix) + others


def _rules(features: Features, trap_reads: bool) -> dict[str, Program]:
    refuse = ERRNO | errno.EPERM
    no_user_namespace = _argument(0) + _when(_ANY_BIT, _CLONE_NEWUSER, _give(refuse)) + _give(ALLOW)
    draft = _when(_AT_LEAST, DRAFT_SLOTS.stop, _give(ALLOW)) + _when(
        _AT_LEAST, DRAFT_SLOTS.start, _give(NOTIFY)
    )
    # The gate cannot read the arguments of an undumpable process, so that request succeeds unheeded.
    stay_dumpable = _argument(1) + _among([0], ERRNO) + _give(ALLOW)
    return {
        "close": _argument(0) + draft + _give(ALLOW),
        "openat": _open(2, trap_reads),
        "open": _open(1, trap_reads),
        "ioctl": [*_argument(1), (_AND, 0, 0, 0xFFFF), *_among(_FORBIDDEN_IOCTLS, refuse), *_give(ALLOW)],
        "socket": _socket(features),
        "socketpair": _socket(features),
        "clone": no_user_namespace,
        "unshare": no_user_namespace,
        "prctl": _argument(0) + _when(_EQUAL, kernel.PR_SET_DUMPABLE, stay_dumpable) + _give(ALLOW),
        # The command's process group may hold processes outside the sandbox.
        "setpriority": _argument(0) + _among([_PRIO_PGRP], refuse) + _give(ALLOW),
        "ioprio_set": _argument(0) + _among([_IOPRIO_WHO_PGRP], refuse) + _give(ALLOW),
        **dict.fromkeys(GATED, _give(NOTIFY)),
        **dict.fromkeys(_ABSENT, _give(ERRNO | errno.ENOSYS)),
        **dict.fromkeys(_FORBIDDEN, _give(refuse)),
    }


def compile_filter(architecture: Architecture, features: Features, trap_reads: bool) -> bytes:
    # A 32-bit call has other numbers, so it must not reach the rules. x32 numbers are above FIRST_UNKNOWN.
    program = [(_LOAD, 0, 0, 4), (_EQUAL, 1, 0, architecture.audit_code), *_give(KILL), (_LOAD, 0, 0, 0)]
    program += _when(_AT_LEAST, FIRST_UNKNOWN, _give(ERRNO | errno.ENOSYS))
    for name, rule in _rules(features, trap_reads).items():
        if name in architecture.numbers:
            program += _when(_EQUAL, architecture.numbers[name], rule)
    return b"".join(struct.pack("HBBI", *step) for step in program + _give(ALLOW))


def install(code: bytes, features: Features) -> int:
    """Filter the calling thread, and return the descriptor on which its trapped calls arrive."""
    flags = _NEW_LISTENER | (_WAIT_KILLABLE_RECV if features.killable_wait else 0)
    description = struct.pack("HP", len(code) // 8, kernel.address_of(code))
    return kernel.syscall("seccomp", _SET_MODE_FILTER, flags, description)

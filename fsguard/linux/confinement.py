"""Confines one of pinfold's own processes, or a program that parses for it, to what it is given.

Seccomp allows a short list of system calls, with no way to signal or trace a process, to write a file or to
reach a unix socket by its name. Landlock, where the kernel has it, also bounds what can be read and run.
"""

import contextlib
import fcntl
import os
import signal
import socket
import stat
import struct
import termios
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fsguard.linux.kernel import bpf, libc
from fsguard.linux.kernel.bpf import (
    ABSENT,
    ALLOW,
    ANY_BIT,
    EQUAL,
    ERRNO,
    REFUSE,
    Program,
    among,
    argument,
    give,
    unless,
    when,
)

if TYPE_CHECKING:
    import subprocess

_HARMLESS = """
    read write readv writev pread64 lseek close dup pipe2 poll ppoll
    stat lstat fstat newfstatat statx getdents64 readlink readlinkat access faccessat getcwd
    mmap munmap mremap mprotect madvise brk futex sched_yield getrandom uname
    clock_gettime gettimeofday nanosleep clock_nanosleep restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack
    getpid gettid getuid geteuid getgid getegid exit exit_group
"""
_SERVING = """
    recvfrom recvmsg splice epoll_create1 epoll_ctl epoll_wait epoll_pwait
    getsockname getpeername getsockopt setsockopt shutdown
"""
_DIALLING = "connect bind listen accept4"
# What `subprocess`, the loader and a new thread do.
_STARTING = """
    vfork dup2 dup3 chdir close_range execve wait4
    arch_prctl set_tid_address set_robust_list rseq sched_getaffinity
"""
# CLONE_PARENT, and those for new namespaces.
_UNUSUAL_CLONE = 0x7E028000
# The call returns 0, and does nothing.
_FEIGN = ERRNO | 0
_LOADERS_LISTS = ("/etc/ld.so.cache", f"/etc/ld-musl-{libc.MACHINE}.path")
_FILE_CONTROLS = (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL, fcntl.F_DUPFD_CLOEXEC)
_F_SETPIPE_SZ, _MSG_FASTOPEN, _SOCK_TYPE_MASK, _SECCOMP_SET_MODE_FILTER = 1031, 0x20000000, 0xF, 1

_LANDLOCK_CREATE_RULESET_VERSION, _LANDLOCK_RULE_PATH_BENEATH = 1, 1
_LANDLOCK_EXECUTE, _LANDLOCK_READ_FILE, _LANDLOCK_READ_DIR = 1, 1 << 2, 1 << 3
_READ = _LANDLOCK_READ_FILE | _LANDLOCK_READ_DIR
# Those of Landlock's first version. Seccomp refuses the calls that later ones govern.
_LANDLOCK_FILE_RIGHTS = (1 << 13) - 1


def _only(index: int, values: Iterable[int], mask: int | None = None) -> Program:
    return argument(index, mask) + among(values, ALLOW) + give(REFUSE)


def _without(index: int, flags: int) -> Program:
    return argument(index) + when(ANY_BIT, flags, give(REFUSE)) + give(ALLOW)


def _common_rules() -> dict[str, Program]:
    return {
        **dict.fromkeys(_HARMLESS.split(), give(ALLOW)),
        "fcntl": _only(1, (*_FILE_CONTROLS, _F_SETPIPE_SZ)),
        "ioctl": _only(1, (termios.FIONBIO, termios.FIOCLEX, termios.FIONCLEX)),
        "prlimit64": _only(0, [0]),
    }


def rules(dials: bool) -> dict[str, Program]:
    """For one of pinfold's own processes: what becomes of each call that may pass, by its name."""
    changing = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
    table = {
        **_common_rules(),
        **dict.fromkeys(_SERVING.split(), give(ALLOW)),
        # With MSG_FASTOPEN, sending connects.
        "sendto": _without(3, _MSG_FASTOPEN),
        "sendmsg": _without(2, _MSG_FASTOPEN),
        "open": _without(1, changing),
        "openat": _without(2, changing),
        # A pair of stream sockets stays connected for good. A datagram socket could send to any path.
        "socketpair": _only(1, [socket.SOCK_STREAM], _SOCK_TYPE_MASK),
    }
    if dials:
        table |= dict.fromkeys(_DIALLING.split(), give(ALLOW))
        table["socket"] = _only(0, (socket.AF_INET, socket.AF_INET6))
    return table


def program_rules(group: int) -> dict[str, Program]:
    """The same for a program, and the thread that starts it. Its processes cannot leave their `group`.

    Git dies unless it can open /dev/null for writing, and a filter sees no path. So such a call opens
    nothing, and gives the standard input, which cannot be closed. That holds without Landlock too.
    """

    def opening(index: int) -> Program:
        refusal = when(ANY_BIT, os.O_CREAT | os.O_TRUNC, give(REFUSE))
        return argument(index) + refusal + when(ANY_BIT, os.O_ACCMODE, give(_FEIGN)) + give(ALLOW)

    return {
        **_common_rules(),
        **dict.fromkeys(_STARTING.split(), give(ALLOW)),
        "open": opening(1),
        "openat": opening(2),
        "close": argument(0) + among([0], _FEIGN) + give(ALLOW),
        "clone": _without(0, _UNUSUAL_CLONE),
        "clone3": give(ABSENT),  # A filter cannot read its flags. The C library then uses `clone`.
        "setpgid": _only(1, [group]),
    }


def _filter_calls(table: Mapping[str, Program]) -> None:
    numbers = libc.ARCHITECTURE.numbers
    program = bpf.ARCHITECTURE + unless(EQUAL, libc.ARCHITECTURE.audit_code, give(bpf.KILL)) + bpf.NUMBER
    for name, rule in table.items():
        if name in numbers:
            program += when(EQUAL, numbers[name], rule)
    code = bpf.assemble(program + give(REFUSE))
    description = struct.pack("HP", len(code) // 8, libc.address_of(code))
    libc.syscall("seccomp", _SECCOMP_SET_MODE_FILTER, 0, description)


def _bound_files(grants: Mapping[str, int], pin: Callable[[bytes], int]) -> None:
    """Takes the rights beneath each path, and what opens one."""
    try:
        libc.syscall("landlock_create_ruleset", 0, 0, _LANDLOCK_CREATE_RULESET_VERSION)
    except OSError:
        return  # A run on such a kernel has stopped already, unless the user has accepted the losses.
    attributes = struct.pack("Q", _LANDLOCK_FILE_RIGHTS)
    ruleset = libc.syscall("landlock_create_ruleset", attributes, len(attributes), 0)
    for path, rights in grants.items():
        with contextlib.suppress(OSError):  # Granting less is safe.
            descriptor = pin(os.fsencode(path))
            is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
            rule = struct.pack("=Qi", rights if is_folder else rights & ~_LANDLOCK_READ_DIR, descriptor)
            libc.syscall("landlock_add_rule", ruleset, _LANDLOCK_RULE_PATH_BENEATH, rule, 0)
            os.close(descriptor)
    libc.syscall("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)


def confine(readable: Iterable[str], dials: bool) -> None:
    """Call this while the process has one thread. It can start no other afterwards."""
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    libc.drop_capabilities()
    _bound_files(dict.fromkeys(readable, _READ), lambda path: os.open(path, os.O_PATH))
    libc.prctl(libc.PR_SET_DUMPABLE, 0)
    _filter_calls(rules(dials))


def start_confined(
    program: str, arguments: Sequence[str], code: Sequence[str], readable: Sequence[str], **options: Any
) -> "subprocess.Popen[bytes]":
    """Starts a program that can run only `code`, and read only that and `readable`. All are real paths.

    The options are those of `Popen`, with a `process_group` that exists, and streams that are open or pipes.
    Capabilities, Landlock and seccomp are each thread's own. So a thread confines itself, starts the program
    and ends, which needs neither a fork of this process nor a fresh Python.
    """
    import subprocess
    import threading

    outcome: list[subprocess.Popen[bytes] | Exception] = []
    # Without `close_range`, Python lists its descriptors in /proc, or else tries every possible number.
    grants = {"/proc": _LANDLOCK_READ_DIR, **dict.fromkeys(code, _READ | _LANDLOCK_EXECUTE)}
    grants |= dict.fromkeys([*readable, *map(os.path.realpath, _LOADERS_LISTS)], _READ)

    def start() -> None:
        try:
            libc.drop_capabilities()
            # A sandbox may have swapped a link in since the paths were judged.
            _bound_files(grants, lambda path: libc.open_without_links(libc.AT_FDCWD, path, os.O_PATH))
            _filter_calls(program_rules(options["process_group"]))
            outcome.append(subprocess.Popen(arguments, executable=program, **options))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=start, name="confined")
    thread.start()
    thread.join()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]

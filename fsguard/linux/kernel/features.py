"""What this kernel can do, from one table."""

import errno
import functools
import os
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any, Literal, NamedTuple

from fsguard.linux.kernel import libc
from fsguard.linux.kernel._abi import ffi
from fsguard.wall import WallError

OLDEST_LINUX = (5, 15)
_LANDLOCK_CREATE_RULESET_VERSION, _LANDLOCK_CREATE_RULESET_ERRATA = 1, 2
_SIGNAL_ERRATUM = 1 << 1
_PTRACE_INTERRUPT = 0x4207
SECCOMP_SET_MODE_FILTER = 1
# SECCOMP_FILTER_FLAG_*, of Linux 5.0, 5.19 and 7.4.
NEW_LISTENER, WAIT_KILLABLE_RECV, RESTART_BEFORE_RECV = 1 << 3, 1 << 5, 1 << 6
_YAMA = "/proc/sys/kernel/yama/ptrace_scope"

# "off" leaves every call to Python. "report" has the gate say on stderr, as it ends, who served how many.
CORE_SWITCH = "PINFOLD_C_CORE"
CoreAbsence = Literal["", "not built", "switched off", "kernel too old"]
Restarts = Literal["kernel", "tracer", "none"]
CORE_ADVICE: dict[CoreAbsence, str] = {
    "not built": "Install a C compiler and then pinfold again, or install the manylinux wheel.",
    "switched off": f"Unset {CORE_SWITCH}.",
    "kernel too old": "It needs Linux 5.19 or later.",
}


class Features(NamedTuple):
    """What the kernel, a container around pinfold and this installation let a wall use."""

    # The version of its interface, or 0 without Landlock.
    landlock: int
    # Landlock governs links and renames between folders, truncation, and TCP ports.
    refer: bool
    truncate: bool
    ports: bool
    # Landlock keeps signals and abstract sockets inside the tree.
    scopes: bool
    # Landlock governs unix sockets reached by path, addressed datagrams included.
    unix_paths: bool
    # A signal cannot interrupt a call that the gate has begun.
    killable_wait: bool
    # Who makes a call again that a signal has ended before the gate had it. "none" if ptrace is refused.
    restarts: Restarts
    # A trapped call hands its CPU straight to the gate.
    synchronous_wake: bool
    # A thread that waits for a trapped call wakes when the last process under the filter has gone.
    wakes_at_hang_up: bool
    # The gate can take a copy of the tree's sockets. Docker's default filter refuses that.
    copies_descriptors: bool
    # The loaded C core, or else None and why. It needs `killable_wait`, as it cannot replay a call.
    core: Any
    core_absence: CoreAbsence

    @property
    def receivers(self) -> int:
        """The gate's threads for each command."""
        return 2 if self.core else 0


def features_of(
    release: tuple[int, int],
    landlock: int,
    signal_erratum_fixed: bool = True,
    copies: bool = True,
    core: Any = None,
    switched_off: bool = False,
    restarts: Restarts = "tracer",
) -> Features:
    """What a kernel offers, from its release, its Landlock ABI and the results of the probes."""
    absence: CoreAbsence = ""
    if release < (5, 19):
        absence = "kernel too old"
    elif switched_off or not core:
        absence = "switched off" if switched_off else "not built"
    return Features(
        landlock=landlock,
        refer=landlock >= 2,
        truncate=landlock >= 3,
        ports=landlock >= 4,
        # Before the erratum's fix, scoped threads of one process could not signal each other.
        scopes=landlock >= 6 and signal_erratum_fixed,
        unix_paths=landlock >= 9,
        killable_wait=release >= (5, 19),
        restarts=restarts,
        synchronous_wake=release >= (6, 6),
        wakes_at_hang_up=release >= (6, 11),
        copies_descriptors=copies,
        core=None if absence else core,
        core_absence=absence,
    )


def _ask_landlock(question: int) -> int:
    try:
        return libc.syscall("landlock_create_ruleset", 0, 0, question)
    except OSError:
        return 0


def _copies_descriptors() -> bool:
    try:
        with open(libc.syscall("pidfd_open", os.getpid(), 0), "rb", buffering=0) as own:
            os.close(libc.syscall("pidfd_getfd", own.fileno(), own.fileno(), 0))
    except OSError:
        return False
    return True


def _error_of(name: str, *arguments: int) -> int | None:
    try:
        libc.syscall(name, *arguments)
    except OSError as error:
        return error.errno
    return None


def _who_restarts() -> Restarts:
    """Both calls fail anyway. seccomp checks its flags before it reads the filter, and no thread has id 0."""
    flags = NEW_LISTENER | WAIT_KILLABLE_RECV | RESTART_BEFORE_RECV
    if _error_of("seccomp", SECCOMP_SET_MODE_FILTER, flags, 0) == errno.EFAULT:
        return "kernel"
    return "tracer" if _error_of("ptrace", _PTRACE_INTERRUPT, 0, 0, 0) == errno.ESRCH else "none"


def _load_core() -> Any:
    """A wheel names it `_core.so`, which serves every Python.

    In a checkout it can be older than its sources. One that lacks a function counts as not built.
    """
    stem = os.path.join(os.path.dirname(os.path.dirname(__file__)), "gate/fastpath/_core")
    core = next((ffi.dlopen(stem + it) for it in EXTENSION_SUFFIXES if os.path.exists(stem + it)), None)
    try:
        return core if all(getattr(core, name) for name in dir(core) if name.startswith("core_")) else None
    except ffi.error:
        return None


def _check_gate_can_see() -> None:
    """The gate reads each trapped call's arguments from the caller's memory and its /proc folder."""
    if not os.path.exists("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
        raise WallError("the sandbox needs this PID namespace's own /proc. Mount one.")
    if os.path.exists(_YAMA):
        with open(_YAMA, "rb") as scope:
            if int(scope.read()) > 1:
                raise WallError(
                    "the sandbox must read its own children's memory, which this kernel forbids. "
                    "Set the sysctl kernel.yama.ptrace_scope to 1."
                )


@functools.cache
def probe() -> Features:
    """Asks the kernel, once for each process. Raises WallError if no wall can stand here."""
    text = os.uname().release
    major, minor = text.replace("-", ".").split(".")[:2]
    release = (int(major), int(minor))
    if release < OLDEST_LINUX:
        raise WallError(f"the sandbox needs Linux 5.15 or later, and this is {text}. Upgrade the kernel.")
    _check_gate_can_see()
    erratum_fixed = bool(_ask_landlock(_LANDLOCK_CREATE_RULESET_ERRATA) & _SIGNAL_ERRATUM)
    landlock, off = _ask_landlock(_LANDLOCK_CREATE_RULESET_VERSION), os.environ.get(CORE_SWITCH) == "off"
    return features_of(
        release,
        landlock,
        erratum_fixed,
        _copies_descriptors(),
        None if off else _load_core(),
        off,
        _who_restarts(),
    )

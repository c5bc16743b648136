"""`open` in its forms."""

import errno
import os
import stat

from fsguard.linux.gate import processes
from fsguard.linux.gate.call import Disposition, OpenedFile, Outcome, TrappedCall
from fsguard.linux.gate.calls.hard_links import HardLinks
from fsguard.linux.gate.calls.vetted import VettedFiles
from fsguard.linux.gate.enforcer import OOM_RANK, Enforcer
from fsguard.linux.gate.hooks import FileHooks
from fsguard.linux.gate.resolver import PathResolver, Place, identity
from fsguard.linux.gate.waits import Waits
from fsguard.linux.kernel import libc
from fsguard.linux.kernel.libc import AT_FDCWD, fail
from fsguard.linux.kernel.seccomp import CHANGING_OPEN_FLAGS
from fsguard.rules.verdict import Verdict

# The kernel's VALID_OPEN_FLAGS. `openat2` refuses the other bits, which `open` ignores.
_KNOWN_FLAGS = 0o37777703
# The kernel's __O_TMPFILE.
_UNNAMED = os.O_TMPFILE & ~os.O_DIRECTORY
_CONTROLLING_TERMINAL = os.makedev(5, 0)
_PSEUDO_TERMINAL_MAJOR = 136


def _check_flags(flags: int) -> None:
    """Raises for the flags that the kernel refuses before it looks at the path."""
    if flags & os.O_CREAT and flags & os.O_DIRECTORY:
        fail(errno.EINVAL)
    if flags & _UNNAMED and not (flags & os.O_DIRECTORY and flags & os.O_ACCMODE):
        fail(errno.EINVAL)


def _check_type(place: Place, flags: int) -> None:
    """Raise what the kernel would before it looks at permissions, so that no probe is logged as a block."""
    creating = flags & os.O_CREAT
    if creating and place.slash:
        fail(errno.EISDIR)
    if creating and place.status is None:
        return
    place.existing()
    if creating and flags & os.O_EXCL:
        fail(errno.EEXIST)
    if flags & os.O_DIRECTORY and place.type != stat.S_IFDIR:
        fail(errno.ENOTDIR)
    if place.type == stat.S_IFLNK:
        fail(errno.ELOOP)
    if place.type == stat.S_IFDIR and flags & CHANGING_OPEN_FLAGS and not flags & _UNNAMED:
        fail(errno.EISDIR)


def _open(place: Place, flags: int, mode: int) -> int:
    flags = flags & _KNOWN_FLAGS | os.O_NOCTTY
    if not place.name:
        return os.open(place.pin(), flags & ~os.O_NOFOLLOW, mode)
    mode = mode & 0o7777 if flags & (os.O_CREAT | _UNNAMED) else 0
    return libc.open_without_links(place.descriptor, place.name, flags, mode)


def _terminal_of(call: TrappedCall) -> bytes:
    """The caller's controlling terminal. If the gate opened /dev/tty for it, that would be the gate's."""
    with open(b"%d/stat" % call.thread, "rb") as file:
        device = int(file.read().rpartition(b")")[2].split()[4])
    for path in (b"/dev/console", b"/dev/pts/%d" % os.minor(device), b"/dev/tty%d" % os.minor(device)):
        inner = path.startswith(b"/dev/pts/") and os.major(device) == _PSEUDO_TERMINAL_MAJOR
        if os.path.exists(path) and (os.stat(path).st_rdev == device or inner):
            return path
    fail(errno.ENXIO)


class Opening:
    """Decides on an `open`, and mostly performs it too: the caller gets a descriptor that the gate opened."""

    def __init__(
        self,
        resolver: PathResolver,
        enforcer: Enforcer,
        vetted: VettedFiles,
        links: HardLinks,
        waits: Waits,
        hooks: FileHooks,
    ) -> None:
        self._resolver = resolver
        self._enforcer = enforcer
        self._vetted = vetted
        self._links = links
        self._waits = waits
        self._hooks = hooks

    def open(self, call: TrappedCall, folder: int, address: int, flags: int, mode: int) -> Outcome:
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (flags & os.O_NOFOLLOW or exclusive)
        _check_flags(flags)
        path = call.string(address)
        with self._resolver.locate(call, folder, path, follow, bool(flags & os.O_CREAT)) as place:
            _check_type(place, flags)
            if place.type in (stat.S_IFCHR, stat.S_IFBLK):
                self._check_device(call, place, flags & os.O_ACCMODE)
            if place.status and not flags & (os.O_ACCMODE | os.O_TRUNC):
                return self._read(call, place, flags & ~os.O_CREAT)
            return self._write(call, place, flags, mode)

    def _is_stream(self, call: TrappedCall, place: Place, access: int) -> bool:
        """Whether this is one of the command's standard streams, opened again for no more than before."""
        given = call.listener.streams.get(identity(place.status)) if place.status else None
        return given in (access, os.O_RDWR)

    def _check_device(self, call: TrappedCall, place: Place, access: int) -> None:
        refusal = self._hooks.refuse_device(place.path, place.existing())
        if refusal and not self._is_stream(call, place, access):
            self._enforcer.refuse(call, "write" if access else "read", place.path, refusal)

    def _read(self, call: TrappedCall, place: Place, flags: int, may_continue: bool = True) -> Outcome:
        enforcer = self._enforcer
        if not self._is_stream(call, place, os.O_RDONLY):
            verdict = enforcer.on_read(place)
            if verdict.action == "deny" and not place.foreign:
                descriptor = self._hooks.substitute(place.path, place.existing(), verdict)
                if descriptor is not None:
                    return OpenedFile(descriptor, flags)
            enforcer.check(call, "read", place.path, verdict)
            if enforcer.policy.audit_reads:
                enforcer.note(call, "read", place.path, verdict)
        # Before Linux 6.2 Landlock would let O_RDONLY | O_TRUNC empty a file that a rewritten path names.
        if may_continue and enforcer.read_continues(place.path):
            return Disposition.CONTINUE
        return self._perform(call, place, flags, 0)

    def _write(self, call: TrappedCall, place: Place, flags: int, mode: int) -> Outcome:
        """Judges and performs an open that may change a file. A vetted file's writer gets a draft instead."""
        enforcer, access = self._enforcer, flags & os.O_ACCMODE
        device = place.type == stat.S_IFCHR and place.path.startswith(b"/dev/")
        stream = self._is_stream(call, place, access)
        if access in (os.O_WRONLY, os.O_RDWR) and (device or stream):
            # A terminal must be opened by the process itself, to become its controlling one. Landlock allows
            # writing to nothing but these, so a rewritten path gains nothing.
            if enforcer.layout.bounds_opens:
                return Disposition.CONTINUE
            if not stream:
                enforcer.check(call, "write", place.path, enforcer.on_read(place))
            return self._perform(call, place, flags & ~os.O_CREAT, 0)
        if device:
            return self._read(call, place, flags & ~CHANGING_OPEN_FLAGS, may_continue=False)
        verdict = enforcer.on_write(place, is_folder=bool(flags & _UNNAMED))
        if verdict is OOM_RANK:
            # Chromium and others raise it routinely. It is at its highest already, and must stay there.
            return OpenedFile(os.open(os.devnull, access), flags)
        if not verdict.vetting:
            enforcer.check(call, "write", place.path, verdict)
        if access != os.O_WRONLY and not flags & _UNNAMED:
            enforcer.check(call, "read", place.path, enforcer.on_read(place))
        if verdict.vetting:
            return self._open_draft(call, place, verdict, flags, mode)
        if place.status is None or flags & _UNNAMED:
            os.umask(processes.umask_of(call.thread))
            flags |= os.O_EXCL if place.status is None and self._hooks.is_contested(place.path) else 0
        elif not self._links.prepare(call, place, content=True):
            return Disposition.LATER
        if place.status is None:
            self._vetted.takebacks.changing(call, place)
            enforcer.journal.adding(place)
        elif place.type == stat.S_IFREG:
            enforcer.journal.changing(call, place)
        outcome = self._perform(call, place, flags, mode)
        enforcer.journal.made(place)
        enforcer.note(call, "write", place.path, verdict)
        return outcome

    def _open_draft(
        self, call: TrappedCall, place: Place, verdict: Verdict, flags: int, mode: int
    ) -> Outcome:
        if place.name and place.type == stat.S_IFREG:
            if not os.access(place.name, os.W_OK, dir_fd=place.descriptor):
                fail(errno.EACCES)  # As outside, so this is no block.
            if place.existing().st_nlink > 1:
                with Place(os.dup(place.descriptor), place.name, place.path) as linked:
                    if not self._links.prepare(call, linked, content=True):
                        return Disposition.LATER
                place.status = os.lstat(place.name, dir_fd=place.descriptor)  # It may be a copy now.
        return self._vetted.open_draft(call, place, verdict, flags, mode)

    def _perform(self, call: TrappedCall, place: Place, flags: int, mode: int) -> Outcome:
        """Opens the place for the caller. A FIFO waits for its other end in a worker thread."""
        if place.type == stat.S_IFCHR and place.existing().st_rdev == _CONTROLLING_TERMINAL:
            return OpenedFile(os.open(_terminal_of(call), flags & ~os.O_CREAT | os.O_NOCTTY), flags)
        if place.type != stat.S_IFIFO or flags & os.O_NONBLOCK:
            descriptor = _open(place, flags, mode)
            if place.type == stat.S_IFCHR:
                self._hooks.device_opened(place.existing(), descriptor)
            return OpenedFile(descriptor, flags)
        place.pin()
        pinned = os.dup(place.descriptor)
        link, plain = b"self/fd/%d" % pinned, flags & ~(os.O_NOFOLLOW | os.O_CREAT) | os.O_CLOEXEC
        return self._waits.perform(
            call, lambda: OpenedFile(libc.syscall("openat", AT_FDCWD, link, plain, 0), flags), [pinned]
        )

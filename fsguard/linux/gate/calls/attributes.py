"""Calls that change a file without opening it: size, mode, owner, times and extended attributes.

Landlock governs few of these, so none is ever continued.
"""

import errno
import os
import stat
import struct
from collections.abc import Callable
from typing import NamedTuple

from fsguard.linux.gate.call import Disposition, Outcome, TrappedCall, signed
from fsguard.linux.gate.calls.hard_links import HardLinks
from fsguard.linux.gate.calls.vetted import VettedFiles
from fsguard.linux.gate.enforcer import Enforcer
from fsguard.linux.gate.resolver import PathResolver, Place
from fsguard.linux.kernel import libc
from fsguard.linux.kernel.libc import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, fail

_XATTR_NAME_MAX, _XATTR_SIZE_MAX = 255, 65536


class Subject(NamedTuple):
    """The file whose attributes a call changes.

    A path from `folder` or, where `address` is None, the descriptor `folder` itself.
    """

    folder: int
    address: int | None = None
    flags: int = 0


def _is_open(call: TrappedCall, descriptor: int) -> bool:
    """Whether the descriptor is open, and not O_PATH, whose link in /proc has no read or write bit."""
    try:
        return bool(os.lstat(b"%d/fd/%d" % (call.thread, descriptor)).st_mode & (stat.S_IRUSR | stat.S_IWUSR))
    except FileNotFoundError:
        return False


class Attributes:
    """Decides on and performs truncate, chmod, chown, utimensat, setxattr and their variants."""

    def __init__(
        self, resolver: PathResolver, enforcer: Enforcer, vetted: VettedFiles, links: HardLinks
    ) -> None:
        self._resolver = resolver
        self._enforcer = enforcer
        self._vetted = vetted
        self._links = links

    def truncate(self, call: TrappedCall, subject: Subject, length: int) -> Outcome:
        if length >> 63:
            fail(errno.EINVAL)
        return self._change(call, subject, lambda link: os.truncate(link, length), content=True)

    def chmod(self, call: TrappedCall, subject: Subject, mode: int) -> Outcome:
        return self._change(
            call,
            subject,
            lambda link: os.chmod(link, mode & 0o7777),
            is_idle=lambda it: it.st_mode & 0o7777 == mode & 0o7777,
            mode=mode & 0o7777,
        )

    def chown(self, call: TrappedCall, subject: Subject, user: int, group: int) -> Outcome:
        def is_idle(status: os.stat_result) -> bool:
            same = signed(user) in (-1, status.st_uid) and signed(group) in (-1, status.st_gid)
            return same and not status.st_mode & (stat.S_ISUID | stat.S_ISGID)

        def act(link: bytes) -> None:
            try:
                libc.syscall("fchownat", AT_FDCWD, link, user, group, 0)
            except OSError as error:
                # EINVAL is for an id that the user namespace does not map. Programs expect EPERM.
                fail(errno.EPERM if error.errno == errno.EINVAL else error.errno or errno.EIO)

        return self._change(call, subject, act, is_idle=is_idle)

    def set_times(self, call: TrappedCall, subject: Subject, times: bytes | None) -> Outcome:
        """`times` is two `struct timespec`; None is now."""
        return self._change(
            call,
            subject,
            lambda link: libc.syscall("utimensat", AT_FDCWD, link, times or 0, 0),
            is_touch=True,
        )

    def utimensat(self, call: TrappedCall, subject: Subject, address: int) -> Outcome:
        return self.set_times(call, subject, call.memory(address, 32) if address else None)

    def utimes(self, call: TrappedCall, subject: Subject, address: int) -> Outcome:
        if not address:
            return self.set_times(call, subject, None)
        accessed, accessed_micro, modified, modified_micro = struct.unpack("4q", call.memory(address, 32))
        if not (0 <= accessed_micro < 10**6 and 0 <= modified_micro < 10**6):
            fail(errno.EINVAL)
        times = struct.pack("4q", accessed, accessed_micro * 1000, modified, modified_micro * 1000)
        return self.set_times(call, subject, times)

    def utime(self, call: TrappedCall, subject: Subject, address: int) -> Outcome:
        times = struct.pack("q8xq8x", *struct.unpack("2q", call.memory(address, 16))) if address else None
        return self.set_times(call, subject, times)

    def setxattr(
        self, call: TrappedCall, subject: Subject, name: int, value: int, size: int, flags: int
    ) -> Outcome:
        key = call.string(name, _XATTR_NAME_MAX + 1, errno.ERANGE)
        if size > _XATTR_SIZE_MAX:
            fail(errno.E2BIG)
        data = call.memory(value, size)
        return self._change(call, subject, lambda link: os.setxattr(link, key, data, flags))

    def removexattr(self, call: TrappedCall, subject: Subject, name: int) -> Outcome:
        key = call.string(name, _XATTR_NAME_MAX + 1, errno.ERANGE)
        return self._change(call, subject, lambda link: os.removexattr(link, key))

    def _locate(self, call: TrappedCall, subject: Subject) -> Place:
        if subject.flags & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH):
            fail(errno.EINVAL)
        if subject.address is None:
            if not _is_open(call, subject.folder):
                fail(errno.EBADF)
            return self._resolver.descriptor(call, subject.folder)
        path = call.string(subject.address)
        if not path and subject.flags & AT_EMPTY_PATH:
            return self._resolver.descriptor(call, subject.folder)
        return self._resolver.locate(call, subject.folder, path, not subject.flags & AT_SYMLINK_NOFOLLOW)

    def _change(
        self,
        call: TrappedCall,
        subject: Subject,
        act: Callable[[bytes], object],
        content: bool = False,
        is_idle: Callable[[os.stat_result], bool] | None = None,
        is_touch: bool = False,
        mode: int | None = None,
    ) -> Outcome:
        """Judges the subject, and calls `act` with a path that leads to it.

        `is_idle` tells a call that would change nothing, as most of a `chmod -R` does. It needs no copy of a
        file that has hard links. Only a change of the mode or the owner has one.
        """
        with self._locate(call, subject) as place:
            place.existing()
            place.pin()
            verdict = self._enforcer.on_write(place, is_folder=place.type == stat.S_IFDIR)
            if verdict.vetting and verdict.vetting.covers and mode is not None:
                self._vetted.check_mode(call, place, verdict, mode)
            elif verdict.vetting and not content:
                self._vetted.check_upkeep(call, place, verdict)
            else:
                self._enforcer.check(call, "write", place.path, verdict)
            if not (is_idle and is_idle(place.existing())):
                # New times destroy nothing, and git gives them to whole packs. But the journal tells by
                # its times whether a file is the tree's own, or one that it has yet to keep.
                keeps = not is_touch or self._enforcer.journal.knows(place)
                if not self._links.prepare(call, place, content, keeps):
                    return Disposition.LATER
                if keeps:
                    self._enforcer.journal.changing(call, place, copy=is_idle is None)
            elif self._enforcer.journal.knows(place):
                self._enforcer.journal.changing(call, place, copy=False)
            act(place.pin())
            # A change by descriptor mostly follows an open for writing, which is in the log already.
            if subject.address is not None:
                self._enforcer.note(call, "write", place.path, verdict)
            return 0

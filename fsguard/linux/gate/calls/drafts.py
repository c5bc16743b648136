"""A draft: what the tree writes in place of a vetted file. vetted.py checks it, and then lands it.

It mostly lands as a new file, by a rename, so that nobody sees half of it. Where that would change a result,
the gate writes the file itself. Only somebody outside the sandbox can bring that about.
"""

import contextlib
import errno
import fcntl
import os
import stat

from fsguard.copying import copy_attributes, take_lease
from fsguard.events import Content
from fsguard.journal import closing
from fsguard.linux.gate import holding, processes
from fsguard.linux.gate.call import TrappedCall
from fsguard.linux.gate.resolver import Place
from fsguard.linux.kernel.libc import fail
from fsguard.rules.verdict import Verdict
from fsguard.rules.vetting import check


def content_at(place: Place) -> Content | None:
    if place.status is None:
        return None
    if place.type == stat.S_IFLNK:
        return Content(place.status.st_mode, os.readlink(place.name, dir_fd=place.descriptor))
    with open(place.read_only(), "rb") as file:
        return Content(place.status.st_mode, file.read(check.LARGEST + 1))


def version_of(place: Place) -> tuple[int, int] | None:
    return place.status and (place.status.st_ino, place.status.st_ctime_ns)


def _has_writers(descriptor: int) -> bool:
    """The kernel grants a read lease only on a file that nobody has open or mapped for writing."""
    try:
        take_lease(descriptor, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _write(descriptor: int, data: bytes) -> None:
    os.ftruncate(descriptor, 0)
    if os.pwrite(descriptor, data, 0) != len(data):
        os.ftruncate(descriptor, 0)  # Only the whole has been checked.
        fail(errno.ENOSPC)


def date(file: int | bytes, like: os.stat_result | None) -> None:
    """Only a file's owner may set its times."""
    if like:
        with contextlib.suppress(PermissionError):
            os.utime(file, ns=(like.st_atime_ns, like.st_mtime_ns))


def fill(descriptor: int, content: Content, times: os.stat_result | None, like: Place | None = None) -> None:
    """Writes a new file. It gets the group and the extended attributes of the one that it is `like`."""
    _write(descriptor, content.data)
    if like and like.status:
        with contextlib.suppress(OSError), closing(like.read_only()) as old:
            copy_attributes(old, descriptor)
            os.fchown(descriptor, -1, like.status.st_gid)
    os.fchmod(descriptor, stat.S_IMODE(content.mode))
    date(descriptor, times)


def overwrite(place: Place, old: bytes, new: Content, times: os.stat_result | None) -> None:
    flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with closing(os.open(place.name, flags, dir_fd=place.descriptor)) as file:
        if not os.path.samestat(os.fstat(file), place.existing()):
            fail(errno.EAGAIN)
        try:
            _write(file, new.data)
        except OSError:
            _write(file, old)
            raise
        if new.mode != place.existing().st_mode:
            os.fchmod(file, stat.S_IMODE(new.mode))
        date(file, times)


class Draft:
    """A memfd that the tree writes in place of a vetted file. The gate's `descriptor` of it only reads."""

    def __init__(self, descriptor: int, place: Place, call: TrappedCall, verdict: Verdict, flags: int):
        self.descriptor, self.path, self.call, self.verdict = descriptor, place.path, call, verdict
        self.appends = flags & (os.O_APPEND | os.O_TRUNC) == os.O_APPEND
        # Bun's `writeFile` opens a file so, writes all of it in one call, and then cuts the rest off.
        self.may_be_buns = flags & (os.O_ACCMODE | os.O_APPEND | os.O_TRUNC) == os.O_WRONLY
        self.opened_over = version_of(place)
        self.process = processes.Status(call.thread).field(b"Tgid")
        self.opener = holding.handle_of(self.process)
        # Its content and mode when it was last judged, or when it was opened if that changed nothing.
        self.judged = self.state() if place.status and not flags & os.O_TRUNC else None
        self.dated = os.fstat(descriptor).st_mtime_ns if self.judged else None
        self._names = place.status and (place.status.st_ino, place.status.st_nlink)

    def state(self) -> tuple[bytes, int]:
        status = os.fstat(self.descriptor)
        return os.pread(self.descriptor, min(status.st_size, check.LARGEST + 1), 0), status.st_mode

    def discard(self) -> None:
        os.close(self.descriptor)
        os.close(self.opener)

    def has_writers(self) -> bool:
        with contextlib.suppress(OSError):
            return _has_writers(self.descriptor)
        return True

    def may_change(self, status: os.stat_result) -> bool:
        """Whether all of this file's names are writable. That was settled as the draft was opened."""
        return status.st_nlink == 1 or (status.st_ino, status.st_nlink) == self._names

    def must_overwrite(self, place: Place) -> bool:
        """Whether a new file would leave behind another name, its owner, or a program that is writing it."""
        if not (place.status and place.type == stat.S_IFREG and self.may_change(place.status)):
            return False
        if place.status.st_nlink > 1 or place.status.st_uid != os.geteuid():
            return True
        with contextlib.suppress(OSError), closing(place.read_only()) as file:
            return _has_writers(file)
        return False

"""Copies an open file on Linux, with its holes, and tells by a lease whether it is in use. See fcntl(2)."""

import contextlib
import errno
import fcntl
import os
import signal

_FICLONE = 0x40049409
_LARGE = 16 << 20


def copy_data(old: int, new: int, size: int, most: int | None = None) -> None:
    """Shares the old file's blocks where the filesystem can, and otherwise copies all but its holes.

    Raises EFBIG instead of copying more than `most` bytes.
    """
    with contextlib.suppress(OSError):
        fcntl.ioctl(new, _FICLONE, old)
        return
    needed = min(size, os.fstat(old).st_blocks * 512)
    if most is not None and needed > most:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    # Otherwise the copy would fill the disk for every program before it failed.
    if needed > _LARGE and (disk := os.fstatvfs(new)).f_blocks and needed > disk.f_bavail * disk.f_frsize:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.ftruncate(new, size)
    position = 0
    while position < size:
        try:
            position = os.lseek(old, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # Only a hole is left.
                return
            raise
        end = os.lseek(old, position, os.SEEK_HOLE)
        os.lseek(new, position, os.SEEK_SET)
        while position < end:
            if not (sent := os.sendfile(new, old, position, end - position)):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            position += sent


def copy_attributes(old: int, new: int) -> None:
    with contextlib.suppress(OSError):
        for name in sorted(os.listxattr(old), reverse=True):
            os.setxattr(new, name, os.getxattr(old, name))


def copy_file(old: int, new: int, most: int | None = None) -> None:
    """Copies the data, the times, and those extended attributes that may be set."""
    status = os.fstat(old)
    copy_data(old, new, status.st_size, most)
    copy_attributes(old, new)
    os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))


def take_lease(descriptor: int, kind: int) -> None:
    """Raises BlockingIOError if the file is open elsewhere: for writing, or at all if `kind` is F_WRLCK."""
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # Unlike SIGIO, it is ignored by default.
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, kind)

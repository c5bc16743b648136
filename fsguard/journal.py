"""A journal on disk: a write-ahead log of what each path was before it first changed, and the old files.

A journal is a folder. Its `log` has a heading, and then records, each after a NUL. The first record of a path
counts, and it is true whether or not the change that followed it took place. So a writer may be killed at any
moment. A regular file's record names its content, which is kept beside the log only once it would be lost:
a file that is merely moved, or gets another mode, costs no space. A later record of a file at a path is
of an *interim version*: one that somebody outside has saved there during the run.

The gate writes one for a run, and so does its C core (fastpath/c/journal.c). An undo writes one too.
"""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Collection, Iterator
from typing import NamedTuple

from fsguard.copying import copy_file, take_lease

VERSION = 1
LOG = "log"
# A larger file is changed in place without a copy, unless the filesystem can share its blocks.
LARGEST_COPY = 256 << 20
# Folders that a tool rebuilds: those of these names, and those that are tagged.
REBUILT_NAMES = frozenset([b"node_modules", b".venv", b"__pycache__"])
REBUILT_TAGS = CACHE_TAG, VENV_TAG = (b"CACHEDIR.TAG", b"pyvenv.cfg")
_VENV_NAMES = frozenset(b"pyvenv.cfg .gitignore .lock bin etc include lib lib64 man share".split())
# What a path WAS; a folder that is NEW, with all that it will contain; a file that was too LARGE to copy; a
# rebuilt folder that is CARRIED along by a move. A run's last record lists the files that are its OWN, in
# place of a path: for each the inode, and the time up to which the run may have changed it.
WAS, NEW, LARGE, CARRIED, OWN = b"was", b"new", b"large", b"carried", b"own"

_PARTIAL = "partial"


class JournalRecord(NamedTuple):
    """One line of a log. `mode` is 0 where nothing was at the path. `target` is a symbolic link's."""

    kind: bytes
    path: bytes
    target: bytes
    mode: int
    device: int
    inode: int
    size: int
    modified: int
    changed: int
    uid: int
    gid: int
    links: int

    @property
    def content(self) -> str:
        """The name under which a regular file is kept."""
        return f"{self.device}_{self.inode}_{self.size}_{self.modified}"


def is_tagged(names: Collection[bytes]) -> bool:
    """Whether a folder with these names in it is one that a tool rebuilds. Sources beside a venv are not."""
    return CACHE_TAG in names or (VENV_TAG in names and _VENV_NAMES.issuperset(names))


def record_of(kind: bytes, path: bytes, it: os.stat_result | None, target: bytes = b"") -> JournalRecord:
    if it is None:
        return JournalRecord(kind, path, b"", 0, 0, 0, 0, 0, 0, 0, 0, 0)
    figures = (it.st_mode, it.st_dev, it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns)
    return JournalRecord(kind, path, target, *figures, it.st_uid, it.st_gid, it.st_nlink)


def records_in(lines: list[bytes]) -> Iterator[JournalRecord]:
    """Leaves out a line that a full disk has cut short, or a crash has damaged."""
    for line in lines:
        kind, *words = line.split(b" ", 12)
        if len(words) == 12:
            try:
                *figures, path_size, target_size = map(int, words[:11])
            except ValueError:
                continue
            if len(text := words[11]) == path_size + target_size:
                yield JournalRecord(kind, text[:path_size], text[path_size:], *figures)


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def lent(link: str, rights: int) -> Iterator[None]:
    """Lends the owner these rights to a pinned file, so that `chmod 0` puts nothing out of reach."""
    status = os.stat(link)
    lends = status.st_mode & rights != rights and status.st_uid == os.geteuid()
    if lends := lends and not os.access(link, rights >> 6):
        os.chmod(link, stat.S_IMODE(status.st_mode) | rights)
    try:
        yield
    finally:
        if lends:
            os.chmod(link, stat.S_IMODE(status.st_mode))


def open_to_read(link: str) -> int:
    with lent(link, stat.S_IRUSR):
        return os.open(link, os.O_RDONLY | os.O_NONBLOCK)


def _is_in_use(link: str) -> bool:
    """Whether a program has the file open. The kernel grants a write lease only if none has."""
    try:
        with closing(os.open(link, os.O_RDONLY | os.O_NONBLOCK)) as file:
            take_lease(file, fcntl.F_WRLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Writer:
    """Writes a new journal, whose log it keeps locked. Files are given as O_PATH descriptors.

    `descriptors` is the path of /proc/self/fd.
    """

    def __init__(self, folder: int, heading: bytes, descriptors: str = "/proc/self/fd") -> None:
        self.folder, self._descriptors = folder, descriptors
        self.log = os.open(LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600, dir_fd=folder)
        try:
            fcntl.flock(self.log, fcntl.LOCK_EX)
            self._append(b"%d %s" % (VERSION, heading))
        except OSError:
            os.close(self.log)
            raise
        # By inode, the content that a record names and that has not been kept yet. It is empty for a file
        # that was too large to copy, and so may have changed since.
        self._owed: dict[tuple[int, int], str] = {}

    def link_to(self, pinned: int) -> str:
        return f"{self._descriptors}/{pinned}"

    def write(self, record: JournalRecord) -> None:
        kind, path, target, *figures = record
        numbers = b" ".join(b"%d" % it for it in (*figures, len(path), len(target)))
        self._append(b"\0%s %s %s%s" % (kind, numbers, path, target))

    def note(self, path: bytes, pinned: int | None) -> None:
        """Records what is at the path."""
        status = None if pinned is None else os.fstat(pinned)
        is_link = status and stat.S_ISLNK(status.st_mode)
        self.write(
            record := record_of(WAS, path, status, os.readlink(b"", dir_fd=pinned) if is_link else b"")
        )
        if stat.S_ISREG(record.mode):
            self._owed[record.device, record.inode] = record.content

    def owed(self, status: os.stat_result) -> str | None:
        return self._owed.get((status.st_dev, status.st_ino)) if stat.S_ISREG(status.st_mode) else None

    def copy(self, pinned: int, most: int | None = None) -> None:
        """Keeps a noted file that is about to change, unless that takes more than `most` bytes."""
        if not (name := self.owed(status := os.fstat(pinned))):
            return
        try:
            self._store(pinned, name, most)
            del self._owed[status.st_dev, status.st_ino]
        except OSError as error:
            if error.errno != errno.EFBIG or most is None:
                raise
            self.write(record_of(LARGE, b"", status))
            self._owed[status.st_dev, status.st_ino] = ""

    def _store(self, pinned: int, name: str, most: int | None) -> None:
        if os.access(name, os.F_OK, dir_fd=self.folder):
            return
        try:
            with (
                closing(open_to_read(self.link_to(pinned))) as old,
                closing(os.open(_PARTIAL, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=self.folder)) as new,
            ):
                os.fchmod(new, 0o600)  # Whatever the umask.
                copy_file(old, new, most)
            os.rename(_PARTIAL, name, src_dir_fd=self.folder, dst_dir_fd=self.folder)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(_PARTIAL, dir_fd=self.folder)
            raise

    @contextlib.contextmanager
    def removing(self, pinned: int, prefers_copy: bool = False) -> Iterator[None]:
        """Keeps a noted file that is about to lose its name: by a hard link, if it can then change no more.

        A file that has other names, that is open, or that lies on another filesystem is copied.
        """
        if prefers_copy:
            with contextlib.suppress(OSError):  # A link needs no room.
                self.copy(pinned)
        name = self.owed(status := os.fstat(pinned))
        if not (name and status.st_nlink == 1 and self._link(pinned, name, status.st_size)):
            self.copy(pinned)
            yield
            return
        try:
            yield
        finally:
            if os.fstat(pinned).st_nlink > 1:  # It has not lost its name after all.
                os.unlink(name, dir_fd=self.folder)
            else:
                del self._owed[status.st_dev, status.st_ino]

    def _link(self, pinned: int, name: str, size: int) -> bool:
        if size <= LARGEST_COPY and _is_in_use(self.link_to(pinned)):
            return False
        try:
            os.link(self.link_to(pinned), name, dst_dir_fd=self.folder, follow_symlinks=True)
        except OSError:
            return False
        return True

    def _append(self, data: bytes) -> None:
        if os.write(self.log, data) != len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

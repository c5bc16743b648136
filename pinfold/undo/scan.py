"""Walks the workspace, and stores the content of the files that have changed since the last walk."""

import contextlib
import errno
import functools
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from pinfold.undo import handles
from pinfold.undo.entries import FileState, Manifest
from pinfold.undo.scope import Sieve, Standing
from pinfold.undo.store import CHUNK, SnapshotStore, is_clone

# A larger file is cloned. Those that cannot be are copied, up to a size for each and a size for all.
SMALL = 32 << 10
LARGEST_FILE = 1 << 30
MOST_COPIED = 2 << 30
DEEPEST = 100
SECOND = 10**9
LISTING = stat.S_IRUSR | stat.S_IXUSR
# These are about one entry. Any other error, such as running out of descriptors, fails the snapshot.
SKIPPABLE = (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTDIR, errno.ENXIO, errno.EINVAL, errno.EFBIG)


def stamp_of(status: os.stat_result) -> str:
    """A program can set a file's time of modification, but not its time of change."""
    return f"{status.st_ino:x}.{status.st_ctime_ns:x}"


def _settles_at(status: os.stat_result) -> int:
    """From when a further change would get a later time. Some file systems count in whole seconds, or two."""
    return status.st_ctime_ns + (SECOND // 20 if status.st_ctime_ns % SECOND else 2 * SECOND)


def _listing(parent: int, name: str, status: os.stat_result) -> list[str]:
    with handles.opened(parent, name, status, LISTING) as folder:
        return os.listdir(folder)


class Scan:
    """One walk of a workspace, which makes its `manifest` and puts file content in the store.

    `known` is the newest snapshot's entries, and `then` the snapshot to compare with, if any.

    `left_out` collects what is outside the scope, and `seen` the status of what is inside it.
    """

    def __init__(
        self,
        sieve: Sieve,
        store: SnapshotStore,
        progress: Callable[[int, int], None],
        known: Mapping[str, FileState],
        then: Manifest | None,
        own_folders: Collection[str],
    ) -> None:
        self.manifest = Manifest({}, {})
        self.left_out: list[str] = []
        self.seen: dict[str, os.stat_result] = {}
        self._sieve, self._store, self._progress = sieve, store, progress
        self._known, self._then, self._own_folders = known, then or Manifest({}, {}), own_folders
        self._copied = 0
        # A comparison has no such bound, since a file that it skips cannot be put back.
        self._room = float("inf") if then else MOST_COPIED

    def walk(self, workspace: str) -> Manifest:
        with handles.descend(workspace, "", LISTING) as folder:
            self._folder(folder, "", Standing(), False)
        scope = self._sieve.scope
        for top in (*scope.outside, *scope.granted):
            above, name = os.path.split(top)
            with self._trying(top), handles.descend(workspace, above, LISTING) as folder:
                self._visit(folder, top, name, Standing(settled=top in scope.outside or None), False)
        return self.manifest

    def _folder(self, folder: int, prefix: str, standing: Standing, in_the_way: bool) -> None:
        names = sorted(os.listdir(folder))
        standing = self._sieve.enter(prefix, standing)
        self._progress(len(self.seen), self._copied)
        for name in names:
            with self._trying(prefix + name):
                self._visit(folder, prefix + name, name, standing, in_the_way)

    @contextlib.contextmanager
    def _trying(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            self.manifest.entries.pop(path, None)
        except OSError as error:
            if error.errno not in SKIPPABLE:
                raise
            self.manifest.skipped[path] = error.strerror or str(error)

    def _visit(self, folder: int, path: str, name: str, standing: Standing, in_the_way: bool) -> None:
        """Adds one name to the manifest, with all beneath it, unless the scope leaves it out."""
        if cause := self._then.skipped.get(path):
            raise OSError(errno.EINVAL, cause)
        status = os.lstat(name, dir_fd=folder)
        mode, then = status.st_mode, self._then.entries.get(path)
        # What stands where something else stood must be recorded whole, since an undo has to remove it.
        in_the_way = in_the_way or bool(then and stat.S_IFMT(then.mode) != stat.S_IFMT(mode))
        listing = functools.partial(_listing, folder, name, status) if stat.S_ISDIR(mode) else None
        inner = standing if in_the_way else self._sieve.judge(path, listing, standing)
        entry = FileState(mode, "", 0, status.st_uid, status.st_gid)
        if inner is None or path in self._own_folders or (entry.is_special and not in_the_way):
            self.left_out.append(path)
            return
        self.seen[path] = status
        if entry.is_file:
            entry = self._file(folder, path, name, status)
            self._room -= entry.size * (entry.size > SMALL and not is_clone(entry.content))
        elif entry.is_link:
            # Only macOS gives a link a mode, and nothing goes by it.
            entry = entry._replace(mode=stat.S_IFLNK | 0o777, content=os.readlink(name, dir_fd=folder))
        elif entry.is_folder:
            if path.count("/") >= DEEPEST:
                raise OSError(errno.ELOOP, f"more than {DEEPEST} folders deep")
            with handles.opened(folder, name, status, LISTING) as descriptor:
                self._folder(descriptor, path + "/", inner, in_the_way)
        self.manifest.entries[path] = entry

    def _file(self, folder: int, path: str, name: str, status: os.stat_result) -> FileState:
        stamp, known = stamp_of(status), self._known.get(path)
        if known and (known.stamp, known.size, known.mode) == (stamp, status.st_size, status.st_mode):
            return known
        with handles.opened(folder, name, status, stat.S_IRUSR) as descriptor:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise OSError(errno.EINVAL, "it was replaced while being read")
            trusted = stamp if time.time_ns() > _settles_at(status) else ""
            content, size = "", status.st_size
            if size > SMALL:
                content = self._unchanged(descriptor, path, size) or self._clone(descriptor, status)
            if not content:
                content, size = self._copy(descriptor, size)
        return FileState(status.st_mode, content, size, status.st_uid, status.st_gid, trusted)

    def _unchanged(self, descriptor: int, path: str, size: int) -> str:
        """The stored content of a file that has only been touched. A clone has no hash to tell that by."""
        for old in dict.fromkeys([self._then.entries.get(path), self._known.get(path)]):
            if old and old.is_file and old.size == size:
                offset = 0
                # A clone that has gone must not pass for the workspace's file having gone.
                with contextlib.suppress(FileNotFoundError):
                    for data in self._store.content(old):
                        if os.pread(descriptor, len(data), offset) != data:
                            break
                        offset += len(data)
                if offset == size:
                    return old.content
        return ""

    def _clone(self, descriptor: int, status: os.stat_result) -> str:
        # A clone is named by its file's stamp, so any later change must give the file another.
        if 0 < (wait := _settles_at(status) - time.time_ns()) <= 2 * SECOND:
            time.sleep(wait / SECOND)
        return self._store.clone(descriptor, status, stamp_of(status))

    def _copy(self, descriptor: int, most: int) -> tuple[str, int]:
        """Up to the size that the file had: one that keeps growing must not keep the walk here."""
        if most > LARGEST_FILE:
            raise OSError(errno.EFBIG, "it is over 1 GiB, and cannot be cloned")
        if most > max(SMALL, self._room):
            raise OSError(errno.EFBIG, "it cannot be cloned, and a snapshot copies 2 GiB of large files")
        chunks, size = [], 0
        while data := os.read(descriptor, min(CHUNK, most - size)):
            chunks.append(self._store.put(data))
            size += len(data)
            self._progress(len(self.seen), self._copied + size)
        self._copied += size
        return " ".join(chunks), size

"""Keeps a change to a file from reaching, by a hard link, a name that may not be written.

Rules judge names, and a change acts on an inode. So before a file with several names changes:

- If all of its names are writable, nothing is done, and it changes under each, as outside.
- If one is not, as in pnpm's store, the file is *split*: its writable names move to a whole copy.
- If somebody has it open, they would be left with the old file and lose their writes. The call is refused.

No system call lists an inode's names, so the writable folders are searched for them. What a search has found
is only a hint: each name is looked up and judged again before it counts.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

from fsguard.copying import copy_data, take_lease
from fsguard.linux.gate.call import PATH_MAX, TrappedCall
from fsguard.linux.gate.enforcer import Enforcer
from fsguard.linux.gate.resolver import PathResolver, Place, identity, landing_name
from fsguard.linux.kernel import libc
from fsguard.linux.kernel.libc import AT_FDCWD, AT_SYMLINK_FOLLOW, fail
from fsguard.rules import changes, globs
from fsguard.rules.verdict import built_in

# The gate searches for this long at each tick, and serves other calls in between.
_SLICE_SECONDS = 0.04
# A search gives up after this much work.
_MOST_ENTRIES, _MOST_SECONDS = 2_000_000, 20.0
# A search is kept for this long, or for ten times as long as it took. It does not see the host move a folder.
_KEPT_SECONDS = 2.0
_MOST_HINTS = 1 << 16
# File times come from this clock.
_CLOCK_REALTIME_COARSE = 5
# git touches a pack when it is about to store an object that is in there, and stores it anew if that fails.
_PACK = rb"/objects/pack/[^/]+\.pack\Z"

_ELSEWHERE = "the file has another name (a hard link) that may not be written"
_SPLIT = built_in("hard links", f"{_ELSEWHERE}, so this name now has a copy")._replace(action="allow")
_IN_USE = f"{_ELSEWHERE}, and a program has it open. Close it, and try again"
_TOO_MANY = "the file has other names (hard links), and the writable folders are too large to search for them"
_REMEDY = "To change this name alone, copy the file and rename the copy over it"

_Inode = tuple[int, int]


class _Search:
    """A resumable walk of the writable folders on one filesystem, noting each file with several names."""

    def __init__(self, devices: set[int], may_enter: Callable[[bytes], bool]) -> None:
        self.found: dict[_Inode, list[bytes]] = {}
        self.started = self._active = time.monotonic()
        self._started_at = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        self._devices = devices
        self._may_enter = may_enter
        self._seen: set[bytes] = set()
        self._ahead: list[bytes] = []
        self._listing: Iterator[bytes] | None = None
        self._entries, self._seconds = 0, 0.0

    @property
    def is_complete(self) -> bool:
        return not self._ahead and self._listing is None

    @property
    def gave_up(self) -> bool:
        return not self.is_complete and (self._entries > _MOST_ENTRIES or self._seconds > _MOST_SECONDS)

    @property
    def has_expired(self) -> bool:
        return time.monotonic() > self._active + max(_KEPT_SECONDS, 10 * self._seconds)

    def predates(self, status: os.stat_result) -> bool:
        """Whether the file may have gained a name since the start. That would have moved its ctime."""
        return status.st_ctime_ns >= self._started_at

    def visit(self, paths: Iterable[bytes]) -> None:
        """Puts those that have not been walked next, the last one first."""
        self._ahead += (path for path in paths if path not in self._seen)

    def revisit(self, folder: bytes) -> None:
        self._seen.discard(folder)
        self._ahead.append(folder)

    def advance(self, seconds: float, wanted: os.stat_result) -> float:
        """Walks on until the time is up or all of `wanted`'s names are found. Gives the time that it took."""
        start = time.monotonic()
        names = self.found.setdefault(identity(wanted), [])
        enough = max(wanted.st_nlink, len(names) + 1)
        while not self.is_complete and len(names) < enough and time.monotonic() < start + seconds:
            # A folder that cannot be read counts as not writable.
            with contextlib.suppress(OSError):
                self._step()
        self._active = time.monotonic()
        self._seconds += self._active - start
        return self._active - start

    def _step(self) -> None:
        if self._listing is not None:
            listing, self._listing = self._listing, None
            if path := next(listing, b""):
                self._listing = listing
                self._entries += 1
                if self._note(path):
                    self._ahead.append(path)
        elif (path := self._ahead.pop()) not in self._seen:
            self._seen.add(path)
            if self._note(path) and self._may_enter(path):
                self._listing = _paths_in(path)

    def _note(self, path: bytes) -> bool:
        """True for a folder on this filesystem."""
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            return status.st_dev in self._devices
        # A file that is wanted may have one name left, besides the removed one that it is open by.
        if status.st_nlink > 1 or identity(status) in self.found:
            self.found.setdefault(identity(status), []).append(path)
        return False


def _paths_in(folder: bytes) -> Iterator[bytes]:
    with os.scandir(folder) as entries:
        yield from (entry.path for entry in entries)


def _folders_above(path: bytes) -> list[bytes]:
    """From the root down."""
    return [path[: slash.start()] or b"/" for slash in re.finditer(b"/", path[:PATH_MAX])]


def _attributes_of(descriptor: int) -> dict[str, bytes]:
    try:
        return {name: os.getxattr(descriptor, name) for name in os.listxattr(descriptor)}
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return {}


def _copy_whole(old: int, new: int) -> None:
    """Copies data, group, extended attributes (ACLs too), mode and times. Raises if any of it fails."""
    status = os.fstat(old)
    copy_data(old, new, status.st_size)
    if os.fstat(new).st_gid != status.st_gid:
        os.fchown(new, -1, status.st_gid)
    os.fchmod(new, 0o600)
    wanted, inherited = _attributes_of(old), _attributes_of(new)
    for name in inherited.keys() - wanted.keys():
        os.removexattr(new, name)
    # `user.*` comes first, as it needs the write permission that an ACL in `system.*` may take away.
    for name, value in sorted(wanted.items() - inherited.items(), reverse=True):
        os.setxattr(new, name, value)
    os.fchmod(new, stat.S_IMODE(status.st_mode))
    os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))


def _point(name: Place, descriptor: int) -> None:
    """Atomically makes `name` a hard link to an open file."""
    folder, staged = name.descriptor, landing_name()
    libc.syscall("linkat", AT_FDCWD, b"self/fd/%d" % descriptor, folder, staged, AT_SYMLINK_FOLLOW)
    try:
        os.rename(staged, name.name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        os.unlink(staged, dir_fd=folder)
        raise


def _move_to_copy(names: list[Place]) -> int:
    """Moves these names of one file, all or none, to a copy of it. Gives an O_PATH descriptor of the copy.

    Raises BlockingIOError if anybody has the file open. The kernel grants a write lease only if nobody has,
    and stops whoever opens it later. They have found the old file by then, so the move is taken back.
    """
    first, inode = names[0], identity(names[0].existing())
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as undo:
        cleanup.callback(os.close, old := first.read_only())
        fcntl.fcntl(old, fcntl.F_SETFL, os.O_NOATIME)
        take_lease(old, fcntl.F_WRLCK)
        copies: list[int] = []

        def check_lease() -> None:
            if fcntl.fcntl(old, fcntl.F_GETLEASE) != fcntl.F_WRLCK:
                fail(errno.EAGAIN)

        def fill(new: int) -> None:
            _copy_whole(old, new)
            copies.append(os.open(b"self/fd/%d" % new, os.O_PATH))
            undo.callback(os.close, copies[0])
            check_lease()
            # The host may have saved another file under one of the names meanwhile.
            now = {identity(os.lstat(it.name, dir_fd=it.descriptor)) for it in names}
            if now | {identity(os.fstat(old))} != {inode}:
                fail(errno.EAGAIN)

        first.replace(fill)
        undo.callback(_point, first, old)
        for name in names[1:]:
            _point(name, copies[0])
            undo.callback(_point, name, old)
        check_lease()
        undo.pop_all()
        return copies[0]


class HardLinks:
    """Makes a file safe to change, whatever other names it has. As a chore, it resumes waiting searches."""

    def __init__(self, resolver: PathResolver, enforcer: Enforcer) -> None:
        self._resolver = resolver
        self._enforcer = enforcer
        self._searches: dict[int, _Search] = {}
        # The names that this run has linked. They mostly spare it a search.
        self._hints: dict[_Inode, set[bytes]] = {}
        # Calls that wait for a search, each with the time when it first came.
        self._waiting: dict[TrappedCall, float] = {}
        self._resumed: dict[TrappedCall, float] = {}
        self._budget = _SLICE_SECONDS

    def __bool__(self) -> bool:
        return bool(self._searches or self._waiting)

    def review(self) -> list[TrappedCall]:
        self._budget = _SLICE_SECONDS
        resumed = {call: since for call, since in self._waiting.items() if call.is_waiting()}
        self._waiting, self._resumed = {}, resumed
        if not resumed:
            self._searches = {device: it for device, it in self._searches.items() if not it.has_expired}
        return list(resumed)

    def linked(self, source: Place, path: bytes) -> None:
        if len(self._hints) >= _MOST_HINTS:
            self._hints.clear()
        known = self._hints.setdefault(identity(source.existing()), set())
        if len(known) > 2 * source.existing().st_nlink:
            known.clear()  # Most of these names have gone.
        known.update((source.path, path))

    def folder_moved(self, path: bytes) -> None:
        for search in self._searches.values():
            search.revisit(path)

    def prepare(self, call: TrappedCall, place: Place, content: bool, keeps: bool = True) -> bool:
        """Call this before an allowed change to a file's `content` or attributes. It may split the file.

        Afterwards `place` may refer to a copy. False if the call must wait: `review` hands it back later.
        With `keeps`, the journal keeps the file under each of its writable names.
        """
        status = place.status
        if not (status and place.path) or status.st_nlink + place.unlinked <= 1 or place.type == stat.S_IFDIR:
            return True
        if content and place.type != stat.S_IFREG:
            return True
        since = self._resumed.pop(call, None) or time.monotonic()
        while True:
            names, some_vanished = self._writable_names(call, place)
            if len(names) >= status.st_nlink:
                if keeps:
                    self._enforcer.journal.changing(call, place, names=names)
                return True
            search = self._search_for(place, since, some_vanished)
            if search.gave_up:
                self._refuse(call, place, f"{_TOO_MANY}. {_REMEDY}")
            if search.is_complete:
                if keeps:
                    self._enforcer.journal.changing(call, place, names=names)
                self._split(call, place, names, content)
                return True
            if self._budget <= 0:
                self._waiting[call] = since
                return False
            self._budget -= search.advance(self._budget, status)

    def _writable_names(self, call: TrappedCall, place: Place) -> tuple[list[bytes], bool]:
        """Those of the file's known names that are writable now, and whether any that was found has gone."""
        inode = identity(place.existing())
        found = self._searches[inode[0]].found.get(inode, []) if inode[0] in self._searches else []
        # By folder and name, since two mounts can show one name under two paths.
        names: dict[tuple[_Inode, bytes], bytes] = {}
        present = set()
        for path in dict.fromkeys((place.path, *self._hints.get(inode, ()), *found)):
            with contextlib.suppress(OSError), self._resolver.entry(call, AT_FDCWD, path) as name:
                if identity(name.existing()) == inode:
                    present.add(path)
                    if name.path == place.path or self._enforcer.on_write(name).action == "allow":
                        names.setdefault((identity(os.fstat(name.descriptor)), name.name), name.path)
        return list(names.values()), not present.issuperset(found)

    def _search_for(self, place: Place, since: float, some_vanished: bool) -> _Search:
        """The search to go on with. One that ended is believed only if the file's names are as they were."""
        status, above = place.existing(), _folders_above(place.path)
        search = self._searches.get(status.st_dev)
        if search and search.is_complete and search.started < since:
            search = None if some_vanished or place.unlinked or search.predates(status) else search
        if search is None:
            # On overlayfs a folder can have another device number than its files.
            nearest = next(filter(os.path.lexists, reversed(above)))
            search = _Search({status.st_dev, os.lstat(nearest).st_dev}, self._may_contain_writable)
            rules = self._enforcer.policy.files.rules
            search.visit({globs.base(rule.pattern)[0] for rule in rules if rule.kind == "write"})
            self._searches[status.st_dev] = search
        search.visit(above)
        return search

    def _may_contain_writable(self, folder: bytes) -> bool:
        files = self._enforcer.policy.files
        is_writable = changes.write_verdict(files, folder, is_folder=True).action == "allow"
        return is_writable or files.grant_beneath(folder) is not None

    def _split(self, call: TrappedCall, place: Place, paths: list[bytes], content: bool) -> None:
        """Moves a file's writable names, the `paths`, to a copy. Refuses the call if it cannot."""
        if content and not os.access(place.pin(), os.W_OK):
            fail(errno.EACCES)  # As outside, so this is no block.
        if call.name.startswith("utime") and re.search(_PACK, place.path):
            verdict = built_in("hard links", f"{os.fsdecode(place.path)}: {_ELSEWHERE}. git does without")
            self._enforcer.record_refusal(call, "syscall", call.name.encode(), verdict)
            fail(errno.EPERM)
        if place.unlinked or place.path not in paths or place.type != stat.S_IFREG:
            self._refuse(call, place, _ELSEWHERE)
        if place.existing().st_uid != os.geteuid():
            self._refuse(call, place, f"{_ELSEWHERE}, and it belongs to another user. {_REMEDY}")
        mount_of = self._enforcer.layout.mount_of
        # No link can be made from one mount to another, so the names on others stay with the old file.
        nearby = [path for path in paths if mount_of(path) == mount_of(place.path)]
        try:
            with contextlib.ExitStack() as cleanup:
                names = [cleanup.enter_context(self._resolver.entry(call, AT_FDCWD, it)) for it in nearby]
                place.become(_move_to_copy(names))
        except BlockingIOError:
            self._refuse(call, place, _IN_USE)
        except OSError as error:
            self._refuse(call, place, f"{_ELSEWHERE}, and cannot be copied ({error.strerror}). {_REMEDY}")
        self._enforcer.journal.made(place)
        if len(nearby) > 1:
            self._hints[identity(place.existing())] = set(nearby)
        self._enforcer.note(call, "write", place.path, _SPLIT)

    def _refuse(self, call: TrappedCall, place: Place, reason: str) -> NoReturn:
        self._enforcer.refuse(call, "write", place.path, built_in("hard links", reason))

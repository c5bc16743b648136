"""Keeps the held files of a checkout in step with its index on a Mac, where git cannot write them.

Git goes on past a file that it cannot remove, and `switch` past one that it cannot write. Left so, the file
would differ from the index, and the next `git commit -a` would take the branch's change back.
"""

import contextlib
import itertools
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterator

from fsguard.events import Content
from pinfold.errors import PinfoldError
from pinfold.held import refs
from pinfold.held.confined import ConfinedGit
from pinfold.held.objects import Objects, TreeEntry, name_of
from pinfold.held.staged import Index
from pinfold.held.store import present
from pinfold.policy.compile.git import Repository

# A line of HEAD's log: the commits before and after, and the first word of what moved it.
_MOVE = re.compile(rb"(?m)^([0-9a-f]+) ([0-9a-f]+) [^\t\n]*\t(\w+)")
_MOST_COMPARED = 10_000
UNREADABLE = (OSError, ValueError, PinfoldError)


def cause_of(error: Exception) -> str:
    """One of `UNREADABLE`, in words."""
    if isinstance(error, OSError) and error.strerror:
        return f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error.strerror
    return f"{error} cannot be read" if os.path.lexists(str(error)) else str(error)


def _head(folder: str) -> bytes:
    """With `core.preferSymlinkRefs` it is a link."""
    path = f"{folder}/HEAD"
    return os.fsencode(os.readlink(path)) if os.path.islink(path) else refs.read(path)


def _holds(content: Content | None, entry: TreeEntry | None) -> bool:
    if not (content and entry):
        return not (content or entry)
    return entry == (content.git_mode, name_of(b"blob", content.data, entry.name))


def _changed_at(path: str) -> int:
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return 0


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError, OverflowError):
        os.kill(pid, 0)
        return True
    return False


def _differences(objects: Objects, old: str, new: str) -> Iterator[tuple[bytes, TreeEntry | None]]:
    """Each file that differs between two commits, with its entry in the newer. Raises ValueError."""
    commits = [objects.commit(it) for it in (old, new)]
    waiting = [(b"", *(it.tree if it else "" for it in commits))]
    for _ in range(_MOST_COMPARED):
        if objects.gaps or not commits[1] or (old.strip("0") and not commits[0]):
            raise ValueError(f"commit {new[:12]} cannot be read in full")
        if not waiting:
            return
        above, *trees = waiting.pop()
        before, after = (dict(objects.listing(str(it))) if it else {} for it in trees)
        for name in {name for name, _ in before.items() ^ after.items()}:
            sides = before.get(name), after.get(name)
            if any(inner := [it.name if it and stat.S_ISDIR(it.mode) else "" for it in sides]):
                waiting.append((b"%s%s/" % (above, name), *inner))
            else:
                yield b"%s%s" % (above, name), sides[1]
    raise ValueError(f"commit {new[:12]} changes too many folders")


class Follower:
    """Compares one checkout's index from look to look.

    `reset` and `rm --cached` change the index alone, on purpose. So a change counts only while a command
    that writes the checkout is `expect`ed, or if HEAD names something else. `put` gives a protected file new
    content, and tells whether it might.
    """

    def __init__(
        self,
        repository: Repository,
        git: ConfinedGit | None,
        is_protected: Callable[[str], bool],
        may_read: Callable[[str], bool],
        put: Callable[[str, Content | None, Content | None], bool],
    ) -> None:
        self._repository, self._git, self._put = repository, git, put
        self._is_protected, self._may_read = is_protected, may_read
        self._writers: set[int] = set()
        # The files that could not follow, each with the index's entry and its own time of change.
        self._behind: dict[bytes, tuple[TreeEntry | None, int]] = {}
        # The files whose change a git has taken back, having switched and committed between two looks.
        self.taken_back: set[str] = set()
        self.doubt = ""  # Why those may not be all.
        self._index: Index | None = None
        self._head, self._logged, self._time = b"", 0, time.time_ns()
        with self._doubting():
            self._head = _head(repository.folder)
            self._index = Index(repository.folder, repository.common)
            self._logged = len(self._log())

    @property
    def is_settled(self) -> bool:
        """Whether nothing is lost if it is forgotten."""
        return not (self._writers or self._behind or self.taken_back or self.doubt)

    def expect(self, pid: int) -> None:
        """Until the first look after this process has ended. For 0, until the next look."""
        self._writers.add(pid)

    def look(self) -> tuple[list[str], list[str]]:
        """Gives the files that it has changed, and all that are still behind the index.

        Raises one of `UNREADABLE`. The next look then starts from where this one did.
        """
        _, folder, common = self._repository
        writing = {it for it in self._writers if it > 0 and _is_alive(it)}
        index, head, written = Index(folder, common), _head(folder), []
        is_checked_out = (self._writers or head != self._head) and index != self._index
        if self._behind or (is_checked_out and self._index):
            os.lstat(f"{folder}/index")  # One that is removed, as for a repair, would seem to list no file.
        with self._doubting():  # No commit is stopped for this, since it is about earlier ones.
            log = self._log()
            moves, self._logged = log[self._logged :], len(log)
            self.taken_back.update(self._taken_back(moves))
        if is_checked_out:
            old, new = self._earlier(), index.files
            for inner in sorted({path for path, _ in old.items() ^ new.items()} - index.unsettled):
                if self._is_untouched(inner) and self._is_left(inner, new.get(inner)):
                    if self._follow(inner, old.get(inner), new.get(inner)):
                        written.append(self._path(inner))
                    else:
                        self._behind[inner] = new.get(inner), _changed_at(self._path(inner))
        self._behind = {
            inner: state
            for inner, state in self._behind.items()
            if state == (index.files.get(inner), _changed_at(self._path(inner)))
        }
        self._index = self._index if index == self._index else index  # The older may be parsed already.
        self._head, self._time, self._writers = head, time.time_ns(), writing
        return written, [*map(self._path, self._behind)]

    def _log(self) -> bytes:
        return refs.read(f"{self._repository.folder}/logs/HEAD")

    def _earlier(self) -> dict[bytes, TreeEntry]:
        """What the last look's index listed. If that is not known, each file counts as changed."""
        with self._doubting():
            return self._index.files if self._index else {}
        return {}

    @contextlib.contextmanager
    def _doubting(self) -> Iterator[None]:
        try:
            yield
        except UNREADABLE as error:
            self.doubt = cause_of(error)

    @contextlib.contextmanager
    def _objects(self) -> Iterator[Objects]:
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:
            yield Objects(self._git, scratch, f"{self._repository.common}/objects", cleanup)

    def _taken_back(self, log: bytes) -> Iterator[str]:
        moves = _MOVE.findall(log)
        for (_, _, first), (old, new, second) in itertools.pairwise(moves):
            if second == b"commit" and first not in (b"commit", b"reset"):
                with self._objects() as objects:
                    for inner, entry in _differences(objects, old.decode(), new.decode()):
                        if self._is_untouched(inner) and self._earlier().get(inner) == entry:
                            yield self._path(inner)

    def _path(self, inner: bytes) -> str:
        return f"{self._repository.checkout}/{os.fsdecode(inner)}"

    def _is_untouched(self, inner: bytes) -> bool:
        """Whether it is protected, and not saved since the last look. A forged index can name any path."""
        path = self._path(inner)
        return os.path.normpath(path) == path and self._is_protected(path) and _changed_at(path) <= self._time

    def _is_left(self, inner: bytes, entry: TreeEntry | None) -> bool:
        path = self._path(inner)
        with contextlib.suppress(OSError):
            now = present(path)
            if not self._may_read(path):  # The answer must not depend on its content.
                return bool(now or entry)
            return not (_holds(now, entry) or (now and stat.S_ISDIR(now.mode) and not entry))
        return True

    def _follow(self, inner: bytes, old: TreeEntry | None, new: TreeEntry | None) -> bool:
        """The user's own edit is never written over."""
        path = self._path(inner)
        with contextlib.suppress(OSError), self._objects() as objects:
            now, wanted = present(path), objects.content(new) if new else None
            is_as_it_was = self._may_read(path) and (not now or _holds(now, old))
            return is_as_it_was and _holds(wanted, new) and self._put(path, now, wanted)
        return False

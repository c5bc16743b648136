"""Tells a repository's commits that no run made from the rest, in a ledger that the sandbox cannot reach.

A commit's author, date and refs can all be forged, so only the time of its appearing counts. Before a run's
first change in a git folder, the commits that the refs name, and that no earlier run left, are entered as the
user's *own*. As the run ends, whatever else the refs lead to is entered as *made*. If a run is killed, or
another is under way, the ledger stays *open*, and all that appears until it is closed counts as made.

What a run has only *staged* stays the run's, though the user commits it.
"""

import contextlib
import fcntl
import heapq
import json
import os
from collections.abc import Iterator
from typing import Any

from fsguard.events import Content
from pinfold import places
from pinfold.atomic import write_atomically
from pinfold.held import refs
from pinfold.held.confined import ConfinedGit
from pinfold.held.objects import Commit, Objects, TreeEntry, name_of

VERSION = 1
_MOST_WALKED, _MOST_OWN, _MOST_MADE = 5000, 20_000, 200_000
_MOST_INHERITED = 200


def _key_of(path: bytes, entry: TreeEntry) -> str:
    return f"{entry.name} {os.fsdecode(path)}"


class History:
    """One repository's part of a ledger. `own` has, for each tip, whether it was a remote's branch."""

    def __init__(self, objects: Objects, part: dict[str, Any]) -> None:
        self.objects = objects
        self._own: dict[str, bool] = part.setdefault("own", {})
        self.made: dict[str, int] = part.setdefault("made", {})
        self._staged: dict[str, int] = part.setdefault("staged", {})

    def adopt(self, tips: dict[str, bool]) -> None:
        """For refs that no run has touched since the ledger was closed."""
        for name in tips.keys() - self.made.keys():
            self._own[name] = self._own.pop(name, False) or tips[name]
        for name in list(self._own)[:-_MOST_OWN]:
            del self._own[name]

    def settle(self, tips: dict[str, bool]) -> bool:
        """Enters all that these refs lead to, but for the user's own, as made. False if that is in doubt."""
        waiting, left = [it for it in tips if it not in self._own], _MOST_WALKED
        own, passed, oldest = self._own_commits(), set(), float("inf")
        made = {}
        while waiting:
            if (name := waiting.pop()) in self._own or name in made:
                continue
            # One that could not be read before may have appeared since, with parents.
            if self.made.get(name):
                continue
            commit = self.objects.commit(name) if (left := left - 1) > 0 else None
            while commit and oldest >= commit.time and (older := next(own, None)):
                passed.add(older.name)
                oldest = older.time
            if name not in passed:
                made[name] = int(bool(commit))
                waiting += () if not commit else commit.parents if commit.name == name else [commit.name]
        self.made.update(made)
        return not (made and self.objects.has_failed) and len(self.made) < _MOST_MADE

    def holds(self, path: bytes, content: Content | None) -> bool:
        """Whether a commit of the user's has this content at the path. For None: whether one has the path."""
        for commit in self._own_commits():
            entry = self.objects.entry(commit.tree, path)
            if not entry or (content and _key_of(path, entry) in self._staged):
                continue
            is_same = not content or entry == (content.git_mode, name_of(b"blob", content.data, entry.name))
            if is_same and (self._own.get(commit.name) or not self._inherits(commit, path, entry)):
                return True
        return False

    def disown(self, path: bytes, entry: TreeEntry) -> None:
        self._staged[_key_of(path, entry)] = 1

    def _inherits(self, commit: Commit, path: bytes, entry: TreeEntry) -> bool:
        """Whether the user has only committed on top of a run's commit that had this already."""
        for _ in range(_MOST_INHERITED if self.made else 0):
            parent = self.objects.commit(commit.parents[0]) if commit.parents else None
            if not parent:
                return bool(commit.parents) and commit.parents[0] in self.made
            if self.objects.entry(parent.tree, path) != entry or self._own.get(parent.name):
                return False
            if (commit := parent).name in self.made:
                return True
        return False

    def _own_commits(self) -> Iterator[Commit]:
        """Newest first. The walk never passes a made commit, whose parents were the run's to choose."""
        seen: set[str] = set()
        queue: list[tuple[int, Commit]] = []
        names = list(self._own)
        for _ in range(_MOST_WALKED + len(names)):
            for commit in filter(None, map(self.objects.commit, names)):
                if commit.name not in seen and commit.name not in self.made:
                    seen.add(commit.name)
                    heapq.heappush(queue, (-commit.time, commit))
            if not queue:
                return
            yield (commit := heapq.heappop(queue)[1])
            names = list(commit.parents)


class Ledger:
    """A run's use of the ledger of one git folder, with its submodules. It goes by the folder's inode."""

    def __init__(self, environ: places.Environ, top: str, git: ConfinedGit | None) -> None:
        self.top, self._git = top, git
        # Whether nothing of an earlier run's can have gone unentered.
        self.was_closed = False
        self._store = places.make_private(places.commits_folder(environ))
        self._path = ""
        self._in_use = -1

    def begin(self, is_untouched: bool) -> None:
        """Before the run's first change in the folder. Raises OSError."""
        self._path = os.path.join(self._store, str(os.stat(self.top).st_ino))
        with self._opened() as ledger:
            self._in_use = os.open(f"{self._path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
            self.was_closed = is_untouched and not ledger["open"]
            self._update(ledger, adopting=self.was_closed)
            ledger["open"] = True
            fcntl.flock(self._in_use, fcntl.LOCK_SH)

    def is_in_place(self) -> bool:
        return os.path.isdir(self.top) and os.path.basename(self._path) == str(os.stat(self.top).st_ino)

    def end(self) -> bool:
        """Once the tree has ended. False if the refs could not all be read.

        The ledger then stays open, as does that of a folder which the run has moved.
        """
        with self._opened() as ledger, open(self._in_use, "rb") as in_use:
            if not self.is_in_place():
                return True
            if is_whole := self._update(ledger):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    ledger["open"] = False
            return is_whole

    def abandon(self) -> None:
        """It stays open."""
        os.close(self._in_use)

    @contextlib.contextmanager
    def history(self, folder: str) -> Iterator[History]:
        """That of the repository which has this git folder."""
        with self._opened() as ledger, self._history(ledger, folder) as history:
            yield history

    def holds(self, folder: str, path: bytes, content: Content | None) -> bool:
        with self.history(folder) as history:
            return history.holds(path, content)

    def made(self, folder: str) -> set[str]:
        """The commits that runs have made in a repository. It may be asked outside a run."""
        self._path = os.path.join(self._store, str(os.stat(self.top).st_ino))
        with self.history(folder) as history:
            return set(history.made)

    def _update(self, ledger: dict[str, Any], adopting: bool = False) -> bool:
        is_whole = True
        try:
            for folder in refs.repositories(self.top):
                with self._history(ledger, folder) as history:
                    if adopting:
                        history.adopt(refs.tips(folder))
                    else:
                        is_whole &= history.settle(refs.tips(folder))
        except (OSError, ValueError):
            return False
        return is_whole

    @contextlib.contextmanager
    def _history(self, ledger: dict[str, Any], folder: str) -> Iterator[History]:
        part = ledger["repositories"].setdefault(os.path.relpath(folder, self.top), {})
        with contextlib.ExitStack() as cleanup:
            yield History(Objects(self._git, self._store, f"{folder}/objects", cleanup), part)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[dict[str, Any]]:
        """One that is damaged, or of a newer pinfold, is open and has nothing of the user's."""
        with open(os.path.join(self._store, "lock"), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            ledger, text = {"version": VERSION, "open": False, "repositories": {}}, b""
            with contextlib.suppress(FileNotFoundError), open(f"{self._path}.json", "rb") as file:
                ledger["open"], text = True, file.read()
                with contextlib.suppress(ValueError):
                    ledger = stored if (stored := json.loads(text)).get("version") == VERSION else ledger
            yield ledger
            if (new := json.dumps(ledger).encode()) != text:
                write_atomically(f"{self._path}.json", new)

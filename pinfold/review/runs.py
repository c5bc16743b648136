"""What one run changed, alike from its journal or, where there is no gate, from its snapshot."""

import abc
import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence

from pinfold import places
from pinfold.errors import PinfoldError
from pinfold.held.store import LARGEST, Content
from pinfold.held.store import present as present
from pinfold.log.retention import SUFFIX, log_files
from pinfold.undo import entries, journals, looking
from pinfold.undo.entries import Change, FileState
from pinfold.undo.journals import Journal

# In a sealed journal's folder, the file with the id of its run's log.
LOG_ID = "run"


class Run(abc.ABC):
    """What one run changed.

    `changes` have absolute paths. `key` tells the run from all others, and `flag` picks it for `undo`.
    """

    key: str
    title: str
    flag: str

    @property
    @abc.abstractmethod
    def changes(self) -> Sequence[Change]: ...

    @property
    def left_out(self) -> Sequence[str]:
        """The new folders that count as a tool's, so that nothing in them is among the changes."""
        return ()

    def old(self, change: Change, most: int = LARGEST) -> Content | None:
        """What the run found at the path. Raises OSError if that is not known."""
        return self._content(change, change.then, most)

    def new(self, change: Change, most: int = LARGEST) -> Content | None:
        """What the run left there. Raises OSError if that is not known."""
        return self._content(change, change.now, most)

    def _content(self, change: Change, side: FileState | None, most: int) -> Content | None:
        if side is None:
            return None
        data = self._data(change, side, most) if side.is_file else os.fsencode(side.content)
        return Content(side.mode, data)

    def warnings(self, workspace: str) -> list[str]:
        return []

    def is_undone(self, change: Change) -> bool:
        return False

    @abc.abstractmethod
    def _data(self, change: Change, side: FileState, most: int) -> bytes:
        """Cut just past `most` bytes."""

    @abc.abstractmethod
    def undo(self, path: str) -> str:
        """Puts back what the run found, whatever is there now. Gives the flag that takes that back."""


class JournalRun(Run):
    """A run that has a journal.

    `others` are all of the workspace's journals, in which content that has changed since may be found.
    """

    def __init__(
        self, it: Journal, others: Sequence[Journal], environ: places.Environ, workspace: str
    ) -> None:
        self._journal, self._others, self._environ, self._workspace = it, others, environ, workspace
        self.key, self.title, self.flag = repr(it.about.time), it.title(), f"--run {it.number}"

    @property
    def changes(self) -> Sequence[Change]:
        return self._journal.outcome.changes

    @property
    def left_out(self) -> Sequence[str]:
        return self._journal.outcome.left_out

    def warnings(self, workspace: str) -> list[str]:
        return journals.warnings(self._journal, workspace)

    def is_undone(self, change: Change) -> bool:
        undos = (it for it in reversed(self._others) if it.about.cause == "undo")
        last = next((it for it in undos if change.path in it.by_path), None)
        is_later = last and last.about.time > self._journal.about.time
        return bool(last and is_later and looking.looks_alike(last.by_path[change.path].now, change.then))

    def _data(self, change: Change, side: FileState, most: int) -> bytes:
        from pinfold.undo.reverting import Contents

        contents = Contents(self._journal, self._others)
        if not (path := contents.find(change) if side is change.then else contents.find_new(change)):
            raise FileNotFoundError(change.path)
        with looking.reading(path) as file:
            return os.read(file, min(most, side.size) + 1)

    def undo(self, path: str) -> str:
        from pinfold.undo import reverting

        contents = reverting.Contents(self._journal, self._others)
        with journals.locked(os.path.dirname(self._journal.folder)):
            plan = reverting.plan(entries.select(list(self.changes), {path}), contents, True)
            steps, left = reverting.without_unkept(plan, contents, True)
            folder = places.new_journal(self._environ, self._workspace, began := time.time_ns())
            left = left or reverting.revert(contents, steps, folder, began, self._workspace)
            saved = journals.seal(folder)
        if left:
            raise PinfoldError(f"it was not put back: {next(iter(left.values()))}.", 1)
        return f"--run {saved.number}" if saved and saved.number else ""


class SnapshotRun(Run):
    """The last run, as its snapshot shows it. Its changes include those that the user made meanwhile."""

    def __init__(self, environ: places.Environ, workspace: str) -> None:
        from pinfold.undo import history, store, wording

        self._environ, self._workspace = environ, workspace
        self._open = functools.partial(store.open_store, store.folder_of(environ, workspace), lambda _: None)
        with self._open() as opened:
            found = history.compare(opened, workspace, environ, None, [])
            changes = history.of_the_run(opened, found)
        self._number, self._notes = found.then.heading.number, found.notes
        self.key, self.title = repr(found.then.heading.time), wording.title(found.then.heading)
        self.flag = ""  # With `--snapshot`, an undo would take back what the user has done since.
        self._changes = [it._replace(path=os.path.join(workspace, it.path)) for it in changes]

    @property
    def changes(self) -> Sequence[Change]:
        return self._changes

    def warnings(self, workspace: str) -> list[str]:
        return self._notes

    def _data(self, change: Change, side: FileState, most: int) -> bytes:
        if side is change.now:
            if not (now := present(change.path, most)):
                raise FileNotFoundError(change.path)
            return now.data
        data = b""
        with self._open() as store:
            for chunk in store.content(side):
                if len(data := data + chunk) > most:
                    break
        return data[: most + 1]

    def undo(self, path: str) -> str:
        from pinfold.undo import history, restore

        with self._open() as store:
            inner = journals.shown(path, self._workspace)
            then, newest, scan, changes, _ = history.compare(
                store, self._workspace, self._environ, self._number, [inner]
            )
            saved = store.add(time.time(), "undo", str(self._number), then.scope, scan.manifest, newest)
            store.commit()
            restorer = restore.Restorer(self._workspace, store.content, scan.seen, lambda *_: None)
            restorer.apply(changes)
        if restorer.failures:
            raise PinfoldError(f"it was not put back: {next(iter(restorer.failures.values()))}.", 1)
        return f"--snapshot {saved}"


def note_log(it: Journal, log_id: str) -> None:
    with contextlib.suppress(OSError), open(f"{it.folder}/{LOG_ID}", "w") as file:
        file.write(log_id)


def _is_of_log(it: Journal, log_id: str) -> bool:
    with contextlib.suppress(OSError), open(f"{it.folder}/{LOG_ID}") as file:
        return file.read() == log_id
    return False


def as_part_of(
    log_id: str, path: str, act: Callable[[], None], environ: places.Environ, workspace: str
) -> str:
    """Has `act` change a path, as if the run with this log had. Gives the flag that takes that back."""
    from pinfold.undo import amending, choosing

    known = (it for it in choosing.all_of(environ, workspace) if it.number and _is_of_log(it, log_id))
    into = next(known, None)
    if (it := amending.record(path, act, into, environ, workspace)) and not into:
        note_log(it, log_id)
    return f"--run {it.number}" if it else ""


def ended(environ: places.Environ, workspace: str, log_id: str | None = None) -> list[Run]:
    """The runs that have changed something, oldest first; or the one that has this log."""
    from pinfold.undo import choosing, history

    known = [it for it in choosing.all_of(environ, workspace) if it.number]
    if not known and history.has_snapshots(environ, workspace):
        logs = log_files(places.log_folder(environ, workspace))
        is_last = log_id is None or any(it.endswith(log_id + SUFFIX) for it in logs[-1:])
        return [SnapshotRun(environ, workspace)] if is_last else []
    chosen = (it for it in known if it.about.cause == "run" and (log_id is None or _is_of_log(it, log_id)))
    return [JournalRun(it, known, environ, workspace) for it in chosen]


def of(journal: Journal | None, has_snapshot: bool, environ: places.Environ, workspace: str) -> Run | None:
    """The run that this process supervises, by whichever record it has."""
    if journal:
        return JournalRun(journal, (), environ, workspace)
    return SnapshotRun(environ, workspace) if has_snapshot else None

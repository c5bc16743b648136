"""One workspace's snapshots, in a SQLite file: a write is whole or absent, whenever its process dies.

Large files lie beside it as clones, which share their blocks with the workspace's files until those change.
Each is cloned by itself, since Apple's clonefile(2) strongly discourages cloning a folder.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import sqlite3
import stat
import zlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from fsguard.macos.system import System
from pinfold import places
from pinfold.errors import PinfoldError
from pinfold.undo.entries import FileState, Manifest, chunks_of
from pinfold.undo.scope import Scope

# Version 2 added the clones, and two fields of a scope.
VERSION = 2
FILE, CLONES = "snapshots.db", "clones"
LIBRARY = System().library
CHUNK = 1 << 20
# Of the content that only older snapshots have.
MOST_BYTES = 2 << 30
MOST_KEPT = 50
LONGEST_AGE = 30 * 24 * 3600

# `retired` names the last snapshot that has each chunk which the newest does not. Snapshots go oldest
# first, so pruning never has to read them.
SCHEMA = """
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE snapshots (
    number INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, cause TEXT, label TEXT, tree BLOB
);
CREATE TABLE chunks (name TEXT UNIQUE, data BLOB);
CREATE TABLE retired (name TEXT PRIMARY KEY, last INTEGER) WITHOUT ROWID;
PRAGMA user_version = 1;
COMMIT;
"""

# `endings` has, for a run that was seen to end, the paths that it changed, as it left them.
UPGRADE = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS endings (number INTEGER PRIMARY KEY, paths TEXT);
CREATE TABLE clones (name TEXT PRIMARY KEY, size INTEGER) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_RETIRED_SIZES = """
SELECT last, total(coalesce(size, length(data))) FROM retired
LEFT JOIN clones USING (name) LEFT JOIN chunks USING (name) GROUP BY last ORDER BY last DESC
"""
# A clone would have these flags too, and could never be removed.
_LOCKED = stat.UF_IMMUTABLE | stat.UF_APPEND | stat.SF_IMMUTABLE | stat.SF_APPEND

# A path's mode and content, or None for one that is absent.
Ending = dict[str, list[int | str] | None]

Occasion = Literal["run", "undo"]


class Heading(NamedTuple):
    """A snapshot without its content: its number, and when and why it was taken.

    `label` is the run's program, or what the undo went back to.
    """

    number: int
    time: float
    cause: Occasion
    label: str


class Snapshot(NamedTuple):
    """A workspace as it was before one run or undo. Its files' content is in the store."""

    heading: Heading
    scope: Scope
    manifest: Manifest


def folder_of(environ: places.Environ, workspace: str) -> str:
    return os.path.join(places.snapshots_folder(environ), places.workspace_key(workspace))


def name_of(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=20).hexdigest()


def is_clone(name: str) -> bool:
    return name.startswith("@")


class SnapshotStore:
    """A workspace's snapshots and their content, which is in clones, or in chunks named by their hash.

    Nothing lasts until `commit`.
    """

    def __init__(self, database: sqlite3.Connection, folder: str) -> None:
        self._database, self._clones = database, os.path.join(folder, CLONES)

    @functools.cached_property
    def _clone(self) -> Callable[[int, str], None]:
        from fsguard.macos.launch.libsystem import LibSystem

        places.make_private(self._clones)
        return LibSystem(LIBRARY).clone

    def clone(self, descriptor: int, status: os.stat_result, stamp: str) -> str:
        """The name of the open file's clone. Empty if none can be made, as on another volume."""
        name = f"@{status.st_dev:x}.{stamp}.{status.st_size:x}"
        if self._database.execute("SELECT 1 FROM clones WHERE name = ?", (name,)).fetchone():
            return name
        if getattr(status, "st_flags", 0) & _LOCKED:
            return ""
        path = os.path.join(self._clones, name)
        try:
            with contextlib.suppress(FileExistsError):  # A process that was killed has made it.
                self._clone(descriptor, path)
            os.chmod(path, 0o600)
        except OSError:
            return ""
        self._database.execute("INSERT INTO clones VALUES (?, ?)", (name, status.st_size))
        return name

    def sweep(self) -> None:
        """Drops what was not committed, and removes the clones that no snapshot has."""
        if not self._database.total_changes:
            return
        self._database.rollback()
        with contextlib.suppress(OSError):
            kept = {name for (name,) in self._database.execute("SELECT name FROM clones")}
            for name in set(os.listdir(self._clones)) - kept:
                os.unlink(os.path.join(self._clones, name))

    def put(self, data: bytes) -> str:
        name = name_of(data)
        self._database.execute("INSERT OR IGNORE INTO chunks VALUES (?, ?)", (name, data))
        return name

    def content(self, entry: FileState) -> Iterator[bytes]:
        if is_clone(entry.content):
            with open(os.path.join(self._clones, entry.content), "rb") as file:
                yield from iter(lambda: file.read(CHUNK), b"")
            return
        for name in entry.content.split():
            row = self._database.execute("SELECT data FROM chunks WHERE name = ?", (name,)).fetchone()
            if row is None or name_of(row[0]) != name:
                raise sqlite3.DatabaseError("a file's content is damaged")
            yield row[0]

    def headings(self) -> list[Heading]:
        """Oldest first."""
        rows = self._database.execute("SELECT number, time, cause, label FROM snapshots ORDER BY number")
        return [Heading(*row) for row in rows]

    def load(self, heading: Heading) -> Snapshot:
        query = "SELECT tree FROM snapshots WHERE number = ?"
        (data,) = self._database.execute(query, (heading.number,)).fetchone()
        scope, entries, skipped = json.loads(zlib.decompress(data))
        manifest = Manifest({path: FileState._make(fields) for path, fields in entries.items()}, skipped)
        return Snapshot(heading, Scope(*scope), manifest)

    def newest(self) -> Snapshot | None:
        headings = self.headings()
        return self.load(headings[-1]) if headings else None

    def add(
        self,
        time: float,
        cause: Occasion,
        label: str,
        scope: Scope,
        manifest: Manifest,
        newest: Snapshot | None,
    ) -> int:
        """`newest` is what `newest()` gave."""
        data = zlib.compress(json.dumps([scope, *manifest], separators=(",", ":")).encode(), 1)
        row = self._database.execute(
            "INSERT INTO snapshots VALUES (NULL, ?, ?, ?, ?)", (time, cause, label, data)
        )
        if newest:
            before, after = chunks_of(newest.manifest.entries), chunks_of(manifest.entries)
            self._database.executemany("DELETE FROM retired WHERE name = ?", zip(after - before))
            retired = ((name, newest.heading.number) for name in before - after)
            self._database.executemany("INSERT INTO retired VALUES (?, ?)", retired)
        return row.lastrowid or 0

    def note_ending(self, heading: Heading, ending: Ending) -> None:
        self._database.execute("DELETE FROM endings WHERE number NOT IN (SELECT number FROM snapshots)")
        self._database.execute("REPLACE INTO endings VALUES (?, ?)", (heading.number, json.dumps(ending)))

    def ending(self, heading: Heading) -> Ending | None:
        row = self._database.execute(
            "SELECT paths FROM endings WHERE number = ?", (heading.number,)
        ).fetchone()
        return json.loads(row[0]) if row else None

    def roll_back(self) -> None:
        self._database.rollback()

    def drop_duplicate(self, heading: Heading) -> None:
        """Only for a snapshot whose chunks the next one has too."""
        self._database.execute("DELETE FROM snapshots WHERE number = ?", (heading.number,))

    def prune(self, now: float) -> list[Heading]:
        """Gives those that have gone for their size.

        The newest two always stay, so that a run after a long pause does not cost the last undo.
        """
        headings = self.headings()
        young = [each for each in headings[-MOST_KEPT:] if now - each.time <= LONGEST_AGE]
        size, last_too_large = 0, 0
        for last, more in self._database.execute(_RETIRED_SIZES).fetchall():
            if (size := size + more) > MOST_BYTES:
                last_too_large = max(last_too_large, last)
        fitting = [each for each in young if each.number > last_too_large]
        oldest = (min(each.number for each in (*fitting, *headings[-2:])),)
        for statement in (
            "DELETE FROM snapshots WHERE number < ?",
            "DELETE FROM chunks WHERE name IN (SELECT name FROM retired WHERE last < ?)",
            "DELETE FROM clones WHERE name IN (SELECT name FROM retired WHERE last < ?)",
            "DELETE FROM retired WHERE last < ?",
        ):
            self._database.execute(statement, oldest)
        return [each for each in young if each.number < oldest[0]]

    def commit(self) -> None:
        self._database.commit()


@contextlib.contextmanager
def open_store(folder: str, say: Callable[[str], None]) -> Iterator[SnapshotStore]:
    """Locks and opens a workspace's store of snapshots, and makes or upgrades it if need be.

    One process at a time has the store, and with it the right to restore the workspace.
    """
    path = os.path.join(places.make_private(folder), FILE)
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another snapshot, diff or undo of this workspace")
            fcntl.flock(lock, fcntl.LOCK_EX)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        with contextlib.closing(sqlite3.connect(path)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise PinfoldError(f"{path} was written by a newer pinfold. Upgrade pinfold to use it.")
            if not version:
                database.executescript(SCHEMA)
            if version < VERSION:
                database.executescript(UPGRADE)
            store = SnapshotStore(database, folder)
            try:
                yield store
            finally:
                store.sweep()
    except (sqlite3.Error, zlib.error) as error:
        raise PinfoldError(
            f"the snapshots in {path} cannot be used: {error}. If the disk is full, make room. "
            "Removing that file discards this workspace's snapshots."
        ) from None
    finally:
        os.close(lock)

"""Opens agents' SQLite databases, and has Codex bring its index of sessions up to date.

The supervisor's own SQLite opens only the user's. One in the private home goes to `database_process`, whose
answers are as hostile as the database. Every failure is an OSError.
"""

import contextlib
import os
import sqlite3
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import quote

from fsguard.channel import Channel
from fsguard.codec import ProtocolError
from pinfold.home.agents import database_process as process
from pinfold.home.agents.database_process import LARGEST_DATABASE, MOST_SECONDS, Dump, Found, Ran
from pinfold.hostile import HostileFolder
from pinfold.interpreter import Helper
from pinfold.policy.settings import Settings, import_path, is_open

Row = dict[str, Any]
_MAGIC = b"SQLite format 3\0"
_BAD_VALUES = (LookupError, OverflowError, TypeError, ValueError)


class DatabaseCopy:
    """A database that the process has in its memory, with as much of a connection's methods as is used."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def execute(self, text: str, parameters: Sequence[object] = ()) -> list[Row]:
        return self.executemany(text, [parameters])

    def executemany(self, text: str, parameters: Iterable[Sequence[object]]) -> list[Row]:
        """Also for a query: it gives the rows of all the runs."""
        rows: list[Row] = []
        room = LARGEST_DATABASE
        for batch in process.batches(parameters):
            self._channel.send(process.Execute(text, batch))
            found: list[list[object]] = []
            while isinstance(reply := self._receive(), Found):
                found += (more := list(map(process.unpacked, reply.rows)))
                if (room := room - sum(map(process.weight, more))) < 0:
                    raise ProtocolError("the rows are larger than any database")
            if not isinstance(reply, Ran):
                raise ProtocolError("the rows have no end")
            rows += (dict(zip(reply.columns, it, strict=True)) for it in found)
        return rows

    def image(self) -> bytes:
        """Commits, and gives the file's new content, or nothing if no row has changed."""
        self._channel.send(process.Save())
        if not isinstance(reply := self._receive(), Dump) or not 0 <= reply.size <= LARGEST_DATABASE:
            raise ProtocolError("no database follows")
        with open(self._channel.fileno(), "rb", closefd=False) as stream:
            image = stream.read(reply.size)
        if len(image) < reply.size or (image and not image.startswith(_MAGIC)):
            raise ProtocolError("that is no whole database")
        return image

    def _receive(self) -> object:
        reply, descriptors = self._channel.receive()
        for descriptor in descriptors:
            os.close(descriptor)
        if descriptors:
            raise ProtocolError("it sent a descriptor")
        return reply


Database = sqlite3.Connection | DatabaseCopy


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, ProtocolError, EOFError, ConnectionError, RuntimeError, *_BAD_VALUES):
        raise OSError(0, "a database is busy, damaged or of an unknown kind") from None


@contextlib.contextmanager
def opened(path: str, settings: Settings) -> Iterator[sqlite3.Connection]:
    """One of the user's. Its rows are dictionaries. Changes are committed at the end, or none is."""
    real = os.path.realpath(path)
    if is_open(settings, path) or any(is_open(settings, real + it) for it in ("-wal", "-shm", "-journal")):
        raise OSError(0, "the policy lets the sandbox write your own database, so it is not opened")
    deadline, address = time.monotonic() + MOST_SECONDS, f"file:{quote(os.fsencode(real))}?mode=rw"
    with _as_damage(), contextlib.closing(sqlite3.connect(address, uri=True)) as database, database:
        database.row_factory = lambda cursor, row: dict(sqlite3.Row(cursor, row))
        database.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        process.distrust(database)
        yield database


def _open_files(home: HostileFolder, inner: str, closing: contextlib.ExitStack) -> list[int]:
    """Descriptors for reading the database and its log. Without a database, SQLite ignores a log."""
    found = []
    for path in (inner, f"{inner}-wal"):
        if not home.status(path):
            break
        above, name = os.path.split(path)
        with contextlib.suppress(OSError), home.opened(above) as folder:
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
            closing.callback(os.close, file)
            if stat.S_ISREG((status := os.fstat(file)).st_mode) and status.st_size <= LARGEST_DATABASE:
                found.append(file)
                continue
        raise OSError(0, "the database inside is too large, or is no plain file")
    return found


@contextlib.contextmanager
def copied(home: HostileFolder, inner: str, settings: Settings) -> Iterator[DatabaseCopy]:
    """A copy, which replaces the database if rows have changed. No agent may be running inside."""
    if not hasattr(sqlite3.Connection, "serialize"):
        raise OSError(0, "this needs a Python with SQLite 3.36 or later")
    with _as_damage(), contextlib.ExitStack() as closing:
        files = _open_files(home, inner, closing)
        helper = Helper(process.__name__, import_path(settings), [Found, Ran, Dump])
        closing.callback(helper.close)
        timer = threading.Timer(MOST_SECONDS, helper.channel.stop_receiving)
        timer.start()
        closing.callback(timer.join)
        closing.callback(timer.cancel)
        helper.channel.send(process.Load(), files)
        yield (database := DatabaseCopy(helper.channel))
        image = database.image()
    if image:
        home.write(inner, image)
        for suffix in ("-wal", "-shm"):
            home.remove(inner + suffix)


def reindex_codex(
    side: HostileFolder, sessions: str, first: str, settings: Settings, is_hostile: bool
) -> None:
    """Codex lists sessions from an index that it fills once. This has it go on from the session `first`."""
    folder, top = os.path.split(sessions)
    for name in (os.path.join(folder, it) for it in side.names(folder) if fnmatchcase(it, "state_*.sqlite")):
        path = f"{side.root}/{name}"
        with copied(side, name, settings) if is_hostile else opened(path, settings) as database:
            database.execute(
                "UPDATE backfill_state SET status = 'pending', last_watermark = ?"
                " WHERE status = 'complete' OR last_watermark > ?",
                [f"{top}/{first[:-1]}"] * 2,
            )

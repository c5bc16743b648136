"""The entry point of the process that opens one database that a sandbox has written, and its messages.

SQLite's parser is C, so it gets a process that can read only its own code and write no file. That works on a
copy in memory, and ends at any error.
"""

import binascii
import operator
import os
import resource
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from fsguard.channel import Channel
from pinfold.home.agents import wal

LARGEST_DATABASE = 1 << 30
MOST_SECONDS = 60
MOST_MEMORY = 4 << 30
_BATCH_BYTES = 1 << 20
# Where a header says that the database has a log, which one in memory cannot have.
_LOG_FLAGS, _WITH_LOG, _WITHOUT_LOG = slice(18, 20), b"\2\2", b"\1\1"


class Blob(NamedTuple):
    """A value of bytes, which JSON would not tell from a text."""

    base64: str


Packed = list[str | int | float | Blob | None]


class Load(NamedTuple):
    """To the process, first. It comes with descriptors of the database and then of its log, if they exist."""


class Execute(NamedTuple):
    """To the process: run this once with each list of parameters. The reply is any `Found`, then `Ran`."""

    text: str
    parameters: list[Packed]


class Save(NamedTuple):
    """To the process, last. The reply is a `Dump`."""


class Found(NamedTuple):
    """From the process: some of a statement's rows."""

    rows: list[Packed]


class Ran(NamedTuple):
    """From the process: the statement has no more rows, and these were their columns."""

    columns: tuple[str, ...]


class Dump(NamedTuple):
    """From the process: the database follows in this many plain bytes. With none, no row has changed."""

    size: int


def weight(row: Sequence[object]) -> int:
    """Roughly the bytes that a row takes."""
    return 64 * (len(row) + 1) + sum(map(operator.length_hint, row))


def batches(rows: Iterable[Sequence[Any]]) -> Iterator[list[Packed]]:
    """The rows as they travel, in lists that each fit a message."""
    batch: list[Packed] = []
    size = 0
    for row in rows:
        batch.append([Blob(binascii.b2a_base64(it).decode()) if type(it) is bytes else it for it in row])
        if (size := size + weight(row)) > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def unpacked(row: Packed) -> list[object]:
    return [binascii.a2b_base64(it.base64) if isinstance(it, Blob) else it for it in row]


def distrust(database: sqlite3.Connection) -> None:
    database.execute("PRAGMA trusted_schema = OFF")
    database.execute("PRAGMA cell_size_check = ON")


def _limit(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (most if hard < 0 else min(hard, most),) * 2)


def main() -> NoReturn:
    from pinfold.proxy import confinement  # The supervisor imports the messages, and needs none of this.

    supervisor = confinement.detach([Load, Execute, Save])
    _limit(resource.RLIMIT_CPU, MOST_SECONDS)
    if sys.platform == "linux":
        _limit(resource.RLIMIT_AS, MOST_MEMORY)
    confinement.confine(dials=False)
    serve(supervisor)
    os._exit(0)


def _read(descriptor: int) -> bytes:
    with open(descriptor, "rb") as file:
        return file.read(min(os.fstat(descriptor).st_size, LARGEST_DATABASE))


def _load(database: sqlite3.Connection, descriptors: Sequence[int]) -> bool:
    """Gives whether the database is one that keeps a log."""
    image = bytearray(_read(descriptors[0]) if descriptors else b"")
    for log in descriptors[1:]:
        wal.apply(_read(log), image, LARGEST_DATABASE)
    if has_log := image[_LOG_FLAGS] == _WITH_LOG:
        image[_LOG_FLAGS] = _WITHOUT_LOG
    if image:
        database.deserialize(image)
    return has_log


def serve(supervisor: Channel) -> None:
    database = sqlite3.connect(":memory:")
    distrust(database)
    database.execute("PRAGMA temp_store = MEMORY")
    has_log, cursor = _load(database, supervisor.receive()[1]), database.cursor()
    while isinstance(order := supervisor.receive()[0], Execute):
        rows = (row for each in order.parameters for row in cursor.execute(order.text, unpacked(each)))
        for batch in batches(rows):
            supervisor.send(Found(batch))
        supervisor.send(Ran(tuple(it[0] for it in cursor.description or ())))
    database.commit()
    image = bytearray(database.serialize() if database.total_changes else b"")
    if image and has_log:
        image[_LOG_FLAGS] = _WITH_LOG
    supervisor.send(Dump(len(image)))
    with open(supervisor.fileno(), "wb", closefd=False) as stream:
        stream.write(image)

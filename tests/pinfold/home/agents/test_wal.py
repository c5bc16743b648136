"""A log gives the very bytes that SQLite's own recovery gives."""

import contextlib
import sqlite3
import struct

import pytest

from pinfold.home.agents import wal

ROWS = (
    "WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 40) INSERT INTO t SELECT randomblob(900) FROM n;"
)
HISTORIES = {
    "growing": f"{ROWS} UPDATE t SET v = 'a' WHERE rowid = 3; {ROWS}",
    "shrinking": f"{ROWS} PRAGMA wal_checkpoint; DELETE FROM t WHERE rowid > 2; VACUUM;",
    "over an older log": f"{ROWS * 3} PRAGMA wal_checkpoint(RESTART); UPDATE t SET v = 'a' WHERE rowid = 3;",
    "not committed": f"{ROWS} PRAGMA cache_size = 1; BEGIN; {ROWS * 9}",
}


def left_by(folder, script, page_size=512):
    """The two files as a process that is killed leaves them."""
    with contextlib.closing(sqlite3.connect(folder / "a.db")) as database:
        database.executescript(
            f"PRAGMA page_size = {page_size}; PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;"
            f"CREATE TABLE t (v); {script}"
        )
        return (folder / "a.db").read_bytes(), (folder / "a.db-wal").read_bytes()


def by_sqlite(folder, image, log):
    (folder / "b.db").write_bytes(image)
    (folder / "b.db-wal").write_bytes(log)
    with contextlib.closing(sqlite3.connect(folder / "b.db")) as database:
        database.executescript("PRAGMA synchronous = OFF; PRAGMA wal_checkpoint(TRUNCATE);")
    return (folder / "b.db").read_bytes()


def by_us(image, log, most_bytes=1 << 30):
    wal.apply(log, result := bytearray(image), most_bytes)
    return result


def restated(log, magic=0x377F0682, version=3007000):
    """A log of 512-byte pages with another header, and checksums that fit it."""
    order, head = "<>"[magic & 1], struct.pack(">2L", magic, version) + log[8:24]
    result = head + struct.pack(">2L", *(total := wal._checksum(order, head, (0, 0))))
    for start in range(32, len(log), 536):
        frame = log[start : start + 536]
        total = wal._checksum(order, frame[:8] + frame[24:], total)
        result += frame[:16] + struct.pack(">2L", *total) + frame[24:]
    return result


@pytest.mark.parametrize("page_size", [512, 4096, 65536])
@pytest.mark.parametrize("history", HISTORIES)
def test_what_was_committed_is_applied(tmp_path, history, page_size):
    image, log = left_by(tmp_path, HISTORIES[history], page_size)
    assert by_us(image, log) == by_sqlite(tmp_path, image, log) != image


def test_a_log_counts_up_to_where_it_is_cut_or_damaged(tmp_path):
    image, log = left_by(tmp_path, "INSERT INTO t VALUES (randomblob(400));" * 4)
    results = set()
    for place in [*range(0, 60, 4), *range(60, len(log), 131), *range(32, len(log) + 1, 536)]:
        flipped = log[:place] + bytes(it ^ 1 for it in log[place : place + 1]) + log[place + 1 :]
        for damaged in (log[:place], flipped):
            results.add(expected := by_sqlite(tmp_path, image, damaged))
            assert by_us(image, damaged) == expected, place
    assert len(results) == 6


def test_the_checksums_may_be_in_either_byte_order(tmp_path):
    image, log = left_by(tmp_path, ROWS)
    other = restated(log, magic=0x377F0683)
    assert by_us(image, other) == by_sqlite(tmp_path, image, other) == by_us(image, log) != image


def test_a_log_of_an_empty_file_is_ignored(tmp_path):
    _, log = left_by(tmp_path, ROWS)
    assert by_us(b"", log) == by_sqlite(tmp_path, b"", log) == b""


def test_an_unknown_version_and_too_large_a_result_are_refused(tmp_path):
    image, log = left_by(tmp_path, ROWS)
    size = len(by_us(image, log))
    assert by_us(image, log, size)
    with pytest.raises(ValueError, match="too large"):
        by_us(image, log, size - 1)
    with pytest.raises(ValueError, match="version"):
        by_us(image, restated(log, version=3007001))

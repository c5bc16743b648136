"""Applies SQLite's write-ahead log to a database's bytes, as SQLite does when it opens the two files.

SQLite reads a log only from a file, and `database_process` may make none. The format is in section 4 of
https://sqlite.org/fileformat2.html.
"""

import struct
from collections.abc import Iterator

_HEAD = struct.Struct(">4L8s2L")  # Magic, version, page size, sequence number, salt, checksum.
_FRAME = struct.Struct(">2L8s2L")  # Page number, pages in the database if it commits, salt, checksum.
_BYTE_ORDERS = {0x377F0682: "<", 0x377F0683: ">"}
_VERSION = 3007000
_PAGE_SIZES = [512 << it for it in range(8)]


def _checksum(order: str, data: bytes, start: tuple[int, ...]) -> tuple[int, int]:
    first, second = start
    for even, odd in struct.iter_unpack(f"{order}2L", data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return first, second


def _frames(log: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each frame's page number, count of pages and page, up to one that is torn or left from an older log."""
    if len(log) <= _HEAD.size:
        return
    magic, version, size, _, salt, *stated = _HEAD.unpack_from(log)
    order, total = _BYTE_ORDERS.get(magic), tuple(stated)
    if not order or size not in _PAGE_SIZES or _checksum(order, log[:24], (0, 0)) != total:
        return
    if version != _VERSION:
        raise ValueError("the log is of an unknown version")
    for start in range(_HEAD.size + _FRAME.size, len(log) - size + 1, _FRAME.size + size):
        head, page = log[start - _FRAME.size : start], log[start : start + size]
        number, count, its_salt, *stated = _FRAME.unpack(head)
        total = _checksum(order, head[:8] + page, total)
        if not number or its_salt != salt or total != tuple(stated):
            return
        yield number, count, page


def apply(log: bytes, database: bytearray, most_bytes: int) -> None:
    """Writes what the log has committed into the database. Raises ValueError."""
    committed, pending, length = dict[int, bytes](), dict[int, bytes](), len(database)
    for number, count, page in _frames(log) if database else ():
        pending[(number - 1) * len(page)] = page
        if count:
            committed |= pending
            pending, length = {}, count * len(page)
    if length > most_bytes:
        raise ValueError("the database is too large")
    database[length:] = bytes(max(0, length - len(database)))
    for start, page in committed.items():
        if start < length:
            database[start : start + len(page)] = page

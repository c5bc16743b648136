"""Streams one HTTP/1 body, and reads no further than its end."""

import re

from egress.limits import HEAD_BYTES
from egress.messages import CHUNKED, UNTIL_CLOSE
from egress.wire import TooLong, Wire

LINE_END = re.compile(rb"\n")
CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(?:;[^\0\r\n]*)?\r\n")
PIECE_BYTES = 256 * 1024


async def copy_body(source: Wire, sink: Wire, length: int, as_chunks: bool) -> None:
    """Chunks are framed afresh, without extensions or trailers. Bad framing raises ValueError."""
    if length == UNTIL_CLOSE:
        while data := await source.read_some(PIECE_BYTES):
            await sink.send(data)
    elif length == CHUNKED:
        try:
            await copy_chunks(source, sink, as_chunks)
        except TooLong:
            raise ValueError("a chunk's line is too long") from None
    else:
        await copy_exactly(source, sink, length, as_chunks=False)


async def copy_exactly(source: Wire, sink: Wire, count: int, as_chunks: bool) -> None:
    while count:
        data = await source.read_some(min(count, PIECE_BYTES))
        if not data:
            raise EOFError
        count -= len(data)
        await sink.send(b"%x\r\n%b\r\n" % (len(data), data) if as_chunks else data)


async def copy_chunks(source: Wire, sink: Wire, as_chunks: bool) -> None:
    while size := chunk_size(await source.read_through(LINE_END, HEAD_BYTES)):
        await copy_exactly(source, sink, size, as_chunks)
        if await source.read_exactly(2) != b"\r\n":
            raise ValueError("a chunk is longer than it says")
    room = HEAD_BYTES
    while (trailer := await source.read_through(LINE_END, room)) != b"\r\n":
        if not trailer.endswith(b"\r\n"):
            raise ValueError("a trailer does not end in CRLF")
        room -= len(trailer)
    if as_chunks:
        await sink.send(b"0\r\n\r\n")


def chunk_size(line: bytes) -> int:
    match = CHUNK_LINE.fullmatch(line)
    if match is None:
        raise ValueError("a chunk has no valid size")
    return int(match[1], 16)

"""HTTP/1 heads as plain values. The proxy writes each head afresh, so no quirk of the original passes."""

import re
from typing import NamedTuple

import httptools

from egress.limits import HEAD_BYTES
from egress.transport.stream import Stream, TooLong

HEAD_END = re.compile(rb"\n\r?\n")
ABSOLUTE_TARGET = re.compile(rb"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)", re.DOTALL)
CHUNKED, UNTIL_CLOSE = -1, -2
HOP_BY_HOP = frozenset(
    (
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    )
)

Headers = list[tuple[bytes, bytes]]


class RequestLine(NamedTuple):
    """The first line of an HTTP/1 request, in parts.

    Split without judgement, so that even a malformed request can be logged under its host.
    """

    method: bytes
    scheme: bytes
    authority: str
    path: bytes
    version: bytes


class Request(NamedTuple):
    """A request's head. `length` is the body's size, or CHUNKED."""

    line: RequestLine
    headers: Headers
    length: int
    keep_alive: bool
    upgrade: bool


class Response(NamedTuple):
    """A response's head. `length` is the body's size, CHUNKED or UNTIL_CLOSE."""

    status: int
    phrase: bytes
    headers: Headers
    length: int
    keep_alive: bool


class Collector:
    """Gathers the head of one message from the parser's callbacks.

    httptools reports by callback, and resets its flags once a message is complete.
    """

    parser: httptools.HttpRequestParser | httptools.HttpResponseParser

    def __init__(self) -> None:
        self.headers: Headers = []
        self.phrase = b""
        self.complete = self.keep_alive = False

    def on_status(self, phrase: bytes) -> None:
        self.phrase += phrase

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value.strip(b" \t")))

    def on_headers_complete(self) -> None:
        self.complete, self.keep_alive = True, self.parser.should_keep_alive()

    def feed(self, parser: httptools.HttpRequestParser | httptools.HttpResponseParser, head: bytes) -> None:
        self.parser = parser
        try:
            parser.feed_data(head)
        except httptools.HttpParserUpgrade:
            pass
        except httptools.HttpParserError as error:
            raise ValueError(str(error)) from None
        finally:
            del self.parser
        if not self.complete:
            raise ValueError("its head is incomplete")


def values(headers: Headers, name: bytes) -> list[bytes]:
    return [value for key, value in headers if key.lower() == name]


def tokens(headers: Headers, name: bytes) -> list[bytes]:
    return [token.strip().lower() for value in values(headers, name) for token in value.split(b",")]


def split_request_line(head: bytes) -> RequestLine:
    method, _, rest = head.partition(b"\r\n")[0].partition(b" ")
    target, space, version = rest.rpartition(b" ")
    if not space:
        target, version = rest, b""
    scheme, authority, path = b"", b"", target
    if method == b"CONNECT":
        authority, path = target, b"/"
    elif absolute := ABSOLUTE_TARGET.fullmatch(target):
        scheme, authority, path = absolute.groups()
        path = path if path.startswith(b"/") else b"/" + path
    host_and_port = authority.rpartition(b"@")[2].decode(errors="backslashreplace")
    return RequestLine(method, scheme.lower(), host_and_port, path, version)


def body_length(headers: Headers, otherwise: int) -> int:
    codings, lengths = tokens(headers, b"transfer-encoding"), values(headers, b"content-length")
    if codings:
        if codings != [b"chunked"] or lengths:
            raise ValueError("its Transfer-Encoding is not just `chunked`, or comes with a Content-Length")
        return CHUNKED
    if len(lengths) > 1:
        raise ValueError("it has more than one Content-Length")
    return int(lengths[0]) if lengths else otherwise


def parse_request(line: RequestLine, head: bytes) -> Request:
    if line.version not in (b"HTTP/1.1", b"HTTP/1.0"):
        raise ValueError("its first line is not `METHOD TARGET HTTP/1.1`")
    if not line.method.replace(b"-", b"").isalpha() or re.search(rb"[\0- \x7f]", line.path):
        raise ValueError("its first line holds a space or a control character")
    collector = Collector()
    # llhttp knows a fixed list of methods and refuses international hosts, so it gets the headers alone.
    collector.feed(
        httptools.HttpRequestParser(collector),
        b"POST / %b\r\n%b" % (line.version, head.partition(b"\r\n")[2]),
    )
    headers, modern = collector.headers, line.version == b"HTTP/1.1"
    length = body_length(headers, 0)
    if length == CHUNKED and not modern:
        raise ValueError("HTTP/1.0 has no chunked bodies")
    upgrade = modern and b"upgrade" in tokens(headers, b"connection") and bool(values(headers, b"upgrade"))
    return Request(line, headers, length, modern and collector.keep_alive, upgrade)


def parse_response(head: bytes, method: bytes) -> Response:
    collector = Collector()
    parser = httptools.HttpResponseParser(collector)
    collector.feed(parser, head)
    status = parser.get_status_code()
    if status < 100 or re.search(rb"[\0\r\n]", collector.phrase):
        raise ValueError("its status line is invalid")
    bodiless = method == b"HEAD" or status < 200 or status in (204, 304)
    length = 0 if bodiless else body_length(collector.headers, UNTIL_CLOSE)
    return Response(status, collector.phrase, collector.headers, length, collector.keep_alive)


def end_to_end(headers: Headers, upgrade: bool) -> Headers:
    """Without the headers of one hop. `Connection` cannot name away the one that frames the body."""
    dropped = HOP_BY_HOP.union(tokens(headers, b"connection")) - {b"content-length"}
    kept = [header for header in headers if header[0].lower() not in dropped]
    if upgrade:
        kept += [(b"Connection", b"Upgrade"), *((b"Upgrade", value) for value in values(headers, b"upgrade"))]
    return kept


def write_head(first_line: bytes, headers: Headers) -> bytes:
    return b"\r\n".join((first_line, *map(b": ".join, headers), b"", b""))


LINE_END = re.compile(rb"\n")
CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(?:;[^\0\r\n]*)?\r\n")
PIECE_BYTES = 256 * 1024


async def copy_body(source: Stream, sink: Stream, length: int, as_chunks: bool) -> None:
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


async def copy_exactly(source: Stream, sink: Stream, count: int, as_chunks: bool) -> None:
    while count:
        data = await source.read_some(min(count, PIECE_BYTES))
        if not data:
            raise EOFError
        count -= len(data)
        await sink.send(b"%x\r\n%b\r\n" % (len(data), data) if as_chunks else data)


async def copy_chunks(source: Stream, sink: Stream, as_chunks: bool) -> None:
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

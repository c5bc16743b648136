"""Inspects the connections to package registries, which need no more than HTTP/1 and a header.

mitmproxy takes a second to load and milliseconds for each request, and every install would pay for that.
"""

import contextlib
import socket
import ssl
import zlib
from collections.abc import Callable, Mapping, Sequence

from egress.inspect.authority import issue_as_pem
from egress.inspect.messages import Dial, JudgeRequest, Visit
from egress.inspect.mitm.values import Source, Values, wanted, with_values
from egress.inspect.mitm.visits import DISTRUST, Send, VisitLink, VisitService
from egress.inspect.secrets import BodyMask, Swap, conceal, take_out
from egress.inspect.setup import MitmSetup
from egress.limits import HEAD_BYTES
from egress.protocols import http
from egress.protocols.http import CHUNKED, HEAD_END, PIECE_BYTES, UNTIL_CLOSE, Headers, Request, Response
from egress.refusals import Failure, http_response
from egress.rules.accounts import Account
from egress.rules.names import join_host_port
from egress.transport.stream import Stream, TooLong, reset_on_close
from egress.transport.tls import TlsStream, client_context

CHUNKED_HEADER = (b"Transfer-Encoding", b"chunked")
ARCHIVES = (b".gz", b".tgz", b".crate")


def without(headers: Headers, *names: bytes) -> Headers:
    return [header for header in headers if header[0].lower() not in names]


class BodyWriter(Stream):
    """Takes a response's body, and sends it on with the secrets overwritten. An empty piece ends it."""

    def __init__(self, client: Stream, swaps: Sequence[Swap], gzipped: bool, chunked: bool) -> None:
        self.client, self.mask, self.chunked = client, BodyMask(swaps), chunked
        self.gzip = zlib.decompressobj(16 + zlib.MAX_WBITS) if gzipped else None

    async def send(self, data: bytes) -> None:
        if self.gzip is None or not data:
            await self.write(data)
            return
        while piece := self.gzip.decompress(data, PIECE_BYTES):
            await self.write(piece)
            data = self.gzip.unconsumed_tail
        if self.gzip.unused_data:
            raise ValueError("more follows the gzip stream")

    async def write(self, data: bytes) -> None:
        for piece in self.mask.feed(data):
            await self.client.send(b"%x\r\n%b\r\n" % (len(piece), piece) if self.chunked else piece)
        if self.chunked and not data:
            await self.client.send(b"0\r\n\r\n")


class Conversation:
    """Passes on one client's requests, each once the proxy has allowed it. `tls` is for the server's side."""

    def __init__(
        self,
        visit: Visit,
        link: VisitLink,
        accounts: Mapping[int, Account],
        values: Values,
        tls: ssl.SSLContext | None,
    ) -> None:
        self.host, self.link, self.tls = visit.host, link, tls
        self.accounts, self.values = accounts, values
        self.authority = join_host_port(self.host, visit.port).removesuffix(":443" if tls else ":80")
        self.server: Stream | None = None

    def close(self) -> None:
        if self.server:
            self.server.socket.close()
        self.server = None

    def refuse(self, status: int, rule: str, reason: str) -> Failure:
        self.link.refuse(rule, reason)
        return Failure(status, f"Blocked by pinfold: {self.authority} (rule: {rule}; {reason}).")

    async def serve(self, client: Stream) -> None:
        request = None
        try:
            while await self.forward(client, request := await self.read_request(client)):
                request = None
        except Failure as failure:
            await client.send_last(http_response(failure, not request or request.line.method != b"HEAD"))

    async def read_request(self, client: Stream) -> Request:
        try:
            head = (await client.read_through(HEAD_END, HEAD_BYTES)).lstrip(b"\r\n")
            return http.parse_request(http.split_request_line(head), head)
        except (TooLong, ValueError) as error:
            raise self.refuse(400, "malformed request", str(error) or "its head is too long") from None

    async def forward(self, client: Stream, request: Request) -> bool:
        """Has one request judged, sends it on with its credential, and relays the response.

        Says whether the client may send another request.
        """
        line, path = request.line, request.line.path.decode(errors="surrogateescape")
        if request.length and line.method in (b"GET", b"HEAD"):
            # A server that expects no body may read it as a further request, which nobody has judged.
            raise self.refuse(400, "ambiguous request", "it is a download, and has a body")
        await self.link.call(JudgeRequest, line.method.decode(), path, line.authority, request.headers)
        headers = without(http.end_to_end(request.headers, upgrade=False), b"host", b"expect")
        used = await self.values_for(path, headers) if line.method not in (b"TRACE", b"TRACK") else {}
        headers, undo = with_values(headers, [(self.accounts[it], used[it]) for it in used])
        if used:  # An echo in the body must be legible, and a list of versions is ten times smaller in gzip.
            coding = b"gzip" if b"gzip" in http.tokens(headers, b"accept-encoding") else b"identity"
            headers = [*without(headers, b"accept-encoding"), (b"Accept-Encoding", coding)]
        headers = [
            (b"Host", self.authority.encode()),
            *headers,
            *[CHUNKED_HEADER] * (request.length == CHUNKED),
        ]
        head = http.write_head(b"%b %b HTTP/1.1" % (line.method, line.path), headers)
        server, response = await self.exchange(client, request, head)
        if response.status == 401:
            await self.values.note_refusal(used)
        again = await self.download(client, request, server, response, undo)
        if not response.keep_alive:
            self.close()
        return again

    async def values_for(self, path: str, headers: Headers) -> dict[int, str]:
        try:
            found = {
                number: await self.values.get_recent(number)
                for number in wanted(self.accounts, path, headers)
            }
        except ValueError as error:
            raise self.refuse(502, "no credential", str(error)) from None
        return {number: value for number, value in found.items() if value}

    async def connect(self) -> Stream:
        self.close()
        connection = await self.link.call(Dial)
        assert connection
        connection.setblocking(False)
        self.server = Stream(connection)
        if self.tls:
            self.server = secure = TlsStream(self.server, self.tls, self.host)
            try:
                await secure.handshake()
            except ssl.SSLCertVerificationError as error:
                raise self.refuse(502, "unverified server", error.verify_message) from None
        return self.server

    async def exchange(self, client: Stream, request: Request, head: bytes) -> tuple[Stream, Response]:
        kept = self.server if self.server and self.server.is_quiet() else None
        try:
            server = kept or await self.connect()
            await server.send(head)
            if request.length and http.values(request.headers, b"expect"):
                await client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            with contextlib.suppress(ConnectionError):  # A server may answer before it has read the body.
                await http.copy_body(client, server, request.length, as_chunks=True)
            while True:
                response = http.parse_response(
                    await server.read_through(HEAD_END, HEAD_BYTES), request.line.method
                )
                if response.status >= 200:
                    return server, response
        except (OSError, EOFError, TooLong, ValueError):
            if kept and request.line.method in (b"GET", b"HEAD"):
                self.close()  # The server has dropped a kept connection just now.
                return await self.exchange(client, request, head)
            raise Failure(
                502, f"pinfold allows this, but the exchange with {self.authority} broke off"
            ) from None

    async def download(
        self, client: Stream, request: Request, server: Stream, response: Response, undo: list[Swap]
    ) -> bool:
        headers = conceal(http.end_to_end(response.headers, upgrade=False), undo)
        if undo:  # A session's cookie would be a credential, for the whole host.
            headers = without(headers, b"set-cookie")
        gzipped = bool(undo and response.length) and http.tokens(headers, b"content-encoding") == [b"gzip"]
        # Some servers call a stored archive gzip-encoded, and its checksum is that of the packed bytes.
        gzipped &= not (response.status < 300 and request.line.path.partition(b"?")[0].endswith(ARCHIVES))
        if gzipped:
            headers = without(headers, b"content-encoding", b"content-length")
        is_sized = not gzipped and response.length not in (CHUNKED, UNTIL_CLOSE)
        chunked = not is_sized and request.line.version == b"HTTP/1.1"
        # After an error, some of the request's body may be unread.
        again = request.keep_alive and not (request.length and response.status >= 300)
        headers += [CHUNKED_HEADER] * chunked + [(b"Connection", b"close")] * (not again)
        first = b"HTTP/1.1 %d %b" % (response.status, take_out(response.phrase, undo))
        await client.send(http.write_head(first, headers))
        body = BodyWriter(client, list(dict.fromkeys(undo)), gzipped, chunked)
        await http.copy_body(server, body, response.length, as_chunks=False)
        if body.gzip and not body.gzip.eof:
            raise EOFError
        await body.send(b"")
        return again


class SimpleService(VisitService):
    """Serves a setup's `simple` hosts, under one certificate. `as_file` gives a path to read a text by."""

    def __init__(self, send: Send, setup: MitmSetup, as_file: Callable[[str], str], source: Source) -> None:
        super().__init__(send, setup, source)
        self.facing_server = client_context(setup.roots)
        self.facing_client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.facing_client.set_alpn_protocols(["http/1.1"])
        self.facing_client.load_cert_chain(*map(as_file, issue_as_pem(setup.authority, setup.simple)))

    async def converse(self, visit: Visit, connection: socket.socket, link: VisitLink) -> None:
        connection.setblocking(False)
        client = Stream(connection)
        client.buffer += visit.hello
        accounts = self.accounts.at(visit.host, visit.port, tls=visit.tls)
        talk = Conversation(visit, link, accounts, self.values, self.facing_server if visit.tls else None)
        with connection, contextlib.closing(talk):
            try:
                if visit.tls:
                    client = secure = TlsStream(client, self.facing_client, None)
                    try:
                        await secure.handshake()
                    except ssl.SSLEOFError:
                        return  # Clients open connections in advance, and drop those that they do not need.
                    except ssl.SSLError:
                        talk.refuse(0, "not inspectable", DISTRUST)
                        return
                await talk.serve(client)
            except (OSError, EOFError, ValueError, zlib.error):
                reset_on_close(connection)  # A body that was cut short must not pass for a whole one.
            except Exception as error:
                talk.refuse(0, "internal error", f"inspecting failed: {type(error).__name__}")

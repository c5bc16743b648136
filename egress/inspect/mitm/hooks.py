"""What happens at each of mitmproxy's add-on events, for one client connection."""

import contextlib
import functools
import json
import re
from collections.abc import AsyncIterator, Callable, Mapping

from mitmproxy import http, tcp
from mitmproxy.proxy.server_hooks import ServerConnectionHookData
from mitmproxy.tls import ClientHelloData, TlsData

from egress.inspect.messages import JudgeRequest
from egress.inspect.mitm.forges import Passage, shown, without_clone_token
from egress.inspect.mitm.tickets import UNREADABLE, Issued, Tickets, WebOrigin, is_batch
from egress.inspect.mitm.tls import Tls
from egress.inspect.mitm.values import Values, wanted, with_values
from egress.inspect.mitm.visits import DISTRUST, VisitLink
from egress.inspect.secrets import BodyMask, conceal, take_out
from egress.protocols import fields
from egress.refusals import MAX_PHRASE_LENGTH, Failure, one_line
from egress.rules import strangers
from egress.rules.accounts import CREDENTIAL_HEADERS, SIGNER, Account, issuer
from egress.rules.forges import git_service
from egress.rules.names import join_host_port

HTTP1, HTTP2 = b"http/1.1", b"h2"
REFUSED, USED, UNDO, MASK = "pinfold refused", "pinfold used", "pinfold undo", "pinfold mask"
PASSAGE = "pinfold passage"
ISSUER, SCREENED, BATCH = "pinfold issuer", "pinfold screened", "pinfold batch"
LARGEST_TOKEN_REQUEST = 1 << 16


class Uninspectable(Exception):
    """Ends the connection. Its text is safe to record, which that of another exception may not be."""


def text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def decoded(message: http.Message) -> bytes:
    """Raises ValueError. The process's limit on memory bounds what a small body can grow to."""
    try:
        return message.get_content() or b""
    except ValueError:
        raise ValueError("its Content-Encoding cannot be undone") from None


def is_websocket(message: http.Message) -> bool:
    return message.headers.get("upgrade", "").lower() == "websocket"


class Hooks:
    """Has the proxy judge each request, puts the secrets in, and takes them out of the response."""

    peek: Callable[[http.HTTPFlow], AsyncIterator[bytes]]

    def __init__(
        self,
        origin: WebOrigin,
        accounts: Mapping[int, Account],
        values: Values,
        tickets: Tickets,
        tls: Tls,
        link: VisitLink,
    ) -> None:
        self.origin, self.host, self.port, self.tls, self.link = origin, origin.host, origin.port, tls, link
        self.accounts, self.values, self.tickets = accounts, values, tickets
        self.is_exclusive = any(account.exclusive for account in accounts.values())
        self.protocol: bytes | None = None
        self.connection_errors: set[str] = set()
        self.saw_request = False

    def refuse_for(self, error: Exception) -> None:
        if isinstance(error, Uninspectable):
            self.link.refuse("not inspectable", str(error))
        else:
            self.link.refuse("internal error", f"inspecting failed: {type(error).__name__}")

    async def tls_clienthello(self, data: ClientHelloData) -> None:
        # The server picks the HTTP version. mitmproxy can translate, but not a body of unknown length.
        data.establish_server_tls_first = True

    async def tls_start_server(self, data: TlsData) -> None:
        offers = [offer for offer in data.context.client.alpn_offers if offer in (HTTP2, HTTP1)]
        data.conn.alpn_offers = [self.protocol] if self.protocol else offers or [HTTP1]
        data.conn.sni = self.host
        self.tls.face_server(data)

    async def tls_established_server(self, data: TlsData) -> None:
        protocol = HTTP2 if data.conn.alpn == HTTP2 else HTTP1
        if self.protocol not in (None, protocol):
            raise Uninspectable("the server changed its HTTP version")
        self.protocol = protocol

    async def tls_start_client(self, data: TlsData) -> None:
        self.protocol = self.protocol or HTTP1
        self.tls.face_client(data, self.host, self.protocol)

    async def tls_failed_client(self, data: TlsData) -> None:
        self.link.refuse("not inspectable", DISTRUST)

    async def tls_failed_server(self, data: TlsData) -> None:
        self.connection_errors.add(data.conn.error or "")
        self.link.refuse("unverified server", data.conn.error or "")

    async def server_connect_error(self, data: ServerConnectionHookData) -> None:
        self.connection_errors.add(data.server.error or "")

    async def requestheaders(self, flow: http.HTTPFlow) -> None:
        """Has the proxy judge a request's head, and then either refuses it or puts the secrets in."""
        self.saw_request = True
        request = flow.request
        if flow.error:  # mitmproxy has turned it down already.
            self.link.refuse("malformed request", "mitmproxy found its headers invalid")
            return
        method, path, authority = map(text, (request.data.method, request.data.path, request.data.authority))
        if issued := self.tickets.redeem(self.origin, method, path, request.headers.get("authorization", "")):
            del request.headers["authorization"]
        try:
            await self.link.call(
                JudgeRequest, method, path, authority, list(request.headers.fields), bool(issued)
            )
            if any(account.forge for account in self.accounts.values()):
                await self.begin_passage(flow, bool(issued and "authorization" in issued.headers)).run()
            await self.put_values_in(flow, issued)
        except Failure as failure:
            flow.metadata[REFUSED] = True
            passage = flow.metadata.get(PASSAGE)
            flow.response = (passage and passage.refusal(failure)) or refusal(failure, request)
        else:
            if (number := issuer(self.accounts, request.method, text(request.data.path))) is None:
                self.let_through(flow)
                if not issued and await self.needs_screening(flow):
                    request.stream, flow.metadata[SCREENED] = False, True
            else:
                self.await_body(flow, number)

    async def needs_screening(self, flow: http.HTTPFlow) -> bool:
        """Whether a server could find fields in the body. If so, mitmproxy gathers it and calls `request`."""
        request, passage = flow.request, flow.metadata.get(PASSAGE)
        is_object = passage and request.method == "PUT" and git_service(request.method, request.path)
        if not self.is_exclusive or is_object or (passage and (passage.content or passage.push)):
            return False
        kind = request.headers.get("content-type", "")
        if (
            fields.is_form(kind)
            or "json" in kind
            or any(it in request.headers for it in ("content-encoding", "expect"))
        ):
            return True
        with contextlib.suppress(ValueError):  # It was cut short.
            return fields.starts_as_json(await anext(self.peek(flow), b"")) is not False
        return True

    def screen(self, flow: http.HTTPFlow) -> None:
        request, coding = flow.request, flow.request.headers.get("content-encoding", "").lower()
        try:
            if request.trailers or coding not in ("", "identity", "gzip", "deflate", "br", "zstd"):
                raise ValueError("it has trailers, or an unknown Content-Encoding")
            found = fields.fields(request.headers.get("content-type", ""), decoded(request))
            why = strangers.foreign_field(self.accounts, found)
        except ValueError as error:
            why = f"its body cannot be searched for a credential: {error}"
        if why:
            reason = f"{why}. {strangers.ADVICE}"
            self.link.refuse(strangers.RULE, reason, request.method, request.path)
            flow.metadata[REFUSED] = True
            flow.response = refusal(Failure(403, f"Blocked by pinfold: {reason}."), request)

    def await_body(self, flow: http.HTTPFlow, number: int) -> None:
        """A request to a token endpoint goes no further. mitmproxy gathers its body, and calls `request`."""
        headers = flow.request.headers
        length = headers.get("content-length", "")
        if not length.isdigit() or int(length) > LARGEST_TOKEN_REQUEST or "transfer-encoding" in headers:
            raise Uninspectable("a request for a token must state its length, and be short")
        flow.metadata[ISSUER] = number

    async def request(self, flow: http.HTTPFlow) -> None:
        if SCREENED in flow.metadata:
            self.screen(flow)
        if (number := flow.metadata.get(ISSUER)) is None:
            return
        flow.metadata[REFUSED] = True
        body, agent = text(flow.request.raw_content or b""), flow.request.headers.get("user-agent", "")
        try:
            status, answer = await self.values.issue(number, body, agent)
            flow.response = http.Response.make(status, answer.encode(), {"content-type": "application/json"})
        except ValueError as error:
            self.link.refuse("sign-in", str(error))
            flow.response = refusal(Failure(403, f"Blocked by pinfold: {error}"), flow.request)

    def begin_passage(self, flow: http.HTTPFlow, is_claimed: bool) -> Passage:
        request, peek = flow.request, functools.partial(self.peek, flow)
        is_claimed |= bool(wanted(self.accounts, text(request.data.path), request.headers.fields))
        shows = shown(request, is_claimed)
        roots = self.tls.roots if flow.client_conn.tls else None
        passage = Passage(request, shows, roots, self.link.call, self.value_of, peek, self.values.is_public)
        flow.metadata[PASSAGE] = passage
        return passage

    async def put_values_in(self, flow: http.HTTPFlow, issued: Issued | None) -> None:
        request, used = flow.request, {}
        if request.method not in ("TRACE", "TRACK"):  # These ask for the headers to be sent back.
            numbers = wanted(self.accounts, text(request.data.path), request.headers.fields)
            passage = flow.metadata.get(PASSAGE)
            for number in [passage.number] if passage and passage.number is not None else numbers:
                if value := await self.value_of(number):
                    used[number] = value
        values = [(self.account(it), used[it]) for it in used]
        if issued:
            request.path += f"?{issued.query}" * bool(issued.query)
            request.headers.update(issued.headers)
            # Only these are masked in the response, since the value of another may well be in the object.
            tokens = (it for it in issued.headers if re.fullmatch(CREDENTIAL_HEADERS, it))
            values += [(Account("LFS", (), sets=name), issued.headers[name]) for name in tokens]
        headers, undo = with_values(request.headers.fields, values)
        flow.metadata[USED], flow.metadata[UNDO] = used, undo + self.values.swaps(self.accounts)
        if (used or PASSAGE in flow.metadata) and is_batch(request.method, request.path):
            flow.metadata[BATCH] = True
        if values:
            request.headers.fields = tuple(headers)
            request.headers["accept-encoding"] = "identity"  # An echo in the body must be legible.
            flow.metadata[MASK] = BodyMask(dict.fromkeys(flow.metadata[UNDO])).feed

    def account(self, number: int) -> Account:
        return self.accounts.get(number, SIGNER)

    async def value_of(self, number: int) -> str:
        try:
            return await self.values.get(number)
        except ValueError as error:
            reason = f"{self.account(number).name}: {error}"
            self.link.refuse("no credential", reason)
            raise Failure(502, f"pinfold could not get the credential for {reason}") from None

    def let_through(self, flow: http.HTTPFlow) -> None:
        request = flow.request
        if not request.is_http2:
            request.authority = ""
            request.headers.setdefault("Host", join_host_port(self.host, self.port).removesuffix(":443"))
        if not is_websocket(request):
            request.headers.pop("upgrade", None)  # After a switch to HTTP/2, requests would go unseen.
        request.stream = True
        if (passage := flow.metadata.get(PASSAGE)) and (content := passage.content):
            for name in ("content-encoding", "transfer-encoding"):
                request.headers.pop(name, None)
            request.headers["content-length"] = str(len(content))
            unsent = [content]
            request.stream = lambda _: [unsent.pop()] if unsent else []

    async def responseheaders(self, flow: http.HTTPFlow) -> None:
        response = flow.response
        assert response
        if REFUSED in flow.metadata:
            return
        if response.status_code == 101 and not (is_websocket(flow.request) and is_websocket(response)):
            raise Uninspectable("the server switched to a protocol other than WebSocket")
        if response.status_code == 401:
            await self.values.note_refusal(flow.metadata[USED])
        if passage := flow.metadata.get(PASSAGE):
            await passage.note(response)
        headers = conceal(response.headers.fields, flow.metadata[UNDO])
        if self.is_exclusive:
            # A cookie may be a credential, and a client that sent it back would be refused.
            harmless = strangers.HARMLESS_COOKIES + b"="
            headers = [it for it in headers if it[0].lower() != b"set-cookie" or re.match(harmless, it[1])]
        response.headers.fields = tuple(headers)
        response.data.reason = take_out(response.data.reason, flow.metadata[UNDO])
        response.stream = mask = flow.metadata.get(MASK, True)
        is_json = response.headers.get("content-type", "").startswith("application/json")
        if passage and self.host == "api.github.com" and is_json and callable(mask):
            response.stream = without_clone_token(mask)
        if BATCH in flow.metadata:
            response.stream = False

    async def response(self, flow: http.HTTPFlow) -> None:
        if flow.response and BATCH in flow.metadata and REFUSED not in flow.metadata:
            content, problems = self.tickets.conceal(decoded(flow.response), bool(flow.metadata[USED]))
            if content is None:
                content = json.dumps({"message": f"Blocked by pinfold: {UNREADABLE}"}).encode()
                if flow.response.status_code < 300:  # An error's page loses nothing by this.
                    flow.response.status_code, flow.response.reason = 502, "Bad Gateway"
                    problems.add(UNREADABLE)
            flow.response.content = take_out(content, flow.metadata[UNDO])
            for problem in problems:
                self.link.refuse("LFS token", problem, flow.request.method, flow.request.path)
        if flow.response and (trailers := flow.response.trailers):
            trailers.fields = tuple(conceal(trailers.fields, flow.metadata[UNDO]))

    async def tcp_message(self, flow: tcp.TCPFlow) -> None:
        flow.messages.clear()


def refusal(failure: Failure, request: http.Request) -> http.Response:
    message = one_line(str(failure))
    body = b"" if request.method == "HEAD" else message + b"\n"
    response = http.Response.make(failure.status, body, {"content-type": "text/plain"})
    response.data.reason = message[:MAX_PHRASE_LENGTH]
    return response

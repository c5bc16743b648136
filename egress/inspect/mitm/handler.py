"""Drives mitmproxy's protocol layers for one connection. Only this file reaches into its internals."""

import asyncio
import contextlib
import itertools
import logging
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any

from h11._receivebuffer import ReceiveBuffer
from mitmproxy.connection import Connection
from mitmproxy.http import HTTPFlow
from mitmproxy.proxy import commands, events, layer
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers import ClientTLSLayer, ServerTLSLayer
from mitmproxy.proxy.layers.http import (
    Http1Client,
    HttpLayer,
    HTTPMode,
    HttpStream,
    RequestData,
    RequestEndOfMessage,
    RequestHeaders,
    ResponseProtocolError,
)
from mitmproxy.proxy.mode_specs import ProxyMode
from mitmproxy.proxy.server import LiveConnectionHandler

from egress.inspect.mitm.hooks import HTTP1, REFUSED, Hooks, Uninspectable

PAUSE_BYTES = 1 << 20
MOST_BYTES = 64 << 20
INTERIM = rb"HTTP/1\.[01] (?!101)1\d\d\b"


class FinalResponses(ReceiveBuffer):
    """A receive buffer that skips interim responses and trailers.

    In HTTP/1, mitmproxy takes an interim response for the final one, and fails on trailers.
    """

    def __init__(self, parser: Http1Client) -> None:
        super().__init__()
        self.parser = parser

    def maybe_extract_lines(self) -> list[bytearray] | None:
        lines = super().maybe_extract_lines()
        if lines and self.parser.response:
            return []
        while lines and re.match(INTERIM, lines[0]):
            lines = super().maybe_extract_lines()
        return lines


def innermost(parser: Any) -> Any:
    while child := getattr(parser, "child_layer", None):
        parser = child
    return parser


class GuardedHttp(HttpLayer):
    """mitmproxy's HTTP layer, kept from gathering refused bodies and from quoting the server in errors."""

    def __init__(self, context: Context, hooks: Hooks) -> None:
        super().__init__(context, HTTPMode.transparent)
        self.hooks = hooks
        self.heard_client = False

    def event_to_child(self, child: layer.Layer, event: events.Event) -> layer.CommandGenerator[None]:
        if isinstance(event, events.DataReceived) and event.connection is self.context.client:
            self.heard_client = True
        if isinstance(child, HttpStream):
            if isinstance(event, RequestData) and REFUSED in child.flow.metadata:
                return  # mitmproxy would gather the whole body before it sends the refusal.
            if isinstance(event, ResponseProtocolError) and event.message not in self.hooks.connection_errors:
                # Its error page quotes what the server sent, which may echo a secret.
                event.message = "the server's response was broken or cut short"
        elif isinstance(event, RequestHeaders) and isinstance(parser := innermost(child), Http1Client):
            parser.buf = FinalResponses(parser)
        yield from super().event_to_child(child, event)

    def parsers(self) -> Iterator[tuple[bool, Any]]:
        """The HTTP/1 or HTTP/2 layer of each connection, and whether that is the client's."""
        for connection, parser in self.connections.items():
            yield connection is self.context.client, innermost(parser)

    def unparsed(self) -> int:
        return sum(len(getattr(parser, "buf", b"")) for _, parser in self.parsers())

    def gathered(self) -> int:
        """Bytes of the bodies that are read whole."""
        return sum(len(it.request_body_buf) + len(it.response_body_buf) for it in self.streams.values())

    def buffered(self, outward: bool) -> int:
        """Bytes that wait inside mitmproxy for a verdict, a connection or an HTTP/2 window."""
        queues: list[Any] = []
        if outward:
            queues += [
                self._paused_event_queue,
                *(each._paused_event_queue for each in self.streams.values()),
            ]
        for is_client, parser in self.parsers():
            if is_client != outward and hasattr(parser, "h2_conn"):
                queues += parser.h2_conn.stream_buffers.values()
                queues += getattr(parser, "stream_queue", {}).values()
        return sum(len(getattr(item, "data", b"")) for queue in queues for item in queue)


class ConnectionHandler(LiveConnectionHandler):
    """Runs one client connection through the TLS and HTTP layers. Any error ends it."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, hooks: Hooks, tls: bool
    ) -> None:
        super().__init__(reader, writer, hooks.tls.options, ProxyMode.parse("transparent"))
        self.hooks, hooks.peek = hooks, self.peek
        self.progress = asyncio.Event()
        self.ended = False
        context = self.layer.context
        context.layers.clear()
        context.server.address = hooks.host, hooks.port
        self.client_tls: ClientTLSLayer | None = None
        if tls:
            self.layer = server_tls = ServerTLSLayer(context)
            server_tls.child_layer = self.client_tls = ClientTLSLayer(context)
            self.client_tls.child_layer = self.http = GuardedHttp(context, hooks)
        else:
            self.layer = self.http = GuardedHttp(context, hooks)

    async def serve(self) -> None:
        await self.handle_client()
        hooks = self.hooks
        if self.http.heard_client and hooks.protocol == HTTP1 and not (hooks.saw_request or self.ended):
            raise Uninspectable("the program did not send an HTTP request")

    async def peek(self, flow: HTTPFlow) -> AsyncIterator[bytes]:
        """The pieces of a request's body, which queue up while its `requestheaders` hook runs."""
        stream = next(each for each in self.http.streams.values() if getattr(each, "flow", None) is flow)
        for index in itertools.count():
            while index >= len(stream._paused_event_queue):
                self.progress.clear()
                await self.progress.wait()
            if isinstance(event := stream._paused_event_queue[index], RequestEndOfMessage):
                return
            if not isinstance(event, RequestData):
                raise ValueError("it was cut short, or has trailers")
            yield event.data

    def end(self, error: Exception) -> None:
        """Nothing more moves either way."""
        if not self.ended:
            self.ended = True
            self.hooks.refuse_for(error)
        for link in self.transports.values():
            if isinstance(link.writer, asyncio.StreamWriter):
                link.writer.transport.abort()
            if link.handler:
                link.handler.cancel()

    async def handle_hook(self, hook: commands.StartHook) -> None:
        """mitmproxy's own dispatcher logs an add-on's exception, and lets the traffic go on."""
        try:
            if method := getattr(self.hooks, hook.name, None):
                await method(*hook.args())
        except Exception as error:
            self.end(error)

    def log(self, message: str, level: int = logging.INFO, exc_info: Any = None) -> None:
        if level >= logging.ERROR:  # A layer has crashed, and its state is anyone's guess.
            self.end(Uninspectable("mitmproxy could not follow the conversation"))

    async def server_event(self, event: events.Event) -> None:
        if not self.ended:
            await super().server_event(event)
        self.progress.set()

    async def on_timeout(self) -> None:
        """Like a tunnel, an inspected connection is never cut for being idle."""

    def writers(self, outward: bool) -> list[asyncio.StreamWriter]:
        return [
            link.writer
            for connection, link in self.transports.items()
            if (connection is self.client) != outward and isinstance(link.writer, asyncio.StreamWriter)
        ]

    def buffered(self, outward: bool) -> int:
        tls = self.client_tls
        early = tls._event_queue + list(tls._paused_event_queue) if tls and outward else []
        return self.http.buffered(outward) + sum(len(getattr(event, "data", b"")) for event in early)

    def source(self) -> Connection | None:
        task = asyncio.current_task()
        return next((each for each, link in self.transports.items() if link.handler is task), None)

    async def drain_writers(self) -> None:
        """Runs after each read, and holds back the next while too much of what was read has yet to leave.

        mitmproxy's own version looks at socket buffers alone, and stops both directions for either's sake.
        """
        outward = self.source() is self.client
        for writer in self.writers(outward):
            with contextlib.suppress(OSError):
                await writer.drain()
        # HTTP/2 window updates travel with the other direction's data, so both may not pause at once.
        while self.buffered(outward) > PAUSE_BYTES >= self.buffered(not outward):
            self.progress.clear()
            await self.progress.wait()
        unsent = sum(writer.transport.get_write_buffer_size() for writer in self.writers(not outward))
        if (
            self.http.unparsed() > PAUSE_BYTES
            or self.buffered(outward) + unsent + self.http.gathered() > MOST_BYTES
        ):
            self.end(Uninspectable("more data piled up than inspection holds"))

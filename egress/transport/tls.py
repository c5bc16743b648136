"""TLS over a `Stream`: for an `https://` URL that a program sends in the clear, and for registries."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from typing import TypeVar

from egress.transport.stream import READ_BYTES, Stream

Result = TypeVar("Result")


def client_context(roots: str) -> ssl.SSLContext:
    """Verifies servers by these PEM certificates alone."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    if roots:
        context.load_verify_locations(cadata=roots)
    return context


class TlsStream(Stream):
    """A `Stream` that speaks TLS over another: as the client of `host`, or with none as the server.

    One task may read while another writes.
    """

    def __init__(self, carrier: Stream, context: ssl.SSLContext, host: str | None) -> None:
        super().__init__(carrier.socket)
        self.carrier = carrier
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, host is None, host)
        self.flushing = asyncio.Lock()

    async def handshake(self) -> None:
        await self.drive(self.tls.do_handshake)
        await self.flush()

    async def receive(self, most: int = READ_BYTES) -> bytes:
        try:
            data = await self.drive(lambda: self.tls.read(most))
        except ssl.SSLEOFError:
            return b""  # Many servers close without close_notify, and HTTP clients take that as the end.
        # OpenSSL gives one record at a time. An error is met again by the next call.
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLEOFError):
            while self.incoming.pending and len(data) < most and (more := self.tls.read(most - len(data))):
                data += more
        return data

    async def send(self, data: bytes) -> None:
        self.tls.write(data)
        await self.flush()

    def is_quiet(self) -> bool:
        return not (self.buffer or self.incoming.pending or self.tls.pending()) and self.carrier.is_quiet()

    async def flush(self) -> None:
        async with self.flushing:
            await self.carrier.send(self.outgoing.read())

    async def drive(self, step: Callable[[], Result]) -> Result:
        """Repeat a step of OpenSSL's until it has had all the input that it wants."""
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                pass
            if self.outgoing.pending:
                await self.flush()
            self.carrier.deadline = self.deadline
            if data := await self.carrier.read_some():
                self.incoming.write(data)
            else:
                self.incoming.write_eof()

"""The requests that pinfold makes of a forge itself, to learn what it must know to judge another."""

import asyncio
import functools
import ssl
from collections.abc import Sequence

import h11

from egress.refusals import Failure
from egress.rules.names import join_host_port

SECONDS = 30
LARGEST_REPLY = 1 << 20


@functools.cache
def client_context(roots: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    with open(roots) as file:
        file.seek(0)  # On macOS, every opening of /dev/fd/N shares one position.
        context.load_verify_locations(cadata=file.read())
    return context


async def exchange(
    host: str,
    port: int,
    roots: str | None,
    target: str,
    headers: Sequence[tuple[str, str]],
    body: bytes = b"",
) -> tuple[int, bytes]:
    """POST a body and get the reply, or GET only a status. The proxy dials. No `roots`, no TLS."""
    client, status, reply = h11.Connection(h11.CLIENT), 0, b""
    authority = join_host_port(host, port).removesuffix(":443" if roots else ":80")
    fields = [("host", authority), *headers, *([("content-length", str(len(body)))] if body else [])]
    try:
        async with asyncio.timeout(SECONDS):
            reader, writer = await asyncio.open_connection(host, port)
            try:
                if roots:
                    await writer.start_tls(client_context(roots), server_hostname=host)
                head = h11.Request(method="POST" if body else "GET", target=target, headers=fields)
                writer.write((client.send(head) or b"") + body)
                while not isinstance(event := client.next_event(), h11.EndOfMessage):
                    if event is h11.NEED_DATA:
                        client.receive_data(await reader.read(LARGEST_REPLY))
                    status = event.status_code if isinstance(event, h11.Response) else status
                    reply += event.data if isinstance(event, h11.Data) else b""
                    if (status and not body) or len(reply) > LARGEST_REPLY:
                        break
                return status, reply
            finally:
                writer.transport.abort()
    except (OSError, h11.ProtocolError) as error:
        raise Failure(502, f"pinfold got no answer from {host}: {type(error).__name__}") from None

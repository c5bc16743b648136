"""Takes connections from the proxy, and runs each through mitmproxy."""

import asyncio
import contextvars
import gc
import itertools
import socket
from typing import Any

from egress.inspect.messages import Dial, Visit
from egress.inspect.mitm.handler import ConnectionHandler
from egress.inspect.mitm.hooks import Hooks
from egress.inspect.mitm.tickets import Tickets, WebOrigin
from egress.inspect.mitm.tls import Tls
from egress.inspect.mitm.values import Source
from egress.inspect.mitm.visits import Send, VisitLink, VisitService
from egress.inspect.setup import MitmSetup
from egress.refusals import Failure
from egress.rules.hosts import RuleIndex

COLLECT_EVERY = 50

current_link: contextvars.ContextVar[VisitLink] = contextvars.ContextVar("current_link")


class CheckedLoop(asyncio.SelectorEventLoop):
    """An event loop that has the proxy dial for it.

    Whatever address mitmproxy asks for, it gets a connection that the proxy made to the checked one.
    """

    async def create_connection(self, protocol_factory: Any, *_: Any, **__: Any) -> Any:
        try:
            connection = await current_link.get().call(Dial)
        except Failure as failure:
            raise OSError(str(failure)) from None
        assert connection
        return await super().create_connection(protocol_factory, sock=connection)


class MitmService(VisitService):
    """Serves the proxy's requests. `roots` is the path of the certificates by which servers are verified."""

    def __init__(self, send: Send, setup: MitmSetup, roots: str, source: Source) -> None:
        super().__init__(send, setup, source)
        self.tls, self.tickets = Tls(setup.authority, roots), Tickets(self.is_served)
        self.inspected = [RuleIndex(rules) for rules in setup.inspected]
        self.ended = itertools.count(1)
        gc.freeze()  # Or each collection would go through all of mitmproxy.

    def is_served(self, origin: WebOrigin) -> bool:
        if not origin.tls:
            return bool(self.accounts.at(origin.host, origin.port, tls=False))
        return any(index.allows(origin.host, origin.port) for index in self.inspected)

    async def converse(self, message: Visit, client: socket.socket, link: VisitLink) -> None:
        loop = asyncio.get_running_loop()
        current_link.set(link)
        accounts = self.accounts.at(message.host, message.port, tls=message.tls)
        origin = WebOrigin(message.tls, message.host, message.port)
        hooks = Hooks(origin, accounts, self.values, self.tickets, self.tls, link)
        try:
            reader = asyncio.StreamReader()
            reader.feed_data(message.hello)
            transport, protocol = await loop.connect_accepted_socket(
                lambda: asyncio.StreamReaderProtocol(reader), client
            )
            writer = asyncio.StreamWriter(transport, protocol, reader, loop)
            try:
                await ConnectionHandler(reader, writer, hooks, message.tls).serve()
            finally:
                writer.close()
        except Exception as error:
            hooks.refuse_for(error)
        # A connection leaves cycles that hold OpenSSL's buffers, whose size Python's collector cannot see.
        if next(self.ended) % COLLECT_EVERY == 0:
            gc.collect()

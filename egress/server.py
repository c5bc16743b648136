"""The proxy, the direct listener and the DNS responder, served from one asyncio loop."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Literal

from egress.checkpoint import Checkpoint, Target
from egress.events import Embedder, Routing
from egress.expiring import ExpiringTable
from egress.inspect.client import MitmClient
from egress.limits import Limits, affordable_connections
from egress.refusals import Failure, http_response
from egress.routes import Routes
from egress.rules.accounts import Account
from egress.rules.hosts import LOCALHOST, HostPolicy, HostRule, RuleIndex, built_in
from egress.rules.names import is_address, normalise
from egress.rules.requests import RequestPolicy
from egress.synthetic import SyntheticAddresses
from egress.transport.relay import Relay
from egress.transport.stream import Stream, after, reset_on_close
from egress.transport.upstream import Upstream

if TYPE_CHECKING:
    from egress.dns import Responder

ListenerKind = Literal["proxy", "direct", "dns_tcp", "dns_udp"]

BACKLOG = 4096
ACCEPTS_PER_TURN = 32
ACCEPT_PAUSE_SECONDS = 0.05
NOTE_SECONDS = 120
MOST_ASKERS = 2048
MOST_DATAGRAM_BYTES = 4096
# Connecting to the unspecified address reaches loopback.
THIS_HOST = (*LOCALHOST, "0.0.0.0", "::")


class Egress:
    """The proxy and the DNS responder of one run. Use it from the thread whose loop runs `serve`.

    `requests` apply to the hosts that one of the rule sets in `inspected` allows, which include those of the
    `accounts`. With `preload`, mitmproxy starts before it is needed. The `simple` hosts are inspected
    without it. `token` is a password that
    the proxy's port then requires. With `only_announced`, it serves no connection that `announce` was not
    told of; `catch_up` makes the announcements that are waiting. With `real_addresses`, DNS answers hold the
    true addresses instead of synthetic ones. The `name_servers` are asked for SRV, TXT and MX records.
    """

    def __init__(
        self,
        policy: HostPolicy,
        embedder: Embedder,
        *,
        requests: RequestPolicy = RequestPolicy(()),  # noqa: B008
        inspected: Sequence[Sequence[HostRule]] = (),
        accounts: Sequence[Account] = (),
        preload: bool = False,
        simple: Sequence[HostRule] = (),
        upstream: Upstream | None = None,
        token: str | None = None,
        only_announced: bool = False,
        catch_up: Callable[[], None] = lambda: None,
        real_addresses: bool = False,
        limits: Limits = Limits(),  # noqa: B008
        search_domains: Sequence[str] = (),
        name_servers: Sequence[str] = (),
    ) -> None:
        self.relay = Relay()
        self._checkpoint = Checkpoint(policy, requests, embedder, limits, upstream, inspected, accounts)
        self._mitm, self._preload = MitmClient(self._checkpoint), preload
        self._simple, self._simple_hosts = MitmClient(self._checkpoint, simple=True), RuleIndex(simple)
        self._synthetic = SyntheticAddresses()
        self._routes = Routes(self._checkpoint, self.relay, self._synthetic, token, self._inspector)
        self._for_responder = (None if real_addresses else self._synthetic, search_domains, name_servers)
        self._services: dict[tuple[str, int], ListenerKind] = {}
        self._notes: ExpiringTable[tuple[ListenerKind, int], Any] = ExpiringTable(NOTE_SECONDS)
        # A note for a datagram socket is not used up, so these fill their table.
        self._askers: ExpiringTable[int, Any] = ExpiringTable(NOTE_SECONDS, MOST_ASKERS)
        self._tasks: dict[asyncio.Task[None], socket.socket | None] = {}
        self._paused: dict[int, asyncio.TimerHandle] = {}
        self._most_connections = limits.connections
        self._only_announced, self._catch_up = only_announced, catch_up

    @property
    def policy(self) -> HostPolicy:
        return self._checkpoint.policy

    @functools.cached_property
    def _responder(self) -> "Responder":
        """A program that uses the proxy looks up no name, so many runs never load this."""
        from egress.dns import Responder

        return Responder(self._checkpoint, *self._for_responder)

    def _inspector(self, target: Target) -> MitmClient:
        """Any account but a registry's has checks that only mitmproxy's hooks make."""
        accounts = self._checkpoint.accounts.at(target.host, target.port).values()
        is_simple = self._simple_hosts.allows(target.host, target.port) and all(
            it.replaces for it in accounts
        )
        return self._simple if is_simple else self._mitm

    def take_up(self, policy: HostPolicy, requests: RequestPolicy) -> None:
        self._checkpoint.policy, self._checkpoint.requests = policy, requests

    def announce(
        self,
        protocol: Literal["tcp", "udp"],
        source_port: int,
        address: str,
        port: int,
        client: Any,
        is_hosts: Callable[[], bool] = lambda: False,
    ) -> Routing:
        """Say what to do with a socket, bound to `source_port`, that a program wants to connect.

        `is_hosts` tells whether only the host serves that port. No other unlisted one is asked about.
        """
        target = Target(address, port, "udp" if protocol == "udp" else "direct", client)
        try:
            host = normalise(address.partition("%")[0])
        except ValueError as error:
            self._checkpoint.refuse_text(target, "bad name", str(error))
            return Routing.REFUSED
        if host in THIS_HOST or (host.startswith("127.") and is_address(host)):
            return self._announce_loopback(protocol, source_port, target._replace(host=host), is_hosts)
        name = self._synthetic.name_for(host)
        target = target._replace(host=name or host)
        if protocol == "udp":
            # getaddrinfo connects a UDP socket to each result, only to sort them.
            if name is None:
                self._checkpoint.refuse(target.attempt(built_in("UDP", "only TCP leaves the sandbox")))
            return Routing.REFUSED
        attempt = self._checkpoint.decide(target)
        if attempt.verdict.action == "deny":
            self._checkpoint.refuse(attempt)
            return Routing.REFUSED
        self._notes.put(("direct", source_port), target)
        return Routing.DIRECT

    def _announce_loopback(
        self, protocol: str, source_port: int, target: Target, is_hosts: Callable[[], bool]
    ) -> Routing:
        if target.host in THIS_HOST:
            target = target._replace(host="localhost")
            if service := self._services.get((protocol, target.port)):
                if service == "dns_udp":
                    self._askers.put(source_port, target.client)
                elif service != "direct":
                    self._notes.put((service, source_port), target.client)
                return Routing.AS_IS
        if protocol == "udp" or self._checkpoint.decide(target).verdict.action == "deny":
            return Routing.AS_IS
        if not (self.policy.is_listed(target.host, target.port) or is_hosts()):
            return Routing.AS_IS
        self._notes.put(("direct", source_port), target)
        return Routing.DIRECT

    async def serve(
        self,
        proxy: Sequence[socket.socket] = (),
        direct: Sequence[socket.socket] = (),
        dns_udp: Sequence[socket.socket] = (),
        dns_tcp: Sequence[socket.socket] = (),
    ) -> None:
        """Serve until cancelled, then end every connection. The caller closes these sockets afterwards."""
        loop = asyncio.get_running_loop()
        self._most_connections = affordable_connections(self._checkpoint.limits.connections)
        listeners: dict[ListenerKind, Sequence[socket.socket]] = {
            "proxy": proxy,
            "direct": direct,
            "dns_udp": dns_udp,
            "dns_tcp": dns_tcp,
        }
        try:
            for service, sockets in listeners.items():
                for listener in sockets:
                    self._listen(service, listener)
            with contextlib.suppress(OSError):  # The first connection tries again, and records a failure.
                if self._simple_hosts.names or self._simple_hosts.ranges:
                    await self._simple.start()
                if self._preload:
                    await self._mitm.start()
            await loop.create_future()
        finally:
            for listener in (*proxy, *direct, *dns_udp, *dns_tcp):
                loop.remove_reader(listener.fileno())
            for resume in self._paused.values():
                resume.cancel()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._mitm.stop()
            await self._simple.stop()

    def _listen(self, service: ListenerKind, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._services["udp" if service == "dns_udp" else "tcp", listener.getsockname()[1]] = service
        if service == "dns_udp":
            loop.add_reader(listener.fileno(), self._receive_query, listener)
        else:
            listener.listen(BACKLOG)
            loop.add_reader(listener.fileno(), self._accept, service, listener)

    def _accept(self, service: ListenerKind, listener: socket.socket) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                connection, peer = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                # Out of descriptors. The listener stays readable, so look away while some are freed.
                loop = asyncio.get_running_loop()
                loop.remove_reader(listener.fileno())
                resume = loop.call_later(ACCEPT_PAUSE_SECONDS, self._listen, service, listener)
                self._paused[listener.fileno()] = resume
                return
            connection.setblocking(False)
            self._catch_up()
            # Another program could take the same port on another loopback address.
            note = self._notes.pop((service, peer[1])) if peer[0] in LOCALHOST else None
            if note is None and (service == "direct" or self._only_announced):
                with connection:
                    reset_on_close(connection)
            elif len(self._tasks) >= self._most_connections:
                self._turn_away(service, connection)
            else:
                self._start(self._converse(service, Stream(connection), note), connection)

    def _turn_away(self, service: ListenerKind, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            if service != "proxy":
                reset_on_close(connection)
                return
            message = f"pinfold holds at most {self._most_connections} connections at once"
            connection.send(http_response(Failure(503, message)))
            connection.recv(MOST_DATAGRAM_BYTES)  # Unread input would turn the close into a reset.

    def _start(self, work: Coroutine[Any, Any, None], connection: socket.socket | None) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = connection
        task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[None]) -> None:
        if connection := self._tasks.pop(task):
            connection.close()
        if not task.cancelled() and (error := task.exception()):
            task.get_loop().call_exception_handler({"message": "a connection failed", "exception": error})

    async def _converse(self, service: ListenerKind, stream: Stream, note: Any) -> None:
        serve: Callable[[Stream, Any], Awaitable[None]] = self._serve_queries
        if service != "dns_tcp":
            serve = self._routes.serve_proxy if service == "proxy" else self._routes.serve_direct
        with stream.socket, contextlib.suppress(OSError, EOFError):  # The client left, or took too long.
            stream.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await serve(stream, note)

    def _receive_query(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            packet, peer = listener.recvfrom(MOST_DATAGRAM_BYTES)
            if len(self._tasks) < 2 * self._most_connections:
                self._start(self._answer_datagram(listener, packet, peer), None)

    async def _answer_datagram(self, listener: socket.socket, packet: bytes, peer: Any) -> None:
        with contextlib.suppress(OSError):
            client = self._askers.get(peer[1])
            if reply := await self._responder.respond(packet, client, datagram=True):
                listener.sendto(reply, peer)

    async def _serve_queries(self, stream: Stream, client: Any) -> None:
        while True:
            stream.deadline = after(self._checkpoint.limits.handshake)
            packet = await stream.read_exactly(int.from_bytes(await stream.read_exactly(2)))
            reply = await self._responder.respond(packet, client, datagram=False)
            if reply is None:
                return
            await stream.send(len(reply).to_bytes(2) + reply)
            await asyncio.sleep(0)  # One read can hold thousands of queries.

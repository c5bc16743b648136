"""The proxy's end of mitmproxy: hands it inspected TLS connections, and decides and dials for it.

mitmproxy has a process of its own. It takes a second to import, keeps global state, and gets the secrets,
which the proxy then need not.
"""

import asyncio
import itertools
import socket
from collections.abc import Coroutine
from typing import Any, NamedTuple

from egress.checkpoint import Checkpoint, Clearance, Target, failed
from egress.events import InspectorLine
from egress.inspect import messages
from egress.inspect.messages import Dial, InspectorEnded, JudgeRequest, Over, Refused, Reply, Vouch
from egress.judging import check_host, describe, judge
from egress.outbound import reach
from egress.refusals import Failure
from egress.rules.hosts import UNLISTED, built_in
from egress.transport.stream import Stream


class OpenVisit(NamedTuple):
    """One client connection that mitmproxy holds. `over` gets an empty string, or why it was lost."""

    clearance: Clearance
    over: asyncio.Future[str]
    calls: set[asyncio.Task[None]]


def keep_running(work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]) -> None:
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)


async def vouch(checkpoint: Checkpoint, target: Target, message: Vouch) -> str:
    """Have the embedder decide on a request to a forge. Gives the words of its reply."""
    request = message.request._replace(tls=not target.plain)
    try:
        return " ".join(
            await checkpoint.embedder.vouch(describe(target, message.method, request.target), request)
        )
    except OSError as error:
        raise Failure(403, error.strerror or "") from None


class MitmClient:
    """The proxy's client of one inspector: mitmproxy's process or, if `simple`, the registries'.

    Messages wait in the channel while mitmproxy loads. A process that has died is replaced when needed.
    """

    def __init__(self, checkpoint: Checkpoint, simple: bool = False) -> None:
        self.simple, self.name = simple, "the registries' inspector" if simple else "mitmproxy's process"
        self.checkpoint, self.embedder = checkpoint, checkpoint.embedder
        self.numbers = itertools.count()
        self.visits: dict[int, OpenVisit] = {}
        self.channel: InspectorLine | None = None
        self.starting = asyncio.Lock()
        self.tasks: set[asyncio.Task[None]] = set()
        self.last_words = ""

    async def start(self) -> InspectorLine:
        async with self.starting:
            if self.channel is None:
                self.last_words = f"{self.name} ended"
                self.channel = await self.embedder.start_mitm(self.simple, self.hear)
            return self.channel

    async def stop(self) -> None:
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        if self.channel:
            self.channel.close()

    def note_loss(self) -> None:
        self.channel = None
        self.embedder.complain(f"{self.last_words}, so its inspected connections were cut")
        for visit in self.visits.values():
            if not visit.over.done():
                visit.over.set_result(self.last_words)

    def connect(self, clearance: Clearance) -> Stream:
        """A connection that mitmproxy serves as if a program had made it."""
        near, far = socket.socketpair()
        near.setblocking(False)
        keep_running(self.serve(Stream(far), clearance), self.tasks)
        return Stream(near)

    async def serve(self, client: Stream, clearance: Clearance) -> None:
        """Take over the socket and what has been read from it, and return when mitmproxy is done."""
        target, number = clearance.target, next(self.numbers)
        visit = OpenVisit(clearance, asyncio.get_running_loop().create_future(), set())
        message = messages.Visit(number, target.host, target.port, not target.plain, client.take())
        try:
            with client.socket:
                channel = await self.start()
                self.visits[number] = visit
                channel.send(message, client.socket)
            loss = await visit.over
        except OSError as error:
            loss = f"{self.name} could not start: {error.strerror}"
        finally:
            self.visits.pop(number, None)
            for call in visit.calls:
                call.cancel()
        if loss:
            self.checkpoint.refuse(target.attempt(built_in("not inspectable", loss)))

    def hear(self, message: object, descriptors: list[int]) -> None:
        if descriptors:
            self.embedder.give_up(f"{self.name} sent a descriptor")
        elif isinstance(message, InspectorEnded):
            self.last_words = message.reason
        elif not isinstance(message, JudgeRequest | Vouch | Dial | Refused | Over):
            self.note_loss()
        elif (visit := self.visits.get(message.visit)) is None or visit.over.done() or not self.channel:
            return
        elif isinstance(message, Over):
            visit.over.set_result("")
        elif isinstance(message, Refused):
            target, verdict = visit.clearance.target, built_in(message.rule, message.reason)
            request = describe(target, message.method, message.path)._replace(verdict=verdict)
            self.checkpoint.refuse(request if message.method else target.attempt(verdict))
        else:
            keep_running(self.answer(self.channel, message, visit.clearance), visit.calls)

    async def answer(
        self, channel: InspectorLine, message: JudgeRequest | Vouch | Dial, clearance: Clearance
    ) -> None:
        try:
            if isinstance(message, Vouch):
                channel.send(Reply(message.call, 0, await vouch(self.checkpoint, clearance.target, message)))
            else:
                channel.send(Reply(message.call), await self.perform(message, clearance))
        except Failure as failure:
            channel.send(Reply(message.call, failure.status, str(failure)))

    async def perform(self, message: JudgeRequest | Dial, clearance: Clearance) -> socket.socket | None:
        target = clearance.target
        try:
            if isinstance(message, Dial):
                return (await reach(self.checkpoint, clearance)).socket
            check_host(self.checkpoint, target, message.authority, message.headers)
            await judge(
                self.checkpoint, target, message.method, message.path, message.headers, message.is_issued
            )
        except Failure:
            raise
        except Exception as error:
            raise self.checkpoint.refuse(failed(target.attempt(UNLISTED), "inspecting", error)) from None
        return None

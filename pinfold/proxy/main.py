"""The proxy's process: its entry point, and its end of the channel to the supervisor."""

import asyncio
import collections
import contextlib
import itertools
import os
import socket
from collections.abc import Callable
from typing import Any, NoReturn

from egress.events import Attempt
from egress.inspect.messages import FROM_INSPECTOR
from egress.rules.accounts import ForgeRequest
from fsguard.channel import Broken, Channel
from pinfold.log.record import Answer
from pinfold.proxy import confinement, messages
from pinfold.proxy.line import Line
from pinfold.proxy.messages import Answered, Done, HandOver, Noted, Role, Rules, Serve, Tried
from pinfold.proxy.network import Network

_Received = tuple[Any, list[int]]


class SupervisorClient:
    """The `egress.events.Embedder` of a confined proxy: each method is a message to the supervisor."""

    network: Network

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._numbers = itertools.count()
        self._requests: dict[int, asyncio.Future[_Received]] = {}
        self._inbox: collections.deque[_Received] = collections.deque()

    def record(self, attempt: Attempt, allowed: bool, answer: Answer | None) -> None:
        self._channel.send(messages.AttemptOutcome(Tried(*attempt), allowed, answer))
        while not allowed and not isinstance((received := self._receive())[0], Noted):
            self._inbox.append(received)
            asyncio.get_running_loop().call_soon(self._obey)

    async def ask(self, attempt: Attempt) -> tuple[bool, Answer]:
        reply, _ = await self._request(lambda number: messages.Ask(number, Tried(*attempt)))
        return reply.answer.allowed, reply.answer

    async def vouch(self, attempt: Attempt, request: ForgeRequest) -> tuple[str, ...]:
        done: Done = (
            await self._request(lambda number: messages.VouchRequest(number, Tried(*attempt), request))
        )[0]
        return done.values

    async def look_up(self, name: str) -> tuple[str, ...]:
        done: Done = (await self._request(lambda number: messages.LookUp(number, name)))[0]
        return done.values

    async def roots(self) -> str:
        return "".join((await self._request(messages.ReadRoots))[0].values)

    async def start_mitm(self, simple: bool, hear: Callable[[object, list[int]], None]) -> Line:
        _, descriptors = await self._request(lambda number: messages.StartMitm(number, simple))
        end = socket.socket(fileno=descriptors[0])
        return Line(end, FROM_INSPECTOR, hear, lambda cause: self.give_up(f"from an inspector: {cause}"))

    def complain(self, problem: str) -> None:
        self._channel.send(messages.Problem(problem))

    def give_up(self, cause: str) -> NoReturn:
        give_up(self._channel, cause)

    def hear(self) -> None:
        """The loop calls this when the channel is readable, which `record` may have ended meanwhile."""
        if self._channel.is_readable():
            self._inbox.append(self._receive())
            self._obey()

    def _receive(self) -> _Received:
        try:
            return self._channel.receive()
        except Exception as error:
            self.give_up(repr(error))

    def _obey(self) -> None:
        while self._inbox:
            message, descriptors = self._inbox.popleft()
            if isinstance(message, Rules):
                self.network.egress.take_up(*message)
                self._channel.send(messages.Applied())
            elif isinstance(message, HandOver):
                self.network.publish(socket.socket(fileno=descriptors[0]))
            elif not isinstance(message, Answered | Done):
                self.give_up("the supervisor sent a message out of turn")
            elif not (waiting := self._requests.pop(message.number)).done():
                waiting.set_result((message, descriptors))

    async def _request(self, make: Callable[[int], object]) -> _Received:
        number = next(self._numbers)
        self._requests[number] = asyncio.get_running_loop().create_future()
        self._channel.send(make(number))
        reply = await self._requests[number]
        if isinstance(reply[0], Done) and reply[0].error:
            raise OSError(0, reply[0].error)
        return reply


def give_up(channel: Channel, cause: str) -> NoReturn:
    with contextlib.suppress(OSError):
        channel.send(Broken(cause))
    os._exit(1)


async def serve(channel: Channel) -> None:
    sockets: dict[Role, list[socket.socket]] = collections.defaultdict(list)
    while isinstance(order := (received := channel.receive())[0], HandOver):
        sockets[order.role].append(socket.socket(fileno=received[1][0]))
    assert isinstance(order, Serve)
    supervisor, loop = SupervisorClient(channel), asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, context: supervisor.complain(str(context)))
    network = supervisor.network = Network(supervisor, order, sockets)
    loop.add_reader(channel.fileno(), supervisor.hear)
    await network.serve()


def main() -> NoReturn:
    channel = confinement.detach(messages.TO_PROXY)
    try:
        confinement.confine(dials=True)
        asyncio.run(serve(channel))
    except BaseException as error:
        give_up(channel, repr(error))
    os._exit(0)

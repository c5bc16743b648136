"""The entry point of mitmproxy's process, and of the registries'. Beside the supervisor, they get secrets."""

import asyncio
import os
import resource
import socket
import sys
import tempfile
from typing import Any, NoReturn

from egress.inspect.messages import TO_INSPECTOR, InspectorEnded
from egress.inspect.mitm.visits import VisitService
from egress.inspect.setup import MitmSetup
from fsguard.channel import Channel
from pinfold.proxy import confinement
from pinfold.proxy.messages import Done, Fetch, Issue

MOST_MEMORY = 2 << 30


class Supplier:
    """Asks the supervisor for accounts' values, on a channel that the proxy has no part in."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._waiting: dict[int, asyncio.Future[Done]] = {}

    async def fetch(self, number: int, refused: bool) -> str:
        return (await self._request(Fetch(number, refused)))[0]

    async def issue(self, number: int, body: str, agent: str) -> tuple[int, str]:
        status, answer = await self._request(Issue(number, body, agent))
        return int(status), answer

    async def _request(self, request: Fetch | Issue) -> tuple[str, ...]:
        reply = self._waiting[request.number] = asyncio.get_running_loop().create_future()
        self._channel.send(request)
        done: Done = await reply
        if done.error:
            raise ValueError(done.error)
        return done.values

    def hear(self) -> None:
        try:
            done = self._channel.receive()[0]
            assert isinstance(done, Done)
            self._waiting.pop(done.number).set_result(done)
        except Exception:
            os._exit(1)


def unnamed_file(content: str) -> str:
    """A path to read this by, as mitmproxy takes its roots. It has no name that the tree could open."""
    with tempfile.TemporaryFile("w") as file:
        file.write(content)
        file.seek(0)
        return f"/dev/fd/{os.dup(file.fileno())}"


def load(
    proxy: Channel, setup: MitmSetup, supplier: Supplier
) -> tuple[VisitService, type[asyncio.SelectorEventLoop], list[str]]:
    """The service, the kind of loop that it needs, and the files that it will read."""
    if setup.simple:
        from egress.inspect.mitm.simple import SimpleService

        return SimpleService(proxy.send, setup, unnamed_file, supplier), asyncio.SelectorEventLoop, []
    from egress.inspect.mitm.service import CheckedLoop, MitmService

    roots = unnamed_file(setup.roots or setup.authority.certificate)  # OpenSSL takes no empty file.
    return MitmService(proxy.send, setup, roots, supplier), CheckedLoop, [roots]


async def serve(proxy: Channel, service: VisitService) -> None:
    """The process ends when the proxy does."""

    def hear() -> None:
        try:
            message: Any
            message, descriptors = proxy.receive()
            service.hear(message, socket.socket(fileno=descriptors[0]) if descriptors else None)
        except Exception:
            os._exit(1)

    asyncio.get_running_loop().add_reader(proxy.fileno(), hear)
    await asyncio.Future()


def main() -> NoReturn:
    supervisor = confinement.detach([MitmSetup, Done])
    setup, (descriptor,) = supervisor.receive()
    assert isinstance(setup, MitmSetup)
    supplier = Supplier(supervisor)
    proxy = Channel(socket.socket(fileno=descriptor), TO_INSPECTOR)
    try:
        service, loop, files = load(proxy, setup, supplier)
        if sys.platform == "linux":  # A compressed body can be made to grow without end.
            hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
            resource.setrlimit(
                resource.RLIMIT_DATA, (MOST_MEMORY if hard < 0 else min(hard, MOST_MEMORY),) * 2
            )
        confinement.confine(dials=False, files=files)
    except Exception as error:
        name = "the registries' inspector" if setup.simple else "mitmproxy"
        proxy.send(InspectorEnded(f"{name} could not be loaded: {error}"))
        os._exit(1)
    with asyncio.Runner(loop_factory=loop) as runner:
        runner.get_loop().add_reader(supervisor.fileno(), supplier.hear)
        runner.run(serve(proxy, service))
    os._exit(0)

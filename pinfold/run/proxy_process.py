"""The supervisor's end of the proxy: starts its process and mitmproxy's, and serves its requests.

The proxy parses what the tree and the internet send, so nothing that it says is trusted beyond its type.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from egress.rules.accounts import ForgeRequest
from egress.rules.hosts import HostPolicy
from egress.rules.names import normalise
from egress.rules.requests import RequestPolicy
from fsguard.channel import Broken
from fsguard.codec import ProtocolError
from pinfold.errors import PinfoldError
from pinfold.interpreter import Helper
from pinfold.log.record import Answer, Record
from pinfold.proxy import messages
from pinfold.proxy.messages import Done, Role, Rules, Serve
from pinfold.run.outlet import Outlet
from pinfold.run.records import from_attempt

if TYPE_CHECKING:
    from egress.inspect.setup import MitmSetup

_APPLY_SECONDS = 30
# Twice what the proxy allows itself, since a thread outlives its reply by a moment.
_MOST_THREADS = 128


class ProxyOwner(Protocol):
    """What the proxy's requests lead to. Its methods are called on a thread of the proxy's own."""

    def record(self, record: Record) -> None: ...

    def ask(self, record: Record, done: Callable[[Answer], None]) -> None: ...

    def vouch(
        self, record: Record, request: ForgeRequest, reply: Callable[[tuple[str, ...], str], None]
    ) -> None: ...

    def report_problem(self, problem: str) -> None: ...

    def fail(self, error: PinfoldError) -> None: ...


class MitmProcess(Helper):
    """Hosts mitmproxy, for the `proxy` at the other end of that socket.

    The `outlet` answers for each of the setup's accounts, by its number. That may take long, so each call
    has a thread. `fail` is called if it sends anything else, or asks for one account twice at once.
    """

    def __init__(
        self,
        import_path: Sequence[str],
        setup: "MitmSetup",
        proxy: socket.socket,
        outlet: Outlet,
        fail: Callable[[PinfoldError], None],
    ) -> None:
        super().__init__("pinfold.proxy.mitm", import_path, [messages.Fetch, messages.Issue])
        self._outlet, self._fail = outlet, fail
        self._busy: set[int] = set()
        self.channel.send(setup, [proxy.fileno()])
        self._thread = threading.Thread(target=self._serve, name="mitm", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.kill()
        self._thread.join()
        super().close()

    def _serve(self) -> None:
        try:
            while True:
                request, descriptors = self.channel.receive()
                assert isinstance(request, messages.Fetch | messages.Issue)
                if descriptors or request.number in self._busy:
                    raise ProtocolError("it sent a descriptor, or a message out of turn")
                self._busy.add(request.number)
                threading.Thread(target=self._answer, args=[request], daemon=True).start()
        except ProtocolError as error:
            self._fail(PinfoldError(f"an inspector has failed ({error}), so the command was ended"))
        except (EOFError, OSError, RuntimeError):
            pass  # The proxy tells of its loss, and asks for another.
        self.kill()

    def _answer(self, request: messages.Fetch | messages.Issue) -> None:
        number = request.number
        try:
            if isinstance(request, messages.Fetch):
                reply = Done(number, (self._outlet.supply(*request),))
            else:
                reply = Done(number, tuple(map(str, self._outlet.exchange(*request))))
        except Exception as error:
            # The text of another kind of error, a UnicodeError's for one, may quote the value.
            reply = Done(number, error=str(error) if type(error) is ValueError else type(error).__name__)
        self._busy.remove(number)
        with contextlib.suppress(OSError):
            self.channel.send(reply)


class ProxyProcess:
    """The proxy's process, as the supervisor starts and serves it.

    It takes over the `sockets`. If the proxy dies or breaks the protocol, the owner's `fail` is called.
    """

    def __init__(
        self, owner: ProxyOwner, outlet: Outlet, order: Serve, sockets: Iterable[tuple[Role, int]]
    ) -> None:
        self._owner, self._outlet = owner, outlet
        self._process = Helper("pinfold.proxy.main", outlet.import_path, messages.FROM_PROXY)
        self._inspectors: dict[bool, MitmProcess] = {}
        self._threads = threading.BoundedSemaphore(_MOST_THREADS)
        self._applied = threading.Semaphore(0)
        self._closing = self._is_gone = False
        for role, descriptor in sockets:
            self._send(messages.HandOver(role), [descriptor])
        self._send(order)
        self._thread = threading.Thread(target=self._serve, name="proxy", daemon=True)
        self._thread.start()

    def apply(self, hosts: HostPolicy, requests: RequestPolicy) -> bool:
        """Wait until the proxy decides by these. If it does not confirm that, the run is ended."""
        self._send(Rules(hosts, requests))
        if not self._is_gone and self._applied.acquire(timeout=_APPLY_SECONDS):
            return not self._is_gone
        if not self._closing:
            self._process.kill()
        return False

    def hand_over(self, listener: socket.socket) -> None:
        self._send(messages.HandOver("exposed"), [listener.fileno()])

    def close(self) -> None:
        """End both processes. What the proxy had reported is recorded before this returns."""
        self._closing = True
        self._process.kill()
        self._thread.join()
        self._process.close()

    def _send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        # `_serve` is where the loss of the proxy is reported.
        with contextlib.suppress(OSError):
            self._process.channel.send(message, descriptors)

    def _serve(self) -> None:
        try:
            while True:
                self._obey(*self._process.channel.receive())
        except Exception as error:
            cause = "has died" if isinstance(error, EOFError) else f"has failed ({error})"
        self._is_gone = True
        self._applied.release()  # `apply` may be waiting.
        self._process.kill()
        for inspector in self._inspectors.values():
            inspector.close()
        if not self._closing:
            self._owner.fail(PinfoldError(f"the proxy {cause}, so the command was ended"))

    def _obey(self, message: object, descriptors: list[int]) -> None:
        if descriptors:
            raise ProtocolError("it sent a descriptor")
        match message:
            case messages.AttemptOutcome(attempt, allowed, answer):
                decision = "allow" if allowed else "deny"
                self._owner.record(from_attempt(attempt)._replace(decision=decision, answer=answer))
                if not allowed:
                    self._send(messages.Noted())
            case messages.Ask(number, attempt):
                self._owner.ask(from_attempt(attempt), lambda it: self._send(messages.Answered(number, it)))
            case messages.VouchRequest(number, attempt, request):
                self._owner.vouch(from_attempt(attempt), request, lambda *it: self._send(Done(number, *it)))
            case messages.LookUp(number, name):
                self._reply_from_thread(number, lambda: look_up(name))
            case messages.ReadRoots(number):
                self._reply_from_thread(number, lambda: [self._outlet.read_roots()])
            case messages.StartMitm(number, simple):
                self._start_mitm(number, simple)
            case messages.Applied():
                self._applied.release()
            case messages.Problem(text):
                self._owner.report_problem(text)
            case Broken(cause):
                raise ProtocolError(cause)

    def _reply_from_thread(self, number: int, find: Callable[[], Sequence[str]]) -> None:
        """On a daemon thread: an executor's are joined at exit, where a hung look-up would delay the end."""

        def run() -> None:
            try:
                self._send(Done(number, tuple(find())))
            except (OSError, ValueError) as error:
                self._send(Done(number, error=getattr(error, "strerror", None) or str(error)))
            finally:
                self._threads.release()

        if not self._threads.acquire(blocking=False):
            raise ProtocolError("it asks too much at once")
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError as error:
            self._threads.release()
            self._send(Done(number, error=str(error)))

    def _start_mitm(self, number: int, simple: bool) -> None:
        if self._outlet.inspection is None:
            raise ProtocolError("it asks for mitmproxy, though no host is inspected")
        if simple in self._inspectors:
            self._inspectors.pop(simple).close()
        try:
            for_proxy, for_mitm = socket.socketpair()
            with for_proxy, for_mitm:
                setup = self._outlet.inspection.mitm_setup(simple)
                self._inspectors[simple] = MitmProcess(
                    self._outlet.import_path, setup, for_mitm, self._outlet, self._owner.fail
                )
                self._send(Done(number), [for_proxy.fileno()])
        except OSError as error:
            self._send(Done(number, error=error.strerror or str(error)))


def look_up(name: str) -> list[str]:
    """As bytes, the name skips Python's own IDNA step."""
    found = socket.getaddrinfo(normalise(name).encode(), None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]

"""The host's end of one supervisor: requests go out from any thread, and replies come back as futures."""

import contextlib
import copy
import itertools
import logging
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from fsguard.channel import Channel
from fsguard.codec import ProtocolError
from pinfold import interpreter
from pinfold.api.messages import TO_HOST, CallReply, Choice, Close, Closed, Failed, Open, Opened
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.run.approval.broker import CHOICES, Question

AskResponse = str | bool | None

logger = logging.getLogger("pinfold")


def _pending() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # So that a waiter who gives up cannot cancel it for the others.
    return future


class SupervisorLink:
    """Starts a supervisor, and matches its replies to their requests.

    `opened` completes once the sandbox is up, and `closed` once all of its processes have gone.
    """

    def __init__(
        self, request: Open, environ: Mapping[str, str], on_ask: Callable[[Question], AskResponse] | None
    ) -> None:
        self._on_ask = on_ask
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Future[Any]] = {}
        self._cause: Exception | None = None
        self._lock, self._sending = threading.Lock(), threading.Lock()
        near, far = socket.socketpair()
        near.setblocking(True)  # The host may have set a default time-out.
        far.setblocking(True)
        with far:
            self._process = subprocess.Popen(
                interpreter.command_for("pinfold.api.supervisor", str(far.fileno()), str(os.getpid())),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                env=environ,
                cwd="/",
                start_new_session=True,
            )
        self._socket = near
        self._channel = Channel(near, TO_HOST)
        self.closed: Future[None] = _pending()
        self.opened: Future[Opened]
        number, self.opened = self.expect()
        threading.Thread(target=self._listen, name="pinfold", daemon=True).start()
        self.send(request._replace(number=number, has_on_ask=bool(on_ask)))

    def expect(self) -> tuple[int, Future[Any]]:
        """A number for a request, and the future of its reply."""
        with self._lock:
            if self._cause:
                raise copy.copy(self._cause)
            number = next(self._numbers)
            self._waiting[number] = _pending()
            return number, self._waiting[number]

    def forget(self, number: int) -> None:
        with self._lock:
            self._waiting.pop(number, None)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """The loss of the supervisor is reported through the futures."""
        with self._sending, contextlib.suppress(ConnectionError):
            if not self._cause:
                self._channel.send(message, descriptors)

    def close(self) -> Future[None]:
        self.send(Close())
        return self.closed

    def _listen(self) -> None:
        cause: Exception = PinfoldError("the sandbox's supervisor has died, so its commands were ended.")
        with contextlib.suppress(EOFError, ProtocolError):
            while not isinstance(message := self._channel.receive()[0], Closed):
                self._hear(message)
            cause = message.cause.exception()
            for problem in message.problems:
                logger.warning("%s", printable(problem))
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # A supervisor that has sent nonsense ends with this.
        self._process.wait()
        with self._lock:
            self._cause, waiting, self._waiting = cause, self._waiting, {}
        with self._sending:
            self._channel.close()
        for future in waiting.values():
            future.set_exception(copy.copy(cause))
        self.closed.set_result(None)

    def _hear(self, message: object) -> None:
        if isinstance(message, Question) and self._on_ask:
            threading.Thread(target=self._consult, args=(self._on_ask, message), daemon=True).start()
        elif isinstance(message, CallReply):
            for note in message.notes if isinstance(message, Opened) else ():
                logger.warning("%s", printable(note))
            with self._lock:
                future = self._waiting.pop(message.number, None)
            if future and isinstance(message, Failed):
                future.set_exception(message.exception())
            elif future:
                future.set_result(message)

    def _consult(self, on_ask: Callable[[Question], AskResponse], question: Question) -> None:
        try:
            response = on_ask(question)
            choice = ("once" if response else "deny") if isinstance(response, bool) else response
            if choice is not None and choice not in CHOICES:
                raise ValueError(f"{choice!r} is not True, False, None or one of: {', '.join(CHOICES)}")
        except Exception:
            logger.exception("on_ask failed, which counts as a no")
            choice = "deny"
        if choice:
            self.send(Choice(question.id, choice))

"""The supervisor's end of the keeper, or of the gate."""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Mapping, Sequence
from typing import TypeVar

from fsguard.channel import Broken, Channel
from fsguard.codec import ProtocolError
from fsguard.macos.messages import FROM_GATE, Hello
from fsguard.macos.system import System
from fsguard.spawning import start_helper
from fsguard.wall import WallError

Message = TypeVar("Message")


class MacHelper:
    """A helper process (the keeper or the gate) and the channel to it.

    `far` is the process's end of the channel, which it gets by `start` or from the gate. `loss` is the
    error's text if the process dies.
    """

    def __init__(self, loss: str, accepts: Sequence[type]) -> None:
        self.loss = loss
        self.pid: int | None = None
        self._near, self.far = socket.socketpair()
        self._channel = Channel(self._near, accepts, queued=True)

    def start(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        with self.far:
            self.pid = start_helper(arguments, environment, self.far.fileno())

    def fileno(self) -> int:
        return self._channel.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        # `receive` is where the loss is reported.
        with contextlib.suppress(OSError):
            self._channel.send(message, descriptors)

    def is_confirmed(self, message: object, seconds: float) -> bool:
        """Sends it with a pipe, and tells whether a byte has come through that in time.

        The process gets both ends, so that a late confirmation raises no SIGPIPE there.
        """
        confirmed, confirm = os.pipe()
        with open(confirmed, "rb", buffering=0) as pipe:
            with open(confirm, "wb"):
                self.send(message, [confirmed, confirm])
            waiting = select.poll()
            waiting.register(pipe, select.POLLIN)
            return bool(waiting.poll(seconds * 1000) and pipe.read(1))

    def receive(self) -> object:
        try:
            message, _ = self._channel.receive()
        except (EOFError, ProtocolError):
            raise WallError(self.loss) from None
        if isinstance(message, Broken):
            raise WallError(message.cause)
        return message

    def expect(self, kind: type[Message]) -> Message:
        message = self.receive()
        assert isinstance(message, kind)
        return message

    def close(self) -> list[object]:
        """Have the process end, and return what it still had to say."""
        said = []
        self.far.close()
        self._channel.flush(seconds=1)
        with contextlib.suppress(OSError):
            self._near.shutdown(socket.SHUT_WR)
        if self.pid:
            os.kill(self.pid, signal.SIGCONT)
        with self._near, contextlib.suppress(WallError):
            while True:
                said.append(self.receive())
        if self.pid:
            os.waitpid(self.pid, 0)
        return said


def open_gate(system: System) -> MacHelper:
    """A gate that has its client. Raises WallError with the reason why there is none."""
    if not os.path.exists(system.gate):
        raise WallError(f"no signed gate is installed at {system.gate}")
    # Only a run with a gate pays for this import.
    from fsguard.macos.endpoint_security.freezing import edition

    gate = MacHelper(
        "macOS ended the gate at its start, as it does if a signature does not cover its entitlement",
        FROM_GATE,
    )
    try:
        gate.start([system.gate], {})
        if gate.expect(Hello).edition != edition():
            raise WallError("the gate was built from another version of pinfold. Build it again")
    except (OSError, WallError) as error:
        gate.close()
        raise WallError(str(error)) from None
    gate.loss = "the sandbox's gate has died, so the command was ended"
    return gate

"""The supervisor's end of a Linux sandbox."""

import contextlib
import os
import socket
import stat
from collections.abc import Sequence

from fsguard.channel import Channel
from fsguard.events import Event
from fsguard.linux import features as kernel_features
from fsguard.linux import launch, layout, mounts
from fsguard.linux.features import Features
from fsguard.linux.messages import Answer, Broken, Close, Ready, Signal
from fsguard.policy import Policy
from fsguard.wall import Command, Decided, Listeners, Report, WallError

_LOST = "the sandbox's gate has died, so the command was ended"


class NamespaceWall:
    name = "namespaces"
    shares_loopback = False
    proxy_token: str | None = None

    def __init__(self, policy: Policy, terminal: str | None = None, features: Features | None = None) -> None:
        """Call this before the process has a second thread. `terminal` is the one that commands will get."""
        features = features or kernel_features.probe()
        self.confines_signals = features.scopes
        self.environment = {"TMPDIR": "/tmp"} if b"/tmp" in policy.files.private else {}
        self._layout = layout.plan(policy)
        self.network: Channel | None
        self._pid, self._gate, self.network = launch.start(
            policy, self._layout, features, os.fsencode(terminal) if terminal else None
        )
        ready, (self._published, *sockets) = self._receive()
        assert isinstance(ready, Ready)
        self.pids: tuple[int, ...] = (self._pid, ready.reaper)
        self.listeners = Listeners(*((socket.socket(fileno=descriptor),) for descriptor in sockets))

    def fileno(self) -> int:
        return self._gate.fileno()

    def receive(self) -> Report:
        report, _ = self._receive()
        assert isinstance(report, Report)
        return report

    def publish(self, name: str) -> tuple[int, str]:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        return os.open(name, flags, 0o444, dir_fd=self._published), f"{os.fsdecode(mounts.PUBLISHED)}/{name}"

    def spawn(self, command: Command, streams: Sequence[int]) -> None:
        if any(stat.S_ISDIR(os.fstat(stream).st_mode) for stream in streams):
            raise WallError(
                "a standard stream is a folder, which would open a way around the sandbox's mounts"
            )
        self._send(command, streams)

    def signal(self, number: int, signal_number: int, group: bool = False) -> None:
        self._send(Signal(number, signal_number, group))

    def answer(self, number: int, allowed: bool) -> None:
        self._send(Answer(number, allowed))

    def update(self, policy: Policy) -> bool:
        self._send(policy)
        return self._layout.can_hold(layout.plan(policy))

    def close(self) -> list[Event]:
        self._send(Close())
        events = []
        with contextlib.suppress(WallError):
            while True:
                if isinstance(report := self.receive(), Decided):
                    events += report.events
        os.waitpid(self._pid, 0)
        return events

    def _send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        # `receive` is where the loss of the gate is reported.
        with contextlib.suppress(ConnectionError):
            self._gate.send(message, descriptors)

    def _receive(self) -> tuple[object, list[int]]:
        try:
            message, descriptors = self._gate.receive()
        except EOFError:
            raise WallError(_LOST) from None
        if isinstance(message, Broken):
            raise WallError(message.cause)
        return message, descriptors

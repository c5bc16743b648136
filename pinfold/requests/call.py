"""One request while it is served: the streams of the program that made it, and the run's log and questions.

The answer is a series of frames, each a letter, a length in four bytes, and data:

    <  send the standard input now, unframed      1, 2  standard output and error
    x  exit with this status                      r     run the real program inside instead
"""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from egress.rules.hosts import HostPolicy
from fsguard.events import Content
from fsguard.rules.paths import FilePolicy
from fsguard.rules.verdict import Verdict
from pinfold.accounts.outside import Outside
from pinfold.accounts.supply import Supply
from pinfold.escape import printable
from pinfold.interpreter import Helper
from pinfold.log.groups import Group
from pinfold.log.record import Answer, Record
from pinfold.policy.options import Reload
from pinfold.policy.settings import Settings
from pinfold.requests import caller

CHUNK = 65536


class MacHolding(Protocol):
    """Held changes on a Mac, as `pinfold.run.macos_holding.MacHolder` keeps them."""

    made: set[str]

    def follow(self, checkout: str, writer: int = -1) -> tuple[list[str], list[str], str]: ...

    def allows_config(
        self, path: str, verdict: Verdict, old: Content, new: Content, harmless: bool
    ) -> bool: ...

    def note_config(self, path: str, old: Content | None, new: Content) -> None: ...

    def write(self, path: str, old: Content | None, new: Content | None) -> None: ...


class Context(Protocol):
    """What a request needs of the run. `settings` and `hosts` are as they stand."""

    answers: dict[Record, tuple[Answer, float]]  # See `Call.settle`.
    has_shims: bool

    @property
    def settings(self) -> Settings: ...

    @property
    def hosts(self) -> HostPolicy: ...

    @property
    def supplies(self) -> Sequence[Supply]: ...

    def publish(self, port: int) -> None:
        """Lets the host reach the tree's server on this port. Raises ValueError if it cannot."""

    def pasted_within(self, seconds: float, use_up: bool = False) -> bool:
        """Whether the user has pressed the paste key that lately."""

    @property
    def seatbelt_files(self) -> FilePolicy:
        """The path rules as a Mac spells them, in a run that `has_shims`."""

    @property
    def wall_pids(self) -> Sequence[int]: ...

    @property
    def holding(self) -> MacHolding:
        """In a run that `has_shims`."""

    def is_protected(self, path: bytes) -> bool:
        """Whether a Mac's profile keeps this file from being written."""

    def open_binary(self, path: str) -> None:
        """Gives a shim the copy that it starts, if the profile has closed this binary."""

    def outside(self) -> Outside: ...

    def start_helper(self, module: str, accepts: Sequence[type]) -> Helper: ...

    def fail(self, cause: str) -> None:
        """Ends the run."""

    def record(self, record: Record) -> None: ...

    def denials(self) -> Sequence[Group]: ...

    def settings_with(self, *granted: tuple[str, str]) -> Settings: ...

    def grant(self, *granted: tuple[str, str]) -> Reload: ...

    def ask(self, record: Record, done: Callable[[Answer], None]) -> None: ...


class RefusedError(Exception):
    """The request has been refused and recorded. The text is for the program that made it."""


class Call:
    """One request, and the program that waits for it. Its methods raise OSError once the program has gone."""

    def __init__(self, connection: socket.socket, context: Context) -> None:
        self.context, self._connection = context, connection
        self._sending, self._starting = threading.Lock(), threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] | None = []
        self._input = connection.makefile("rb")
        self._sender, self.is_recorded = 0, False

    def read_line(self, most: int, seconds: float | None) -> bytes:
        self._connection.settimeout(seconds)
        self._sender = self._sender or caller.sender(self._connection)
        line = self._input.readline(most + 1)
        self._connection.settimeout(None)
        return line

    def open_input(self) -> None:
        self._send(b"<")

    def read(self) -> bytes:
        """Some of the program's standard input, or nothing at its end."""
        return self._input.read1(CHUNK)

    def read_all(self, most: int) -> bytes:
        self.open_input()
        if len(data := self._input.read(most + 1)) > most:
            raise ValueError(f"its input is limited to {most >> 10} KiB")
        return data

    def write(self, data: bytes) -> None:
        self._send(b"1", data)

    def write_error(self, data: bytes) -> None:
        self._send(b"2", data)

    def complain(self, text: str) -> None:
        self.write_error(f"pinfold: {printable(text)}\n".encode())

    def finish(self, status: int | None) -> None:
        """None has the real program run instead."""
        self._send(b"r") if status is None else self._send(b"x", bytes([status % 256]))

    def attributed(self, record: Record) -> Record:
        """With the process that has made the request, if that is still known."""
        if not self._sender or (record.kind == "exec" and record.decision == "allow"):
            return record  # On a Mac, each command that starts would pay for it.
        return record._replace(process=caller.chain(self._sender, self.context.wall_pids))

    def parents_arguments(self) -> Sequence[str]:
        """Those of the process that has started the requesting one, as far as they are known."""
        above = caller.chain(self._sender, self.context.wall_pids)[1:]
        return above[0].arguments if above else ()

    def settle(self, record: Record, lasts: float = 0) -> Record:
        """Wait for the answer if the record is a question, and log it. Gives it as it was decided.

        An answer `lasts` that many seconds, where one command makes the same request several times.
        """
        asked, record = record, self.attributed(record)
        if record.decision == "ask":
            answer, until = self.context.answers.get(asked, (None, 0))
            if not answer or until < time.monotonic():
                answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
                self.context.ask(record, answers.put)
                answer = answers.get()
                if lasts:
                    self.context.answers[asked] = answer, time.monotonic() + lasts
            record = record.answered(answer)
        self.context.record(record)
        self.is_recorded = True
        return record

    def start(
        self, words: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> "subprocess.Popen[bytes]":
        """Start a program outside, which ends with this call at the latest."""
        with self._starting:
            if self._processes is None:
                raise ConnectionError
            self._processes.append(process := self.context.outside().start(words, variables))
        return process

    def run(self, words: Sequence[str], given: bytes, seconds: float) -> tuple[int, bytes, bytes]:
        """The status, output and errors of a program that is run outside."""
        process = self.start(words)
        try:
            output, errors = process.communicate(given, seconds)
        except subprocess.TimeoutExpired:
            raise ValueError(f"`{words[0]}` gave no answer in {seconds} s") from None
        return process.returncode, output, errors

    def end(self) -> None:
        """Hang up, and kill what still runs outside. Any thread may call it."""
        with self._starting:
            processes, self._processes = self._processes or [], None
        for process in processes:
            if process.poll() is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _send(self, kind: bytes, data: bytes = b"") -> None:
        with self._sending:
            self._connection.sendall(kind + len(data).to_bytes(4) + data)

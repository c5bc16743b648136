"""The host's end of `network.expose`: a port is published for as long as a server inside listens on it."""

import contextlib
import errno
import os
import socket
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from pinfold.log.record import Record
from pinfold.policy.keys import port_range

if TYPE_CHECKING:
    from pinfold.run.services import Services

REVIEW_SECONDS = 1.0
MOST_PUBLISHED, MOST_NOTED = 256, 5
# From here on the kernel picks ports, for tests and debuggers that nobody wants to hear of.
FIRST_RANDOM = 32768
_TCP_LISTEN = b"0A"


def rule_for(port: int, entries: Iterable[int | str]) -> str:
    """The entry of `network.expose` that covers this port, or nothing."""
    return next((str(entry) for entry in entries if port in port_range(entry)), "")


def listen(port: int) -> socket.socket:
    """Raises ValueError, in words for the user."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = "another program or run is using it" if error.errno == errno.EADDRINUSE else error.strerror
        raise ValueError(f"port {port} could not be published on 127.0.0.1: {cause}") from None


def listening(pid: int) -> set[int]:
    """The TCP ports with a listener in this process's network namespace. Raises OSError."""
    ports = set()
    for table in {"tcp", "tcp6"}.intersection(os.listdir(f"/proc/{pid}/net")):
        with open(f"/proc/{pid}/net/{table}", "rb") as lines:
            next(lines, None)
            for fields in map(bytes.split, lines):
                if fields[3] != _TCP_LISTEN:
                    break  # Listeners come first.
                ports.add(int(fields[1].rpartition(b":")[2], 16))
    return ports


class ExposedPorts:
    """Publishes each exposed port on the host while a server inside listens on it. Any thread may use it.

    The tree has a network of its own, which the process `gate` is in. `warn` tells the user of a port that
    could not be published, and `hint` of one that no rule covers.
    """

    def __init__(
        self, services: "Services", gate: int, warn: Callable[[str], None], hint: Callable[[str], None]
    ) -> None:
        self._services, self._gate, self._warn, self._hint = services, gate, warn, hint
        self.published: dict[int, socket.socket] = {}
        self._served: dict[int, Record] = {}
        self._granted: set[int] = set()
        self._seen: set[int] = set()  # What was served at the last review.
        self._warned: set[int] = set()
        self._noted: set[int] = set()
        self._lock, self._closed = threading.RLock(), threading.Event()
        threading.Thread(target=self._keep_reviewing, name="ports", daemon=True).start()

    def opened(self, record: Record) -> None:
        """For each `listen` of the tree's, before that returns."""
        with self._lock:
            self._served[port := int(record.target)] = record
            self._try(port)

    def grant(self, port: int) -> None:
        """Publishes a port that no rule covers, until its server ends. Raises ValueError if it cannot."""
        with self._lock:
            self._granted.add(port)
            if port in self._served:
                self._publish(port)

    def review(self) -> None:
        """Follows the rules as they stand, and gives back the ports of servers that have ended."""
        with self._lock:
            for port in self._ended():
                del self._served[port]
                self._granted.discard(port)
            for port in [it for it in self.published if it not in self._served or not self._rule(it)]:
                self._withdraw(port)
            for port in self._served:
                self._try(port)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._served.clear()
            self.review()

    def _keep_reviewing(self) -> None:
        while not self._closed.wait(REVIEW_SECONDS):
            with self._lock:
                self.review()
                for port in sorted(self._seen.intersection(self._served) - self._noted):
                    if port < FIRST_RANDOM and not self._rule(port) and len(self._noted) < MOST_NOTED:
                        self._note(port)
                self._seen = set(self._served)

    def _ended(self) -> set[int]:
        """The table is read twice, since one pass can skip a row while others come and go."""
        with contextlib.suppress(OSError):
            if self._served and (missing := self._served.keys() - listening(self._gate)):
                return missing - listening(self._gate)
        return set()

    def _rule(self, port: int) -> str:
        granted = "an opened URL" if port in self._granted else ""
        return rule_for(port, self._services.settings.expose) or granted

    def _note(self, port: int) -> None:
        self._noted.add(port)
        reason = f"only the sandbox reaches port {port}. To reach it too: pinfold allow --expose {port}"
        self._record(port, "not listed", reason)
        self._hint(reason)

    def _record(self, port: int, rule: str, reason: str) -> None:
        changes = self._served[port]._replace(rule=rule, source="network.expose", reason=reason)
        self._services.record(changes._replace(decision="allow"))

    def _try(self, port: int) -> None:
        try:
            self._publish(port)
        except ValueError as error:
            if port not in self._warned and len(self._warned) < MOST_NOTED:
                self._warned.add(port)
                self._record(port, self._rule(port), str(error))
                self._warn(f"{error}. It will be once it is free.")

    def _publish(self, port: int) -> None:
        if port in self.published or not (rule := self._rule(port)):
            return
        if len(self.published) >= MOST_PUBLISHED:
            raise ValueError(f"port {port} could not be published: {MOST_PUBLISHED} others are")
        self.published[port] = listen(port)
        self._services.hand_over(self.published[port])
        self._record(port, rule, "published on 127.0.0.1")

    def _withdraw(self, port: int) -> None:
        """`shutdown` ends the listening for the proxy's copy too, which the proxy then closes."""
        with self.published.pop(port) as listener, contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)

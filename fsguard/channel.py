"""Messages, with descriptors, between pinfold's own processes. The sandboxed tree never holds an end."""

import array  # noqa: F401  `send_fds` would load it late, which a gate may be unable to do.
import os
import socket
import threading
from _pickle import dumps, loads  # `pickle` adds a second implementation, and 2 ms to each launch.
from collections.abc import Sequence

_LENGTH_BYTES = 4
_MOST_DESCRIPTORS = 16


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._end.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        body = dumps(message, -1)
        frame = len(body).to_bytes(_LENGTH_BYTES) + body
        with self._sending:
            sent = socket.send_fds(self._end, [frame], descriptors) if descriptors else 0
            if sent < len(frame):
                self._end.sendall(frame[sent:])

    def receive(self) -> tuple[object, list[int]]:
        """Wait for one message. Raises EOFError once the other process is gone."""
        try:
            head, descriptors, _, _ = socket.recv_fds(self._end, _LENGTH_BYTES, _MOST_DESCRIPTORS)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            length = int.from_bytes(self._complete(head, _LENGTH_BYTES))
            return loads(self._complete(b"", length)), descriptors
        except ConnectionResetError:
            raise EOFError from None

    def close(self) -> None:
        self._end.close()

    def _complete(self, data: bytes, length: int) -> bytes:
        while len(data) < length:
            more = self._end.recv(length - len(data), socket.MSG_WAITALL)
            if not more:
                raise EOFError
            data += more
        return data


def pair() -> tuple[Channel, Channel]:
    near, far = socket.socketpair()
    return Channel(near), Channel(far)

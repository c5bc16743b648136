"""Serves the request socket: each request is checked, paced and logged, on a thread of its own."""

import contextlib
import socket
import threading
import time

from fsguard.codec import ProtocolError
from pinfold.log.record import Record
from pinfold.requests import table
from pinfold.requests.call import Call, Context, RefusedError
from pinfold.requests.messages import LONGEST_REQUEST

MOST_AT_ONCE = 64
LINE_SECONDS, CLOSING_SECONDS = 10, 1


def refusal(name: str, reason: str) -> Record:
    return Record("request", name, "deny", "requests", "built-in", reason, final=True, cause="built-in")


def next_turn(row: table.RequestKind, last: float, now: float) -> float:
    """When a request may be served, given the turn of the one before it. It may lie in the past."""
    return max(last + 1 / row.per_second, now - (row.burst - 1) / row.per_second)


class RequestServer:
    """Accepts the tree's requests, and serves each on a thread of its own.

    An error in serving a request is a refusal, and does not end the run.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._calls: dict[Call, threading.Thread] = {}
        self._turns: dict[str, float] = {}
        self._lock = threading.Lock()

    def accept(self, listener: socket.socket) -> None:
        """Never waits for the tree."""
        try:
            connection = listener.accept()[0]
        except OSError:
            return
        call = Call(connection, self._context)
        thread = threading.Thread(target=self._attend, args=(call,), name="request", daemon=True)
        with self._lock, contextlib.suppress(RuntimeError):  # No thread is to be had.
            if len(self._calls) < MOST_AT_ONCE:
                connection.setblocking(True)
                thread.start()
                self._calls[call] = thread
                return
        with contextlib.suppress(OSError):
            call.finish(self._refuse(call, refusal("(any)", f"at most {MOST_AT_ONCE} are served at once")))
        call.end()

    def close(self) -> None:
        with self._lock:
            calls = dict(self._calls)
        for call in calls:
            call.end()
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread in calls.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _attend(self, call: Call) -> None:
        try:
            with contextlib.suppress(OSError):
                call.finish(self._serve(call))
        finally:
            call.end()
            with self._lock:
                del self._calls[call]

    def _serve(self, call: Call) -> int | None:
        try:
            row, request = table.parse(call.read_line(LONGEST_REQUEST, LINE_SECONDS))
        except (ProtocolError, TimeoutError) as error:
            return self._refuse(call, refusal("(malformed)", str(error)))
        if forbidden := self._context.settings.forbidden.get(row.name):
            record = refusal(row.name, forbidden)
            return self._refuse(call, record._replace(rule="managed.forbid", source="managed", cause="veto"))
        with self._lock:
            turn = self._turns[row.name] = next_turn(row, self._turns.get(row.name, -1e9), time.monotonic())
        time.sleep(max(turn - time.monotonic(), 0))
        try:
            return row.serve(call, request)
        except RefusedError as error:
            call.complain(str(error))
            return 1
        except ConnectionError:
            raise
        except Exception as error:
            return self._refuse(call, refusal(row.name, str(error) or repr(error)))
        finally:
            if not call.is_recorded:
                call.settle(Record("request", row.name, "allow", "requests", "built-in", cause="built-in"))

    def _refuse(self, call: Call, record: Record) -> int:
        call.settle(record)
        call.complain(f"the request {record.target} is refused: {record.reason}.")
        return 1

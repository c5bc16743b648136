"""The process that holds one `Sandbox`. Its main thread serves the wall, and a second one the host."""

import contextlib
import errno
import os
import queue
import resource
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING, NoReturn

from fsguard.channel import Channel
from fsguard.wall import Exited, NotStarted, Started, WallError
from pinfold import optional
from pinfold.accounts.explaining import verdict_on
from pinfold.api import grants
from pinfold.api.messages import (
    TO_SUPERVISOR,
    CallReply,
    Check,
    Checked,
    Choice,
    Closed,
    Ended,
    Failed,
    FileChange,
    Kill,
    Open,
    Opened,
    SignalCall,
    Spawn,
    failed,
)
from pinfold.api.outputs import TerminalPipe
from pinfold.errors import PinfoldError
from pinfold.loading import load_settings
from pinfold.log.record import Record, timestamp
from pinfold.policy.options import Granted
from pinfold.policy.settings import Settings
from pinfold.run.job import launch_failure
from pinfold.run.services import Frontend
from pinfold.run.start import enclose
from pinfold.run.supervision import Supervision

if TYPE_CHECKING:
    from pinfold.review.calls import WorkspaceLook

CALL_VARIABLE = "PINFOLD_CALL"
MOST_DENIALS = 1000
_HOST_CHECK_SECONDS = 0.5


class RunningCall:
    """A command under way. `denials` has each distinct record, with its count and its last time.

    `before` is what the sandbox had changed as it started, or the error that kept that from being known.
    """

    def __init__(self, request: Spawn, before: "WorkspaceLook | Exception | None") -> None:
        self.request, self.before = request, before
        self.output: TerminalPipe | None = None
        self.denials: dict[Record, tuple[int, float]] = {}

    def add(self, record: Record) -> None:
        if record in self.denials or len(self.denials) < MOST_DENIALS:
            self.denials[record] = (self.denials.get(record, (0, 0))[0] + 1, time.time())

    def records(self, run: str) -> tuple[Record, ...]:
        return tuple(
            record._replace(run=run, repeats=count, time=timestamp(last))
            for record, (count, last) in self.denials.items()
        )


class Supervisor:
    """Runs the host's calls in one `Supervision`, and answers each."""

    def __init__(self, host: Channel, request: Open) -> None:
        self._host, self._request, self._options = host, request, request.options
        self._calls: dict[int, RunningCall] = {}
        self._lock = threading.Lock()
        self._last_look: WorkspaceLook | None = None
        self._kills: queue.SimpleQueue[int] | None = None
        if request.grants:
            listing = load_settings(request.options.with_home_open(), os.environ, request.cwd, ask=False)
            self._options = grants.widened(request.options, request.grants, listing)
        settings = self._load()
        notes = list(settings.notes)
        if request.grants:
            grants.refuse_if_idle(request.grants, settings)
        # A call with grants has a gate, and so a journal, of its own. A snapshot covers all calls.
        if sys.platform == "linux" or not request.grants:
            settings = optional.prepare_undo(
                settings, request.snapshot, "a Sandbox", os.environ, notes.append, quiet=True
            )
        save = optional.answer_saver(request.options, os.environ, request.cwd)
        # A held change is a question only if somebody would answer it.
        on_ask = self._tell if request.has_on_ask else None
        frontend = Frontend(self._load, save, optional.export_log, on_ask=on_ask, on_denial=self._note)
        enclosure = enclose(settings, os.environ)()
        # Each call that waits for the gate holds three descriptors here. The tree keeps the caller's limit.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self.supervision = Supervision(enclosure, settings, frontend, os.environ)
        run = self.supervision.services.log.run
        notes += self.supervision.home.notes
        self._tell(Opened(request.number, self.supervision.wall.name, settings.workspace, run, tuple(notes)))

    def serve(self, parent: int) -> Exception:
        """Serves the host and the wall until the sandbox has ended. Gives what later calls are to raise."""
        done, finish = os.pipe()
        threading.Thread(target=self._serve_host, args=(finish,), daemon=True).start()
        threading.Thread(target=_watch_parent, args=(parent, finish), daemon=True).start()
        last = None
        try:
            self.supervision.start_proxy()
            while not last and (report := self.supervision.wait(done)):
                if isinstance(report, Started):
                    self._tell(report)
                elif isinstance(report, NotStarted | Exited) and (reply := self._conclude(report)):
                    if self._request.grants:
                        last = reply
                    else:
                        self._tell(reply)
        except (PinfoldError, WallError) as error:
            return error if isinstance(error, PinfoldError) else PinfoldError(str(error))
        finally:
            self.supervision.close()
            is_kept = self._request.snapshot and not self._request.grants
            if not self._request.grants:
                optional.conclude_snapshot(self.supervision.settings, is_kept, os.environ)
            optional.conclude_undo(self.supervision.settings, is_kept, self.supervision.services.log.run)
        if last:  # Only now has the last process that held the grants gone.
            self._tell(last)
        return PinfoldError("the sandbox is closed.")

    def _load(self, granted: Granted = ()) -> Settings:
        settings = load_settings(
            self._options._replace(granted=granted), os.environ, self._request.cwd, ask=False
        )
        # The exposed ports are the main sandbox's.
        return settings._replace(expose=()) if self._request.grants else settings

    def _tell(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):
            self._host.send(message)

    def _note(self, record: Record) -> None:
        with self._lock:
            for call in self._calls.values():
                # A limit is nobody's in particular, and without a gate neither is a connection.
                if record.task in ("", call.request.task):
                    call.add(record)

    def _conclude(self, report: NotStarted | Exited) -> CallReply | None:
        with self._lock:
            if (call := self._calls.pop(report.number, None)) is None:
                return None
        if call.output:
            call.output.flush()
        denials, program = call.records(self.supervision.services.log.run), call.request.arguments[0]
        if isinstance(report, Exited):
            return Ended(call.request.ending, report.status, denials, self._changes(call.before))
        failure = launch_failure(program, report, denials[-1] if denials else None)
        return failed(report.number, OSError(report.errno or errno.EIO, str(failure)))

    def _look(self) -> "WorkspaceLook | Exception | None":
        settings, log_id = self.supervision.settings, self.supervision.services.log.run
        try:
            look = self._last_look = optional.look_at_changes(
                settings, self._request.snapshot, os.environ, log_id, self._last_look
            )
            return look
        except (PinfoldError, OSError) as error:
            return error

    def _changes(self, before: "WorkspaceLook | Exception | None") -> tuple[FileChange, ...] | None:
        if not (self.supervision.settings.snapshot or self._request.snapshot):
            return None
        if isinstance(now := self._look(), Exception) or isinstance(before, Exception):
            return None
        return tuple(map(FileChange._make, now.since(before) if now else ()))

    def _serve_host(self, finish: int) -> None:
        try:
            while self._obey(*self._host.receive()):
                pass
        except EOFError:
            pass
        except Exception as error:
            self.supervision.services.fail(PinfoldError(f"the sandbox failed: {error!r}"))
        os.write(finish, b"!")

    def _serve_kills(self, numbers: queue.SimpleQueue[int]) -> None:
        try:
            from pinfold.api import killing  # It needs psutil, which most sandboxes never load.

            killing.serve(self.supervision.wall, CALL_VARIABLE, numbers)
        except Exception as error:
            self.supervision.services.fail(PinfoldError(f"a command could not be killed: {error!r}"))

    def _obey(self, message: object, streams: list[int]) -> bool:
        if isinstance(message, Spawn):
            self._spawn(message, streams)
        elif isinstance(message, SignalCall):
            self.supervision.wall.signal(message.command, message.signal_number)
        elif isinstance(message, Kill):
            if self._kills is None:
                self._kills = queue.SimpleQueue()
                threading.Thread(target=self._serve_kills, args=(self._kills,), daemon=True).start()
            self._kills.put(message.command)
        elif isinstance(message, Check):
            self._tell(self._check(message))
        elif isinstance(message, Choice):
            self.supervision.services.broker.answer(*message)
        else:
            return False
        return True

    def _spawn(self, request: Spawn, streams: list[int]) -> None:
        number, _, arguments, folder, variables, task = request
        call = RunningCall(request, self._look())
        if not os.isatty(streams[0]) and (terminals := list(filter(os.isatty, streams))):
            call.output = TerminalPipe(terminals)
        with self._lock:
            self._calls[number] = call
        try:
            marked = {**variables, CALL_VARIABLE: str(number)}
            self.supervision.spawn(number, arguments, folder, streams, "own", task, marked)
        except WallError as error:
            with self._lock:
                del self._calls[number]
            self._tell(failed(number, error))
            if self._request.grants:
                self.supervision.services.fail(PinfoldError(str(error)))
        for stream in streams:
            os.close(stream)

    def _check(self, request: Check) -> Checked | Failed:
        # The live hosts know whether a secret has been read.
        settings = self.supervision.services.settings._replace(hosts=self.supervision.services.hosts)
        try:
            return Checked(
                request.number, verdict_on(settings, request.kind, request.words, self._request.cwd)[1]
            )
        except (PinfoldError, OSError, ValueError) as error:
            return failed(request.number, error)


def _watch_parent(parent: int, finish: int) -> None:
    """A child that the host has forked can keep the channel open after the host has died."""
    while os.getppid() == parent:
        time.sleep(_HOST_CHECK_SECONDS)
    os.write(finish, b"!")


def main(descriptor: str, parent: str) -> NoReturn:
    os.set_inheritable(int(descriptor), False)
    host, problems = Channel(socket.socket(fileno=int(descriptor)), TO_SUPERVISOR, queued=True), []
    with contextlib.suppress(EOFError, ConnectionError):
        request, _ = host.receive()
        assert isinstance(request, Open)
        try:
            supervisor = Supervisor(host, request)
        except (PinfoldError, WallError, OSError) as error:
            cause: Exception = error if isinstance(error, PinfoldError) else PinfoldError(str(error))
        else:
            cause, services = supervisor.serve(int(parent)), supervisor.supervision.services
            problems = services.problems
            if services.log.failure:
                problems.append(f"the log lacks records: {services.log.path}: {services.log.failure}")
        host.send(Closed(failed(0, cause), problems))
        host.flush()
    # A thread may still wait for a name's addresses, and nothing is left to clean up.
    os._exit(0)

"""The supervisor's end of a sandbox on macOS."""

import collections
import contextlib
import errno
import os
import select
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence

from fsguard.channel import Channel
from fsguard.events import Event
from fsguard.macos.launch import folders, preflight, proxying
from fsguard.macos.launch.helper import MacHelper
from fsguard.macos.launch.libsystem import LibSystem
from fsguard.macos.messages import FROM_KEEPER, Keep, Keeping, Seen, StartKeeper, Watch, Watching
from fsguard.macos.seatbelt import profile, services
from fsguard.macos.seatbelt.denials import LogStream
from fsguard.macos.seatbelt.marks import Marks
from fsguard.macos.seatbelt.profile import Needs, ProfilePlan
from fsguard.macos.seatbelt.spelling import respell
from fsguard.macos.system import System
from fsguard.removal import remove_tree
from fsguard.rules.policy import Cover, Policy
from fsguard.wall import (
    REQUESTS,
    Asked,
    Command,
    Decided,
    Exited,
    Listeners,
    NotStarted,
    Release,
    Report,
    Signal,
    Started,
    Stopped,
    Uptake,
    WallError,
)

# `log stream` prints a heading once it listens, and its lines come a little after their denials.
_LOG_START_SECONDS, _LOG_LAG_SECONDS = 1.0, 0.15
_ADOPTING_SECONDS = 5.0
# `sandbox-exec` exits with 65 or 71, and dyld aborts. A trial then tells whether the profile is to blame.
_LAUNCH_FAILURES = (65, 71, -signal.SIGABRT)
_UNSEEN = "Endpoint Security did not show the command to the gate, so it was not started"


class SeatbeltWall:
    """The `fsguard.wall.Wall` of macOS: it compiles the profile, and talks to the keeper and the gate.

    Reports have three sources: the keeper (a command started or ended), the gate if there is one (verdicts
    and questions), and the system log (Seatbelt's own denials). `receive` merges them.
    """

    name = "seatbelt"
    shares_loopback = True
    confines_signals = True
    mounts_home = follows_covers = False
    on_temp: Callable[[int], None] | None = None
    network: Channel | None = None

    look_seconds: float | None = None

    def __init__(
        self,
        policy: Policy,
        needs: Needs,
        terminal: str | None,
        system: System,
        keeper_command: Sequence[str],
        gate: MacHelper | None,
    ) -> None:
        """`keeper_command` runs `fsguard.macos.launch.keeper.main`. The wall takes over the `gate`."""
        self._gate, self._at_launch, self._launcher = gate, policy, system.sandbox_exec
        self._is_profile_tried = False
        self._tasks: dict[int, str] = {}
        self._starting: set[int] = set()
        self._running: set[int] = set()
        self._unseen: dict[int, threading.Event] = {}
        # Each report here has a byte in the pipe, which keeps `fileno` readable.
        self._waiting: collections.deque[Report] = collections.deque()
        self._last_events: list[Event] = []
        self._token = os.urandom(16).hex()
        self.proxy_token: str | None = self._token
        with contextlib.ExitStack() as self._cleanup:
            if gate:
                self._cleanup.callback(self._close_gate, gate)
            try:
                self._prepare(needs, terminal, system)
                self._start(system, tuple(keeper_command))
            except OSError as error:
                raise WallError(f"the sandbox cannot be set up: {error}") from None
            self._cleanup = self._cleanup.pop_all()

    def fileno(self) -> int:
        return self._selector.fileno()

    def receive(self) -> Report:
        """The next report. A message that was for the wall alone gives a `Decided` without events."""
        ready = [key.fd for key, _ in self._selector.select()]
        if self._woken in ready:
            os.read(self._woken, 1)
            return self._waiting.popleft()
        # The gate first: what it refused explains how a command ends.
        for helper in filter(None, [self._gate, self._keeper]):
            if select.select([helper], [], [], 0)[0]:
                message = helper.receive()
                # A gate can still refuse a command that the keeper has started.
                is_early = isinstance(message, Started) and self._gate and helper is self._keeper
                return Decided([]) if is_early else self._digest(message)
        return Decided(self._read_log())

    def unreported(self) -> list[Event]:
        return []

    def publish(self, name: str) -> tuple[int, str]:
        path = os.path.join(os.fsdecode(self._plan.folders.published), name)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o444), path

    def listen_for_requests(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(os.path.join(self._plan.folders.published, REQUESTS))
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        return listener

    def spawn(self, command: Command, streams: Sequence[int]) -> None:
        if self._is_refused(command):
            return
        self._tasks[command.number] = command.task
        self._starting.add(command.number)
        self._running.add(command.number)
        if self._gate:
            self._unseen[command.number] = threading.Event()
        published, temp = map(os.fsdecode, (self._plan.folders.published, self._plan.folders.temp))
        variables = proxying.configure(
            command.environment, published, temp, self._plan.proxy_port, self._token
        )
        pipe = preflight.profile_pipe(self._profile, self._unseen.get(command.number))
        self._keeper.send(command._replace(environment=variables), [pipe, *streams])
        os.close(pipe)

    def signal(self, number: int, signal_number: int, group: bool = False) -> None:
        self._keeper.send(Signal(number, signal_number, group))

    def answer(self, number: int, allowed: bool) -> None:
        if self._gate:
            self._gate.send(Release(number, allowed))

    def cover(self, covers: Sequence[Cover]) -> None:
        """A profile cannot be changed, so only the files that were covered at launch are closed."""

    def update(self, policy: Policy) -> Uptake:
        """Hands a new policy to the gate, and tells whether all of it now applies.

        A profile cannot be changed once it is applied, and the gate can only narrow what it allows.
        """
        if self._gate:
            self._policy = self._plan.adapt(policy)
            if not self._gate.is_confirmed(self._policy, _ADOPTING_SECONDS):
                return "unconfirmed"
        elif profile.gate_rules(policy) != profile.gate_rules(self._at_launch):
            return "part"
        try:
            return "whole" if profile.compile_profile(policy, self._plan) == self._profile else "part"
        except WallError:
            return "part"

    def close(self) -> list[Event]:
        with self._cleanup:
            self._libsystem.end_tree(self._plan.marks)
            deadline = time.monotonic() + _LOG_LAG_SECONDS
            while self._log_is_open and (left := deadline - time.monotonic()) > 0:
                if select.select([self._log], [], [], left)[0]:
                    self._last_events += self._read_log()
        waiting = (report.events for report in self._waiting if isinstance(report, Decided))
        return [event for events in (*waiting, self._last_events) for event in events]

    def _prepare(self, needs: Needs, terminal: str | None, system: System) -> None:
        cleanup = self._cleanup
        self._libsystem = LibSystem(system.library)
        self.listeners = Listeners(proxying.listen())
        port = self.listeners.proxy[0].getsockname()[1]
        own, marks = folders.name_folders(system.temp, os.urandom(4).hex()), Marks.new()
        self._plan = ProfilePlan(
            needs, own, marks, port, os.fsencode(terminal) if terminal else None, bool(self._gate)
        ).in_workspace(self._at_launch.files.workspace)
        self._policy = self._plan.adapt(self._at_launch)
        self._profile = profile.compile_profile(self._at_launch, self._plan)
        folders.make(own)
        cleanup.callback(remove_tree, own.root)
        cleanup.callback(self._libsystem.end_tree, marks)
        proxying.publish_files(own.published, port, self._token)
        self.environment = folders.variables(own) | {"SSL_CERT_FILE": system.roots}

    def _start(self, system: System, keeper_command: tuple[str, ...]) -> None:
        """Starts the keeper (through the gate, which sees only its descendants), and tries the profile."""
        plan, policy, cleanup = self._plan, self._policy, self._cleanup
        self._keeper = MacHelper("the sandbox's keeper has died, so the command was ended", FROM_KEEPER)
        cleanup.callback(self._keeper.close)
        (lines, log), (lifeline, lifeline_end) = os.pipe(), os.pipe()
        self._log, self._log_is_open = LogStream(lines, plan.marks.tag), True
        cleanup.callback(self._log.close)
        with contextlib.ExitStack() as handed_over:
            for descriptor in (log, lifeline):
                handed_over.callback(os.close, descriptor)
            (handed_over if self._gate else cleanup).callback(os.close, lifeline_end)
            if self._gate:
                handed_over.enter_context(self._keeper.far)
                self._gate.send(
                    StartKeeper(keeper_command, dict(os.environ)), [self._keeper.far.fileno(), lifeline_end]
                )
            else:
                self._keeper.start(keeper_command, os.environ)
            keeps_port = services.keeps_bootstrap_port(policy.files.mode, plan.needs.services)
            self._keeper.send(Keep(system, plan.marks.tag, plan.folders.root, keeps_port), [log, lifeline])
            self._try(profile.compile_marks(plan.marks))
        keeping = self._keeper.expect(Keeping)
        self.threads_per_command = 0
        self.pids: tuple[int, ...] = (*filter(None, [self._gate.pid if self._gate else None]), *keeping.pids)
        if self._gate:
            self._gate.send(self._watch(keeping, system))
            self._gate.expect(Watching)
        self._woken, self._wake = os.pipe()
        for descriptor in (self._woken, self._wake):
            cleanup.callback(os.close, descriptor)
        self._selector = cleanup.enter_context(selectors.DefaultSelector())
        for source in (self._woken, *(it.fileno() for it in (self._keeper, self._log, self._gate) if it)):
            self._selector.register(source, selectors.EVENT_READ)
        select.select([self._log], [], [], _LOG_START_SECONDS)

    def _try(self, text: str) -> None:
        preflight.try_profile(self._launcher, text, self._libsystem, self._plan.marks)

    def _watch(self, keeping: Keeping, system: System) -> Watch:
        needs, temp = self._plan.needs, respell(self._plan.folders.temp)
        return Watch(
            self._policy,
            keeping,
            os.fsencode(system.sandbox_exec),
            tuple(services.open_services(needs.services)),
            temp if profile.has_own_sockets(self._policy) else b"",
            needs.question_seconds,
        )

    def _is_refused(self, command: Command) -> bool:
        """Judges the command's own program, and reports it as not started if it is missing or denied."""
        try:
            path = preflight.find_program(command)
            event = preflight.judge_program(self._policy, command, path, bool(self._gate))
        except OSError as error:
            self._report(NotStarted(command.number, error.errno or errno.EACCES, ""))
            return True
        except ValueError as error:
            self._report(NotStarted(command.number, errno.EINVAL, f"cannot start the command: {error}"))
            return True
        if event.verdict.action == "deny" or not self._gate:
            self._report(Decided([event]))
        if event.verdict.action == "deny":
            self._report(NotStarted(command.number, errno.EACCES, ""))
        return event.verdict.action == "deny"

    def _report(self, report: Report) -> None:
        self._waiting.append(report)
        os.write(self._wake, b".")

    def _digest(self, message: object) -> Report:
        """Turns a message of the keeper's or the gate's into a report for the supervisor."""
        if isinstance(message, Seen):
            if go := self._unseen.pop(message.number, None):
                go.set()
            return Decided([])
        assert isinstance(message, Decided | Asked | Started | NotStarted | Stopped | Exited)
        if isinstance(message, Decided):
            return Decided(list(map(self._with_task, message.events)))
        if isinstance(message, Asked):
            return Asked(message.number, self._with_task(message.event))
        return self._follow(message) if message.number in self._running else Decided([])

    def _follow(self, report: Started | NotStarted | Stopped | Exited) -> Report:
        """Keeps a command's reports in order: either `NotStarted`, or `Started` and later `Exited`."""
        number = report.number
        if isinstance(report, Stopped):
            return report
        if isinstance(report, Exited) and report.status in _LAUNCH_FAILURES and not self._is_profile_tried:
            self._is_profile_tried = True
            self._try(profile.compile_profile(self._at_launch, self._plan, preflight.TRIAL_PROGRAM))
        was_starting, was_unseen = number in self._starting, self._unseen.pop(number, None)
        self._starting.discard(number)
        if not isinstance(report, Started):
            self._running.remove(number)
        if not (isinstance(report, Exited) and was_starting):
            return report
        if was_unseen and report.status >= 0:
            return NotStarted(number, errno.EPERM, _UNSEEN)
        self._report(report)
        return Started(number)

    def _with_task(self, event: Event) -> Event:
        return event._replace(task=self._tasks.get(int(event.task), "")) if event.task else event

    def _read_log(self) -> list[Event]:
        events = self._log.read(self._policy)
        if events is None:
            self._log_is_open = False
            self._selector.unregister(self._log)
        # A line does not say which command it is from.
        tasks = {self._tasks[number] for number in self._running.copy()} or {*[*self._tasks.values()][-1:]}
        task = tasks.pop() if len(tasks) == 1 else ""
        return [event._replace(task=task) for event in events or ()]

    def _close_gate(self, gate: MacHelper) -> None:
        reports = (report for report in gate.close() if isinstance(report, Decided))
        self._last_events += (self._with_task(event) for report in reports for event in report.events)

"""The gate's process: it answers Endpoint Security, and lets a call wait while the supervisor asks."""

import contextlib
import errno
import itertools
import math
import os
import select
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from fsguard.channel import Broken, Channel
from fsguard.events import Event, EventKind, ProcessInfo
from fsguard.macos.endpoint_security import decoding, judging
from fsguard.macos.endpoint_security.client import EndpointSecurityClient
from fsguard.macos.endpoint_security.decoding import EventSubject, Execution, Exit, Fork
from fsguard.macos.endpoint_security.lineage import LOGGED_ARGUMENTS, Lineage, Member
from fsguard.macos.messages import COMMAND_PARAMETER, TO_GATE, Hello, Seen, StartKeeper, Watch, Watching
from fsguard.macos.seatbelt import services
from fsguard.macos.system import System
from fsguard.rules.policy import Policy
from fsguard.rules.verdict import built_in
from fsguard.spawning import start_helper
from fsguard.wall import Asked, Decided, NotStarted, Release, Started, WallError

# A question's own time-out must come before its deadline.
_SPARE_SECONDS = 5.0
# One system call can bring several events, such as a create and then an open.
_SAME_CALL_SECONDS = 1.0
_TICK_SECONDS = 0.1
# With this many reports queued the gate waits, and with it the tree, so that its memory is bounded.
_MOST_UNSENT = 10_000

_UNREADABLE = built_in("unreadable event", "its path was cut short, or it was malformed")
_TOO_LATE = built_in("missed deadline", "macOS did not wait for the answer")


class PendingEvent(NamedTuple):
    """An unanswered call. `questions` are asked in order; `allowed` is logged if the call goes on."""

    message: Any
    pid: int
    member: Member
    subject: EventSubject
    questions: Sequence[Event]
    allowed: Sequence[Event]


def _label(member: Member) -> str:
    """An event's task is its command's number. Only the supervisor knows the task itself."""
    return "" if member.command is None else str(member.command)


class EndpointSecurityGate:
    """Judges each event of the tree, and reports to the supervisor.

    Events come on the library's thread, and the supervisor's messages on the main one. One lock covers both.
    Any error in judging an event is a denial.
    """

    def __init__(self, supervisor: Channel, system: System) -> None:
        self._supervisor = supervisor
        self._started = time.time_ns()
        self._lock = threading.Lock()
        self._waiting: dict[int, PendingEvent] = {}
        self._numbers = itertools.count(1)
        self._granted: dict[tuple[int, str, str], float] = {}
        self._sequence: int | None = None
        self._reports = itertools.count(1)
        self._client = EndpointSecurityClient(system.endpoint_security, system.library, self._handle)

    def serve(self) -> None:
        while True:
            if select.select([self._supervisor], [], [], _TICK_SECONDS if self._waiting else 1)[0]:
                self._obey(*self._supervisor.receive())
            with self._lock:
                self._expire()

    def _report(self, report: object) -> None:
        """Queues a report, so that a stopped or busy supervisor does not stall the tree, up to a limit."""
        # If the supervisor is gone, `serve` sees the channel close and ends the process.
        with contextlib.suppress(OSError):
            self._supervisor.send(report)
        if next(self._reports) % _MOST_UNSENT == 0:
            self._supervisor.flush(math.inf)

    def _obey(self, order: object, descriptors: list[int]) -> None:
        if isinstance(order, StartKeeper):
            # Before subscribing: a spawn waits for the verdict on its exec, and would hold Python's lock.
            start_helper(order.arguments, order.environment, descriptors[0])
            os.close(descriptors[0])
        elif isinstance(order, Watch):
            self._watch, self._lineage = order, Lineage(order.keeper.pids[-1])
            patient, floor = (
                [decoding.AUTH_EXEC, *decoding.FILE_EVENTS],
                order.question_seconds + _SPARE_SECONDS,
            )
            with self._lock:
                self._client.subscribe(patient, decoding.OTHER_EVENTS, floor)
                self._report(Watching())
        elif isinstance(order, Policy):
            with self._lock:  # No event is then still being judged by the older one.
                self._watch = self._watch._replace(policy=order)
            if descriptors:  # See `MacHelper.is_confirmed`.
                os.write(descriptors[1], b"y")
            for descriptor in descriptors:
                os.close(descriptor)
        elif isinstance(order, Release):
            with self._lock:
                self._answer(order)

    def _handle(self, message: Any) -> None:
        with self._lock:
            try:
                self._count(message.global_seq_num)
                self._decide(message)
            except Exception as error:
                self._refuse_unread(message, error)

    def _refuse_unread(self, message: Any, error: Exception) -> None:
        if self._client.needs_answer(message):
            self._client.respond(message, False)
        is_cut = isinstance(error, decoding.UnreadableError)
        verdict = _UNREADABLE if is_cut else _UNREADABLE._replace(reason="the gate could not judge it")
        member = self._lineage.of(*decoding.actor(message))
        kind: EventKind = "exec" if message.event_type == decoding.AUTH_EXEC else "read"
        target = str(error) if is_cut else repr(error)
        operation = f"event {message.event_type}"
        self._report(Decided([Event(kind, target, operation, verdict, member.chain, _label(member))]))

    def _count(self, sequence: int) -> None:
        """Logs a gap in the events' sequence numbers, which means that macOS dropped some."""
        lost = 0 if self._sequence is None else sequence - self._sequence - 1
        self._sequence = sequence
        if lost > 0:
            self._lineage.distrust()
            reason = f"macOS dropped {lost} of them from a full queue, and refused those that were requests"
            verdict = built_in("lost events", reason)
            self._report(Decided([Event("read", "(unknown)", "dropped", verdict, ())]))

    def _decide(self, message: Any) -> None:
        pid, program = decoding.actor(message)
        subject, member = decoding.subject(self._client.library, message), self._lineage.of(pid, program)
        if isinstance(subject, Fork):
            self._lineage.fork(pid, program, subject.child)
        elif isinstance(subject, Exit):
            self._lineage.exit(pid)
        elif not self._client.needs_answer(message):
            return
        elif pid in self._watch.keeper.pids or (member.launching and not isinstance(subject, Execution)):
            self._client.respond(message, True)
        elif isinstance(subject, Execution) and member.launching and member.command is None:
            self._client.respond(message, self._launch(pid, subject))
        else:
            shown = subject.arguments[:LOGGED_ARGUMENTS] if isinstance(subject, Execution) else ()
            chain, words = (
                member.chain or (ProcessInfo(pid, os.fsdecode(program), ()),),
                map(os.fsdecode, shown),
            )
            context = (chain, _label(member), tuple(words))
            events = [
                Event(kind, os.fsdecode(target), operation, verdict, *context)
                for kind, target, operation, verdict in judging.judge(self._watch, subject, self._started)
            ]
            self._rule(PendingEvent(message, pid, member, subject, (), ()), events)

    def _launch(self, pid: int, execution: Execution) -> bool:
        """Whether the keeper's child may make this exec: it may start `sandbox-exec`, and nothing else."""
        if (execution.script or execution.image.path) != self._watch.launcher:
            return False
        prefix = COMMAND_PARAMETER.encode()
        number = next(int(word[len(prefix) :]) for word in execution.arguments if word.startswith(prefix))
        self._lineage.launch(pid, number)
        self._report(Seen(number))
        return True

    def _rule(self, call: PendingEvent, events: Sequence[Event]) -> None:
        """Refuses the call if any of its events is denied, asks if any is a question, and else allows it."""
        policy = self._watch.policy
        if denied := [it for it in events if it.verdict.action == "deny"][:1]:
            self._conclude(call, False, [it for it in denied if not services.is_routine(it)])
            return
        questions = [it for it in events if it.verdict.action == "ask" and not self._was_granted(call, it)]
        allowed = [it for it in events if it.verdict.action == "allow" and services.is_logged(it, policy)]
        if questions:
            self._client.retain(call.message)
            self._ask(call._replace(questions=questions, allowed=allowed))
        else:
            self._conclude(call, True, allowed)

    def _was_granted(self, call: PendingEvent, event: Event) -> bool:
        return self._granted.get((call.pid, event.kind, event.target), 0) > time.monotonic()

    def _ask(self, call: PendingEvent) -> None:
        self._waiting[number := next(self._numbers)] = call
        self._report(Asked(number, call.questions[0]))

    def _answer(self, answer: Release) -> None:
        self._expire()
        if (call := self._waiting.pop(answer.number, None)) is None:
            return
        question, *further = call.questions
        if answer.allowed and question.kind == "write":
            self._granted[call.pid, question.kind, question.target] = time.monotonic() + _SAME_CALL_SECONDS
        if answer.allowed and further:
            self._ask(call._replace(questions=further))
        else:
            self._conclude(call, answer.allowed, call.allowed if answer.allowed else ())
            self._client.release(call.message)

    def _expire(self) -> None:
        """Refuses the waiting calls whose deadline has passed."""
        self._granted = {key: end for key, end in self._granted.items() if end > time.monotonic()}
        for number, call in list(self._waiting.items()):
            if self._client.seconds_left(call.message) <= 0:
                del self._waiting[number]
                self._conclude(call, False, [call.questions[0]._replace(verdict=_TOO_LATE)])
                self._client.release(call.message)

    def _conclude(self, call: PendingEvent, allowed: bool, events: Sequence[Event]) -> None:
        """Reports the events, and gives the kernel its answer."""
        if events:
            self._report(Decided(list(events)))
        if isinstance(call.subject, Execution) and allowed:
            self._lineage.execute(call.pid, call.subject)
        number = call.member.command
        if isinstance(call.subject, Execution) and call.member.launching and number is not None:
            self._report(Started(number) if allowed else NotStarted(number, errno.EACCES, ""))
            # Otherwise the keeper could report the command's exit first.
            self._supervisor.flush(math.inf)
        self._client.respond(call.message, allowed)


def main(system: System, edition: str) -> None:
    """Serves the channel on standard input. It never returns, since the library may still call back."""
    supervisor = Channel(socket.socket(fileno=0), TO_GATE, queued=True)
    try:
        gate = EndpointSecurityGate(supervisor, system)
        supervisor.send(Hello(edition))
        with contextlib.suppress(EOFError):
            gate.serve()
    except Exception as error:
        supervisor.send(Broken(str(error) if isinstance(error, WallError) else f"the gate failed: {error!r}"))
    finally:
        supervisor.flush(math.inf)
        os._exit(0)

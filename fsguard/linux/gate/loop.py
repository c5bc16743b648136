"""The gate's main loop: it serves trapped calls, and passes messages between the supervisor and the reaper.

No name may change between a check and its use (TOCTOU). So all that this file does happens in one thread at
a time. With the C core that is the main thread or a receiver, whichever has the turn, and the core serves
nothing meanwhile: fastpath/c/core.h has the invariant and the lock order. Only what may block runs beside it,
on descriptors that are pinned already (waits.py), and the tracer, which touches no file (tracer.py).
"""

import contextlib
import errno
import fcntl
import functools
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fsguard.channel import Channel
from fsguard.events import Event, EventKind
from fsguard.linux.gate.call import FOREIGN, Disposition, Listener, OpenedFile, Outcome, TrappedCall
from fsguard.linux.gate.enforcer import QuestionNeededError
from fsguard.linux.gate.fastpath.receivers import Receivers
from fsguard.linux.gate.handlers import Handler
from fsguard.linux.gate.intake import TICK_SECONDS, Intake
from fsguard.linux.gate.parts import Parts
from fsguard.linux.gate.replays import Replays
from fsguard.linux.gate.resolver import identity
from fsguard.linux.gate.tracer import Errands, Tracer
from fsguard.linux.kernel.features import Features
from fsguard.linux.kernel.seccomp import CHANGING_OPEN_FLAGS, TrapRules
from fsguard.linux.messages import CloseWall, Confined
from fsguard.linux.mount_table import MountWatch
from fsguard.network import InnerSocket, Routed
from fsguard.rules.policy import Policy
from fsguard.rules.verdict import built_in
from fsguard.wall import Asked, Command, Decided, NotStarted, Release, Signal, Started

_LARGEST_BATCH = 256
# The most that oom_score_adj can be. When memory runs out, the kernel then kills in the tree, not in pinfold.
_OOM_SCORE_ADJ_MAX = b"1000"

_IN_NO_SANDBOX = "it could lead around the sandbox"
_REACHES_HOST = "a socket of this family or type, such as syslog's unix datagram one, could reach the host"
_WHY_REFUSED = {
    FOREIGN: "32-bit programs cannot run in the sandbox, so this one was killed",
    **dict.fromkeys(("clone", "unshare"), "no user namespace can be made; start Chromium with --no-sandbox"),
    **dict.fromkeys(("socket", "socketpair"), _REACHES_HOST),
    **dict.fromkeys(("setpriority", "ioprio_set"), "a group or a user has processes outside the sandbox"),
    "ioctl": "this request could type into the terminal, or change a file past the rules",
    "setsockopt": "joining a multicast group would be seen on the network",
}


class Channels(NamedTuple):
    """The gate's channels to the supervisor, the proxy and the reaper."""

    supervisor: Channel
    network: Channel
    reaper: Channel


def _kind_of(call: TrappedCall) -> EventKind:
    if call.name in ("open", "openat"):
        return "write" if call.arguments[1 + (call.name == "openat")] & CHANGING_OPEN_FLAGS else "read"
    kinds: dict[str, EventKind] = {"execve": "exec", "execveat": "exec", "connect": "socket"}
    return kinds.get(call.name, "write")


def _go_on(_: TrappedCall, __: list[int]) -> Outcome:
    return Disposition.CONTINUE


def _access_modes(streams: list[int]) -> dict[tuple[int, int], int]:
    return {identity(os.fstat(it)): fcntl.fcntl(it, fcntl.F_GETFL) & os.O_ACCMODE for it in streams}


class Gate:
    """Takes each trapped call to its handler, answers it, and reports what was decided."""

    def __init__(
        self, parts: Parts, features: Features, channels: Channels, mounts: MountWatch | None = None
    ) -> None:
        """`mounts` is for a tree that shares the host's mounts, which can change during the run."""
        self._resolver, self._enforcer, _, self._sockets, self._waits, self._chores, handlers, _ = parts
        self._vetted, self._errands = parts.vetted, Errands()
        self._chores += (self._enforcer.journal,)
        self._mounts = mounts
        self._features = features
        self._channels = channels
        self._readers: dict[int, Callable[[], None]] = {
            channels.supervisor.fileno(): self._hear_supervisor,
            channels.network.fileno(): self._hear_network,
            channels.reaper.fileno(): self._hear_reaper,
            self._errands.fileno(): self._errands.run,
        }
        if mounts:
            self._readers[mounts.fileno()] = lambda: self._adopt(self._enforcer.policy)
        self._intake = (
            Receivers(self._readers, self._serve, features, parts)
            if features.core
            else Intake(self._readers, self._serve)
        )
        self._enforcer.journal.narrowed = self._intake.forget
        self._enforcer.holding.changed, self._enforcer.holding.send = self._intake.forget, self._consult
        self._replays, self._filter = Replays(), TrapRules()
        self._tracer = Tracer(
            self._filter, self._replays, self._intake.set_traced, self._vetted, self._errands
        )
        self._vetted.fail_exit = self._tracer.fail_exit
        self._handlers: dict[str, Handler] = {
            "rt_sigaction": self._tracer.on_sigaction,
            "ptrace": self._tracer.on_ptrace,
            "flock": _go_on,
            "sched_setaffinity": _go_on,
            **handlers,
        }
        self._spawned: dict[int, tuple[str, dict[tuple[int, int], int]]] = {}
        self._starting: dict[int, bytes] = {}
        self._open = True
        self._served = 0
        self._adopt(self._enforcer.policy)

    def open(self, rules: dict[str, bytes]) -> None:
        """`rules` are those of the tree's filter, assembled."""
        self._filter.load(rules)
        if self._features.restarts != "none":
            self._tracer.start()

    def close(self) -> None:
        """For before the tree is ended and waited for, since the tracer waits too."""
        self._tracer.close()

    def serve(self) -> list[Event]:
        """Until the supervisor closes the sandbox. Raises EOFError if it, or the reaper, dies."""
        next_tick = 0.0
        while self._open:
            for descriptor in self._intake.wait(ticking=bool(self._enforcer.events) or any(self._chores)):
                self._readers.get(descriptor, functools.partial(self._retire, descriptor))()
            if time.monotonic() > next_tick:
                self._report()
                self._do_chores()
                next_tick = time.monotonic() + TICK_SECONDS
        self._do_chores()
        self._vetted.finish()
        self._enforcer.journal.finish()
        return self._enforcer.events

    def _do_chores(self) -> None:
        for chore in filter(None, self._chores):
            for call in chore.review() or ():
                self._finish(call, self._decide(call))

    def tally(self) -> str:
        return f"the C core served {self._intake.served_in_c()} calls, and Python {self._served}"

    def _serve(self, call: TrappedCall) -> None:
        self._served += 1
        if not self._tracer.note(call):
            call.listener.count_as_gap()
            return
        if self._vetted:
            self._vetted.review()
        if not self._features.killable_wait:
            for unheard in self._waits.settle(call.thread):
                self._replays.keep(unheard, 0)
        outcome = self._decide(call)
        self._intake.learn(call)
        self._finish(call, outcome)

    def _decide(self, call: TrappedCall) -> Outcome:
        """The outcome of one trapped call. A question makes it wait, and an error in pinfold is a denial."""
        # The news of a command's exec comes by way of the reaper, and the command may be quicker.
        if self._starting and call.name not in ("execve", "close", "rt_sigaction"):
            self._resolver.shielded.discard(self._starting.get(call.listener.command, b""))
        if call.name == FOREIGN:
            return self._kill_foreign(call)
        if code := self._filter.refusal(call.name, call.arguments):
            return self._refuse(call, code)
        if call.name == "execve" and not call.listener.has_executed:
            self._rank_for_oom(call)
        try:
            try:
                return self._perform(call)
            except OSError as error:
                self._enforcer.explain(call, _kind_of(call), error)
                raise
        except OSError as error:
            return -(error.errno or errno.EIO)
        except QuestionNeededError as question:
            self._channels.supervisor.send(Asked(self._waits.hold(call, question.grant), question.event))
            return Disposition.LATER
        except Exception as error:
            # The /proc files of a caller that has just been killed lack what a handler expects of them.
            if call.is_waiting():
                verdict = built_in("an error in pinfold", repr(error))
                event = Event(_kind_of(call), f"({call.name})", call.name, verdict, (), call.listener.task)
                self._enforcer.events.append(event)
            return -errno.EACCES

    def _perform(self, call: TrappedCall) -> Outcome:
        if (replayed := self._replays.claim(call)) is None:
            return self._handlers[call.name](call, call.arguments)
        if isinstance(replayed, OpenedFile) and replayed.flags & os.O_ACCMODE:
            # While only the gate had it open, the journal may have taken the tree to be done with it.
            self._enforcer.journal.own([os.fstat(replayed.descriptor).st_ino])
        return replayed

    def _refuse(self, call: TrappedCall, code: int) -> Outcome:
        """Record a call that the filter's rules refuse, whatever the policy says."""
        verdict = built_in("system calls", _WHY_REFUSED.get(call.name, _IN_NO_SANDBOX))
        chain = self._enforcer.chains.of(call.thread)
        self._enforcer.events.append(
            Event("syscall", call.name, call.name, verdict, chain, call.listener.task)
        )
        self._enforcer.urgent = True
        return -code

    def _kill_foreign(self, call: TrappedCall) -> Outcome:
        """With SIGSYS, as seccomp would. Should the program survive that, each such call still fails."""
        outcome = self._refuse(call, errno.ENOSYS)
        self._report()
        if call.is_waiting():
            with contextlib.suppress(OSError):
                os.kill(call.thread, signal.SIGSYS)
        return outcome

    def _rank_for_oom(self, call: TrappedCall) -> None:
        """The command cannot do this itself: it may open no such file. Its descendants inherit the rank."""
        with contextlib.suppress(OSError), open(b"%d/oom_score_adj" % call.thread, "wb", buffering=0) as file:
            if call.is_waiting():
                file.write(_OOM_SCORE_ADJ_MAX)
                call.listener.has_executed = True

    def _adopt(self, policy: Policy) -> None:
        policy = self._mounts.follow(policy) if self._mounts else policy
        if policy is not self._enforcer.policy:
            self._enforcer.adopt(policy)
            self._intake.forget()

    def _finish(self, call: TrappedCall, outcome: Outcome) -> None:
        if self._enforcer.urgent or len(self._enforcer.events) >= _LARGEST_BATCH:
            self._report()
        if call.leaves_draft and self._features.restarts != "none":
            call.leaves_draft = False
            self._tracer.follow(call, functools.partial(self._finish, call, outcome))
        elif (
            outcome is not Disposition.LATER
            and not call.answer(outcome)
            and not isinstance(outcome, Disposition)
        ):
            self._replays.keep(call, outcome)

    def _report(self) -> None:
        if self._enforcer.events:
            self._channels.supervisor.send(Decided(self._enforcer.events))
            self._enforcer.events, self._enforcer.urgent = [], False

    def _consult(self, message: object, descriptors: Sequence[int]) -> None:
        self._report()
        self._channels.supervisor.send(message, descriptors)

    def _retire(self, descriptor: int) -> None:
        """A listener hangs up when the last process under its filter has gone."""
        self._intake.remove(descriptor).descriptor = -1
        os.close(descriptor)

    def _hear_supervisor(self) -> None:
        message, streams = self._channels.supervisor.receive()
        if isinstance(message, Command):
            self._spawned[message.number] = (message.task, _access_modes(streams))
        if isinstance(message, Command | Signal):
            self._channels.reaper.send(message, streams)
        elif isinstance(message, Release):
            if call := self._waits.release(*message):
                self._finish(call, self._decide(call))
        elif isinstance(message, Policy):
            self._adopt(message)
            for stream in streams:
                with contextlib.suppress(BrokenPipeError):  # The supervisor has stopped waiting.
                    os.write(stream, b"y")
        elif isinstance(message, CloseWall):
            self._open = False
        elif layout := self._enforcer.hooks.take(message):
            self._enforcer.layout = layout
            self._intake.forget()
        for stream in streams:
            os.close(stream)

    def _hear_network(self) -> None:
        message, _ = self._channels.network.receive()
        if isinstance(message, Routed):
            self._finish(*self._sockets.routed(message))
        elif isinstance(message, InnerSocket):
            try:
                with socket.socket(message.family) as inner:
                    self._channels.network.send(message, [inner.fileno()])
            except OSError:
                self._channels.network.send(message)

    def _hear_reaper(self) -> None:
        message, descriptors = self._channels.reaper.receive()
        if isinstance(message, Confined):
            self._starting[message.number] = b"%d" % message.pid
            self._resolver.shielded.add(self._starting[message.number])
            task, streams = self._spawned[message.number]
            self._intake.add(Listener(descriptors[0], message.number, task, streams, self._features))
            return
        if isinstance(message, Started | NotStarted):
            self._resolver.shielded.discard(self._starting.pop(message.number, b""))
            del self._spawned[message.number]
        if not isinstance(message, Started):
            self._vetted.review()
            self._report()
        self._channels.supervisor.send(message)

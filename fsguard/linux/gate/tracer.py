"""Keeps a signal from making a trapped call fail with EINTR, on kernels that cannot do that themselves.

A trapped call sleeps until the gate has received it. If a handler without SA_RESTART runs meanwhile, the call
fails with EINTR, though outside a `mkdir` never does. So a thread of the gate traces (PTRACE_SEIZE) each
process from the moment that it installs such a handler, and its threads and children, until each one's exec.
When a signal ends a trapped call, the tracer edits the handler's signal frame so that the call is made again.
To the program, the signal came just before the call.

Tracing has one side effect, which repeats.py undoes: a signal that the process ignores wakes it all the same.

The tracer also follows a process that has a vetted file's draft open. The draft must land once its last
descriptor has gone, before the process goes on or its parent sees it exit. No trapped call shows that.
Many programs take no notice of an error from `close`, so one whose draft was refused may not exit with 0,
unless it goes on to read from a terminal: the status of an interactive shell or agent is that of its session.

The tracer decides nothing, and a call that is made again is trapped again, so the tree gains nothing by it.
A thread can have one tracer only, so this one lets go for a debugger, and comes back afterwards.
"""

import collections
import contextlib
import errno
import functools
import math
import os
import signal
import stat
import struct
import threading
import time
from collections.abc import Callable

from fsguard.linux.gate.call import NAMES, Disposition, Outcome, TrappedCall, signed
from fsguard.linux.gate.calls.vetted import VettedFiles
from fsguard.linux.gate.processes import Status, is_terminal
from fsguard.linux.gate.repeats import CALLS, Repeats, can_block
from fsguard.linux.gate.replays import Replays
from fsguard.linux.gate.returns import Returns
from fsguard.linux.kernel import ptrace
from fsguard.linux.kernel.ptrace import Interruption, Registers
from fsguard.linux.kernel.seccomp import DRAFT_SLOTS, TrapRules

_SA_RESTART, _SA_NODEFER = 0x10000000, 0x40000000
_BIRTHS = (ptrace.EVENT_FORK, ptrace.EVENT_VFORK, ptrace.EVENT_CLONE)
# The option that asks for an event is the bit of that event's number.
_EVENTS = (*_BIRTHS, ptrace.EVENT_EXEC, ptrace.EVENT_EXIT)
_OPTIONS = ptrace.O_EXITKILL | ptrace.O_TRACESYSGOOD | sum(1 << event for event in _EVENTS)
_OWN_TRACEES = os.WNOHANG | ptrace.WALL | ptrace.WNOTHREAD
# How long a debugger has to attach once it has been let, and how often the tracer tries to come back.
_DEBUGGER_SECONDS, _RETRY_SECONDS = 1.0, 0.1
# Threads that are not traced yet can start others while their process is being seized.
_MOST_PASSES = 8
# A process with a draft, or a refused one, stops twice at each system call. It must not stay that slow.
_MOST_STOPS = 40_000

_ON_DESCRIPTORS = ("write", "writev", "sendto", "sendmsg", "sendmmsg", "recvfrom", "recvmsg")
_ON_QUEUES = ("msgsnd", "msgrcv", "semop", "semtimedop")


def _really_blocks(call: TrappedCall) -> bool:
    """Whether this call waits for a peer or a person, so that a signal must be able to end it."""
    if call.outcome is not Disposition.CONTINUE:
        return call.blocks and call.outcome in (None, -ptrace.ERESTARTSYS)
    with contextlib.suppress(OSError):
        if call.name in ("open", "openat") and call.allowed:
            flags = call.arguments[1 + (call.name == "openat")]
            return not flags & os.O_NONBLOCK and stat.S_ISFIFO(os.stat(call.allowed[1]).st_mode)
    if call.name in _ON_DESCRIPTORS:
        return can_block(call.thread, signed(call.arguments[0]))
    return call.name in _ON_QUEUES


def _birth_of(thread: int) -> bytes:
    """Its start time, which tells it from a later thread with the same id. Empty once it has gone."""
    try:
        with open(b"%d/stat" % thread, "rb") as file:
            return b"".join(file.read().rpartition(b")")[2].split()[19:20])
    except OSError:
        return b""


class Errands:
    """A queue of the tracer's jobs for the gate's loop, which alone may touch files. An eventfd wakes it."""

    def __init__(self) -> None:
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        self._alarm = os.eventfd(0, os.EFD_CLOEXEC)

    def fileno(self) -> int:
        return self._alarm

    def post(self, *jobs: Callable[[], None]) -> None:
        self._jobs.extend(jobs)
        os.eventfd_write(self._alarm, 1)

    def run(self) -> None:
        os.eventfd_read(self._alarm)
        while self._jobs:
            self._jobs.popleft()()


class Tracer:
    """The gate's ptrace thread. It restarts trapped calls after a signal, and follows drafts' writers.

    The kernel takes ptrace requests only from the thread that attached, so other threads queue jobs.
    """

    def __init__(
        self,
        rules: TrapRules,
        replays: Replays,
        set_traced: Callable[[int, bool], None],
        vetted: VettedFiles,
        errands: Errands,
    ) -> None:
        self._vetted, self._errands = vetted, errands
        self._rules, self._replays, self._set_traced = rules, replays, set_traced
        # Each traced thread, with the last of its calls that Python served.
        self._traced: dict[int, list[TrappedCall]] = {}
        self._noting = threading.Lock()
        # Threads whose next stop is at the start of a handler.
        self._entering: dict[int, Interruption] = {}
        self._returns = Returns(CALLS)
        self._repeats = Repeats(self._returns)
        # Threads that have a draft, and processes whose draft was refused, with the stops that each has left.
        self._stepped: dict[int, int] = {}
        self._refused: dict[int, int] = {}
        # Threads that are in a `write` to a draft, with its descriptor and size.
        self._writing: dict[int, tuple[int, int]] = {}
        # Threads to let go at their next stop, with the debuggers' calls that wait for that.
        self._leaving: dict[int, list[TrappedCall]] = {}
        # Threads whose process is to be seized again, with their start times.
        self._later: dict[int, bytes] = {}
        self._next_retry = self._lent_until = 0.0
        self._is_closing = False
        self._jobs: collections.deque[Callable[[], None] | None] = collections.deque()
        self._thread = threading.Thread(target=self._live, daemon=True)

    def start(self) -> None:
        """SIGCHLD must be blocked in every thread."""
        self._thread.start()

    def close(self) -> None:
        """The kernel kills what is still traced."""
        self._is_closing = True
        if self._thread.is_alive():
            self._queue(None)
            self._thread.join()

    def note(self, call: TrappedCall) -> bool:
        """False if the thread has left the call, as it can before Linux 5.19.

        The tracer may then have counted that interruption against the thread's last call: see replays.py.
        """
        if (last := self._traced.get(call.thread)) is not None:
            with self._noting:
                if not (call.listener.killable_wait or call.is_waiting()):
                    return False
                last[:] = [call]
        return True

    def on_sigaction(self, call: TrappedCall, arguments: list[int]) -> Outcome:
        """Continuing is safe: a thread that rewrites the handler meanwhile only brings EINTR on itself."""
        try:
            handler, flags = struct.unpack("QQ", call.memory(arguments[1], 16))
        except OSError:
            return Disposition.CONTINUE
        # Before Linux 5.19 any handler can cost a call its answer: see replays.py.
        restarts = flags & _SA_RESTART and call.listener.killable_wait
        # A later seizure could not tell that such a handler is running: see returns.py.
        hides = flags & _SA_NODEFER and ptrace.LOSES_FIRST_ARGUMENT
        if handler <= signal.SIG_IGN or (restarts and not hides) or call.thread in self._traced:
            return Disposition.CONTINUE
        self._queue(functools.partial(self._adopt, call))
        return Disposition.LATER

    def on_ptrace(self, call: TrappedCall, _: list[int]) -> Outcome:
        """A debugger wants a thread. Whether it may have it is still the kernel's to say."""
        self._queue(functools.partial(self._lend, call))
        return Disposition.LATER

    def follow(self, call: TrappedCall, answer: Callable[[], None]) -> None:
        """Traces a caller that is left with a draft, and then has the gate's loop run `answer`."""
        self._queue(functools.partial(self._follow, call, answer))

    def fail_exit(self, process: int) -> None:
        """Has a process whose draft was refused exit with 1, where it would with 0."""
        if process in self._traced:
            self._refused[process] = _MOST_STOPS
            self._queue(functools.partial(self._step_all, process))

    def _queue(self, job: Callable[[], None] | None) -> None:
        assert self._thread.ident
        self._jobs.append(job)
        signal.pthread_kill(self._thread.ident, signal.SIGCHLD)

    # All that follows runs in the tracer's thread.

    def _live(self) -> None:
        try:
            while self._work():
                pass
        except BaseException:
            os._exit(1)  # The tree ends with the gate, and the user is told.

    def _work(self) -> bool:
        try:
            thread, status = self._next_report()
        except ChildProcessError:
            thread = 0
        if thread:
            self._on_report(thread, status)
        while self._jobs:
            if not (job := self._jobs.popleft()):
                return False
            job()
        if self._later and time.monotonic() > self._next_retry:
            self._retry()
        pause = min(self._repeats.expire(), _RETRY_SECONDS if self._later else math.inf)
        if not thread and pause < math.inf:
            signal.sigtimedwait([signal.SIGCHLD], pause)
        elif not thread:
            signal.sigwait([signal.SIGCHLD])
        return True

    def _next_report(self) -> tuple[int, int]:
        """As `waitpid`, which lets an exit be seen by the parent. So the drafts that are done land first."""
        if not self._vetted:
            self._stepped.clear()
            return os.waitpid(-1, _OWN_TRACEES)
        if not (ready := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | _OWN_TRACEES)):
            return 0, 0
        self._have_done(self._vetted.review)
        return os.waitpid(ready.si_pid, _OWN_TRACEES)

    def _have_done(self, errand: Callable[[], None]) -> None:
        done = threading.Event()
        self._errands.post(errand, done.set)
        while not done.wait(_RETRY_SECONDS) and not self._is_closing:
            pass

    def _before_exit(self, thread: int) -> None:
        if self._vetted:
            self._have_done(functools.partial(self._vetted.leave, thread))

    def _refused_process(self, thread: int) -> int:
        """The thread's process if that is a refused one, or else 0."""
        return next((it for it in list(self._refused) if os.path.exists(b"%d/task/%d" % (it, thread))), 0)

    def _on_call(self, thread: int) -> None:
        """At the entry to a system call of a followed thread, or at the exit from it."""
        process, written = self._refused_process(thread), self._writing.pop(thread, None)
        number, first, _, size = ptrace.entered(thread) or (-1, 0, 0, 0)
        if (name := NAMES.get(number)) == "exit_group":
            self._before_exit(thread)
            if self._refused_process(thread):
                ptrace.fail_exit(thread)
        elif name == "read" and process and is_terminal(thread, signed(first)):
            self._refused.pop(process, None)
        elif name == "write" and first in DRAFT_SLOTS:
            self._writing[thread] = first, size
        elif written and number < 0:
            answers: list[bool] = []
            self._have_done(lambda: answers.append(self._vetted.refuses_write(thread, *written)))
            if any(answers):
                ptrace.fail_call(thread, errno.EACCES)
        for followed, key in ((self._stepped, thread), (self._refused, process)):
            if (left := followed.pop(key, 0)) > 1:
                followed[key] = left - 1

    def _on_report(self, thread: int, status: int) -> None:
        if not os.WIFSTOPPED(status):
            self._forget(thread)
            return
        try:
            self._on_stop(thread, status >> 16, os.WSTOPSIG(status))
        except (ProcessLookupError, FileNotFoundError):
            return  # It has been killed meanwhile, which is reported next.

    def _on_stop(self, thread: int, event: int, signal_number: int) -> None:
        """Finish what the thread's last stop began, and then choose how it goes on."""
        if event == ptrace.EVENT_EXIT:
            # A traced process's pidfd is ready before its parent can reap it, which some runtimes die of.
            if self._vetted and not ptrace.is_in(thread, "exit"):  # That call ends one thread alone.
                self._before_exit(thread)
            self._forget(thread)
            ptrace.request(ptrace.DETACH, thread)
            return
        self._welcome(thread)
        if entering := self._entering.pop(thread, None):
            self._restart(thread, entering)
        if signal_number == ptrace.SYSCALL_STOP and self._repeats.advance(thread):
            if thread in self._leaving:
                ptrace.request(ptrace.INTERRUPT, thread)  # This stop has used up the last one.
            ptrace.request(ptrace.SYSCALL, thread)
            return
        if signal_number == ptrace.SYSCALL_STOP:
            self._on_call(thread)
            self._returns.on_call(thread)
        if event == ptrace.EVENT_EXEC:
            self._repeats.forget(thread)  # It may be another thread, which has taken this one's id.
        former_repeat = self._repeats.end(thread)
        if event in _BIRTHS:
            self._expect(ptrace.event_message(thread))
        elif event == ptrace.EVENT_EXEC and (former := ptrace.event_message(thread)) != thread:
            self._forget(former)
        delivered = 0 if event or signal_number == ptrace.SYSCALL_STOP else signal_number
        is_woken = delivered or (
            event == ptrace.EVENT_STOP and signal_number == signal.SIGTRAP and not entering
        )
        registers = ptrace.registers_of(thread) if is_woken else ()
        stays = thread not in self._leaving
        if is_woken and stays and self._repeats.begin(thread, registers, delivered, former_repeat):
            ptrace.request(ptrace.SYSCALL, thread)
            return
        if delivered:
            self._returns.on_signal(thread, registers, delivered)
        if delivered and (call := self._spurious_interruption(thread, registers)):
            # The thread stops again once the kernel has built the signal frame.
            self._entering[thread] = call
            ptrace.request(ptrace.INTERRUPT, thread)
            ptrace.request(ptrace.CONT, thread, delivered)
        elif not stays or (event == ptrace.EVENT_EXEC and not self._vetted and thread not in self._refused):
            # The new program may install a handler at once, and must not pass for a traced one.
            debuggers = self._leaving.pop(thread, [])
            self._forget(thread)
            try:
                ptrace.request(ptrace.DETACH, thread, delivered)
            finally:
                for debugger in debuggers:
                    debugger.answer(Disposition.CONTINUE)
        elif event == ptrace.EVENT_STOP and signal_number != signal.SIGTRAP:
            ptrace.request(ptrace.LISTEN, thread)  # A group stop, which lasts until SIGCONT.
        else:
            steps = thread in self._stepped or self._refused_process(thread) or self._returns.follows(thread)
            ptrace.request(ptrace.SYSCALL if steps else ptrace.CONT, thread, delivered)

    def _spurious_interruption(self, thread: int, registers: Registers) -> Interruption | None:
        """The call that this signal ends, if only the wait for the gate has exposed it to that."""
        call = ptrace.interruption(registers)
        if not (call and self._rules.traps(NAMES.get(call.number, ""), call.arguments)):
            return None
        served = self._served_as(thread, call)
        return None if served and _really_blocks(served) else call

    def _served_as(self, thread: int, call: Interruption) -> TrappedCall | None:
        """The thread's last call, if it had these very registers."""
        registers = (NAMES[call.number], call.arguments, call.address)
        with self._noting:
            last = list(self._traced[thread])
        return next((it for it in last if (it.name, it.arguments, it.address) == registers), None)

    def _restart(self, thread: int, call: Interruption) -> None:
        # Another thread may have unmapped the frame.
        with contextlib.suppress(OSError):
            was_handled = ptrace.restart(thread, call)
            if served := self._served_as(thread, call):
                self._replays.doubt(served, was_handled)

    def _remember(self, thread: int) -> None:
        self._traced.setdefault(thread, [])
        self._set_traced(thread, True)

    def _welcome(self, thread: int) -> None:
        """A child's first stop and its parent's report of it come in either order."""
        if thread not in self._traced:
            self._returns.on_birth(thread)
            self._remember(thread)

    def _forget(self, thread: int) -> None:
        self._set_traced(thread, False)
        self._traced.pop(thread, None)
        self._entering.pop(thread, None)
        self._repeats.forget(thread)
        for followed in (self._stepped, self._refused, self._writing):
            followed.pop(thread, None)
        for debugger in self._leaving.pop(thread, []):
            debugger.answer(Disposition.CONTINUE)

    def _expect(self, child: int) -> None:
        """A debugger may ask for a child before its first stop. Or it has come and gone already."""
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT | _OWN_TRACEES)
            self._welcome(child)

    def _adopt(self, call: TrappedCall) -> None:
        """The handler is installed only once every thread that could run it is traced."""
        birth = _birth_of(call.thread)
        if call.is_waiting():
            is_lent = time.monotonic() < self._lent_until
            threads = self._seize_process(call.thread, set(self._later) if is_lent else set())
            # A `clone` that was under way at the seizure makes an untraced thread, so look once more.
            if len(threads) > 1 or call.thread not in self._traced:
                self._try_later(call.thread, birth)
        call.answer(Disposition.CONTINUE)

    def _follow(self, call: TrappedCall, answer: Callable[[], None]) -> None:
        if call.is_waiting():
            self._seize_process(
                call.thread, set(self._later) if time.monotonic() < self._lent_until else set()
            )
            # Mostly it is the first thread that ends a process.
            with contextlib.suppress(OSError):
                self._step({call.thread, Status(call.thread).field(b"Tgid")})
        self._errands.post(answer)

    def _step_all(self, process: int) -> None:
        with contextlib.suppress(OSError):
            self._step(set(map(int, os.listdir(b"%d/task" % process))))

    def _step(self, threads: set[int]) -> None:
        for thread in threads:
            with contextlib.suppress(ProcessLookupError):
                if thread not in self._stepped:
                    ptrace.request(ptrace.INTERRUPT, thread)
                self._stepped[thread] = _MOST_STOPS

    def _seize_process(self, thread: int, spared: set[int]) -> set[int]:
        """Gives the process's threads. One that a debugger has, or that is ending, stays untraced."""
        seen: set[int] = set()
        with contextlib.suppress(OSError):
            for _ in range(_MOST_PASSES):
                if not (fresh := set(map(int, os.listdir(b"%d/task" % thread))) - seen):
                    break
                seen |= fresh
                for each in fresh - spared - self._traced.keys():
                    with contextlib.suppress(OSError):
                        ptrace.request(ptrace.SEIZE, each, _OPTIONS)
                        self._remember(each)
                        self._returns.on_seizure(each)
                        if not os.path.exists(b"%d/task/%d" % (thread, each)):
                            self._release(each)  # Its id had just become a stranger's.
        return seen

    def _release(self, thread: int) -> None:
        ptrace.request(ptrace.INTERRUPT, thread)
        self._leaving.setdefault(thread, [])

    def _lend(self, debugger: TrappedCall) -> None:
        self._lent_until = time.monotonic() + _DEBUGGER_SECONDS
        is_own = signed(debugger.arguments[0]) == ptrace.TRACEME
        thread = debugger.thread if is_own else self._known_inside_as(signed(debugger.arguments[1]))
        try:
            self._release(thread)
        except ProcessLookupError:
            debugger.answer(Disposition.CONTINUE)
            return
        self._try_later(thread, _birth_of(thread))
        if is_own:
            # It can stop only by leaving the call, which it makes again once it is free.
            debugger.answer(-ptrace.ERESTARTNOINTR)
        else:
            self._leaving[thread].append(debugger)

    def _known_inside_as(self, inner: int) -> int:
        """The traced thread that has this id in the tree's PID namespace, or 0."""
        for thread in reversed(self._traced):
            with contextlib.suppress(OSError, ValueError):
                if Status(thread).field(b"NSpid") == inner:
                    return thread
        return 0

    def _try_later(self, thread: int, birth: bytes) -> None:
        if not self._later:
            self._next_retry = time.monotonic() + _RETRY_SECONDS
        self._later[thread] = birth

    def _retry(self) -> None:
        self._next_retry = time.monotonic() + _RETRY_SECONDS
        for thread, birth in list(self._later.items()):
            if not birth or _birth_of(thread) != birth:
                del self._later[thread]
            elif time.monotonic() < self._lent_until:
                continue
            elif thread in self._leaving:
                # It does not stop, so the debugger gets the kernel's refusal rather than waiting for ever.
                while self._leaving[thread]:
                    self._leaving[thread].pop().answer(Disposition.CONTINUE)
            elif self._seize_process(thread, set()) <= self._traced.keys():
                del self._later[thread]

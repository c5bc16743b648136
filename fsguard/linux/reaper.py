"""The root of the tree: it starts commands, confines them, and reaps their descendants.

As the first process of a PID namespace, it takes all the others with it when it ends, for whatever reason.
"""

import contextlib
import errno
import fcntl
import os
import resource
import select
import signal
import termios
from collections.abc import Sequence
from typing import NoReturn, Protocol

from fsguard import starting
from fsguard.channel import Channel
from fsguard.linux.kernel import landlock, libc, seccomp
from fsguard.linux.kernel.features import Features
from fsguard.linux.layout import Layout
from fsguard.linux.messages import Confined
from fsguard.wall import Command, Exited, NotStarted, Signal, Started, Stopped

_LISTENER_TAKEN = (
    "this process tree has a seccomp listener already, and can have only one. Inside another sandbox, run "
    'pinfold outside it. On WSL2, set `networkingMode=nat` in .wslconfig in place of "mirrored".'
)


class Duty(Protocol):
    """Further work of the reaper's, for which the gate asks on a channel of its own."""

    def fileno(self) -> int:
        """Readable when there is some."""

    def serve(self) -> None: ...

    def close(self) -> None: ...


class Reaper:
    """Forks each command that the gate passes on, and reports its start, stops and end."""

    def __init__(self, gate: Channel, layout: Layout, features: Features, code: bytes) -> None:
        """`code` is the commands' seccomp filter."""
        self._gate = gate
        self._layout = layout
        self._features = features
        self._filter = code
        self._numbers: dict[int, int] = {}
        # The read end of a pipe that each new command holds until its exec, with the command's number.
        self._starting: dict[int, int] = {}
        self._poller = select.poll()
        self._duty: Duty | None = None

    def serve(self, duty: Duty | None) -> None:
        """Every other signal stays blocked, so that none can end this process, or the tree with it."""
        self._duty = duty
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        self._poller.register(woken, select.POLLIN)
        self._poller.register(self._gate, select.POLLIN)
        if duty:
            self._poller.register(duty, select.POLLIN)
        while True:
            for descriptor, _ in self._poller.poll():
                if descriptor == woken:
                    os.read(woken, 4096)
                    self._reap()
                elif descriptor in self._starting:
                    self._learn_start(descriptor)
                elif descriptor == self._gate.fileno():
                    self._obey(*self._gate.receive())
                elif duty and descriptor == duty.fileno():
                    duty.serve()

    def _obey(self, message: object, streams: list[int]) -> None:
        if isinstance(message, Command):
            self._spawn(message, streams)
        elif isinstance(message, Signal):
            for pid in (pid for pid, number in self._numbers.items() if number == message.number):
                _forward(pid, message)

    def _spawn(self, command: Command, streams: Sequence[int]) -> None:
        """Forks a command, and watches the pipe on which it would report a failure to start."""
        # This process leads the session, since the kernel does not stop a process group that has no parent
        # in its session. Inside the namespace the caller's session has the id 0.
        if command.session != "shared" and os.getsid(0) != os.getpid():
            os.setsid()
        if command.session == "terminal":
            fcntl.ioctl(streams[3], termios.TIOCSCTTY, 0)
        with contextlib.ExitStack() as closing, contextlib.ExitStack() as on_failure:
            for stream in streams:
                closing.callback(os.close, stream)
            try:
                failures, failure = os.pipe()
                closing.callback(os.close, failure)
                on_failure.callback(os.close, failures)
                pid = os.fork()
            except OSError as error:
                # Out of processes or descriptors. The commands that are running must not end for that.
                cause = f"cannot start the command: {error.strerror}"
                self._gate.send(NotStarted(command.number, error.errno or errno.EIO, cause))
                self._gate.send(Exited(command.number, 125))
                return
            if pid == 0:
                self._become(command, streams, failure)
            on_failure.pop_all()
        self._numbers[pid] = self._starting[failures] = command.number
        self._poller.register(failures, select.POLLIN)

    def _become(self, command: Command, streams: Sequence[int], failure: int) -> NoReturn:
        """In the forked child: confine it and exec. On an error, write its errno and cause to `failure`."""
        step = "cannot enter the folder " + command.folder
        try:
            libc.drop_capabilities()
            os.chdir(command.folder)
            step = "cannot confine the command"
            self._confine(command, streams)
            for kind, most in command.rlimits:
                resource.setrlimit(kind, (most, most))
            step = ""
            _execute(command)
        except OSError as error:
            cause = _LISTENER_TAKEN if error.errno == errno.EBUSY else f"{step}: {error.strerror}"
            os.write(failure, b"%d %s" % (error.errno or 0, os.fsencode(cause if step else "")))
        except ValueError as error:
            os.write(failure, b"%d %s" % (errno.EINVAL, os.fsencode(f"cannot start the command: {error}")))
        finally:
            os._exit(125)

    def _confine(self, command: Command, streams: Sequence[int]) -> None:
        starting.take_streams(command.session, streams)
        landlock.restrict(self._layout, self._features, streams)
        listener = seccomp.install(self._filter, self._features)
        self._gate.send(Confined(command.number, os.getpid()), [listener])
        os.close(listener)
        # Once it is dumpable, it must hold nothing by which to give orders or to enter the host's view.
        self._gate.close()
        if self._duty:
            self._duty.close()
        # Until the exec this process holds pinfold's memory. The gate must be able to read it, and must
        # first know not to open it for others: a trapped call returns only once the gate has the message.
        with contextlib.suppress(OSError):
            os.close(seccomp.DRAFT_SLOTS[0])
        libc.prctl(libc.PR_SET_DUMPABLE, 1)
        starting.reset_signals()

    def _learn_start(self, failures: int) -> None:
        number = self._starting.pop(failures)
        code, _, cause = os.read(failures, select.PIPE_BUF).partition(b" ")
        self._poller.unregister(failures)
        os.close(failures)
        self._gate.send(NotStarted(number, int(code), os.fsdecode(cause)) if code else Started(number))

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if waited[0] in self._numbers:
                    self._report(*waited)

    def _report(self, pid: int, status: int) -> None:
        if os.WIFSTOPPED(status):
            self._gate.send(Stopped(self._numbers[pid]))
            return
        number = self._numbers.pop(pid)
        for failures in [end for end, owner in self._starting.items() if owner == number]:
            self._learn_start(failures)
        self._gate.send(Exited(number, os.waitstatus_to_exitcode(status)))


def _forward(pid: int, request: Signal) -> None:
    """Pass a signal from the supervisor on to a command, unless that has had it already."""
    group = os.getpgid(pid)
    # A signal to the whole process group, as the terminal sends, is pending here too. The command has had
    # it then, and a second SIGINT means "quit now" to many programs.
    sent_to_group = signal.sigtimedwait([request.signal_number], 0) is not None
    if sent_to_group and group == os.getpgrp():
        return
    if request.group and group != os.getpgrp():
        os.killpg(group, request.signal_number)
    else:
        os.kill(pid, request.signal_number)


def _execute(command: Command) -> NoReturn:
    """As execvp(3): a program that is found and refused outweighs folders where it is missing."""
    program = command.arguments[0]
    folders = [""] if "/" in program else command.environment.get("PATH", os.defpath).split(":")
    for path in (os.path.join(folder, program) for folder in folders if program):
        if "/" not in program and not os.path.isfile(path):
            continue  # An exec would be a trapped call.
        try:
            os.execve(path, command.arguments, command.environment)
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                os.execve("/bin/sh", ["sh", path, *command.arguments[1:]], command.environment)
            raise
    raise OSError(errno.ENOENT, "")

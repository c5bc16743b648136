"""Makes the sandboxed command behave as the shell's own job: streams, signals, Ctrl-Z and exit status."""

import contextlib
import errno
import fcntl
import os
import select
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fsguard.wall import Exited, NotStarted, SessionKind, Started, Stopped
from pinfold.errors import EXIT_MISSING, EXIT_REFUSED, PinfoldError

if TYPE_CHECKING:
    from pinfold.log.record import Record
    from pinfold.run.supervision import Supervision
    from pinfold.run.terminal.private import PrivateTerminal

_NUMBER = 1
_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
_FORWARDED = (
    *_FROM_KEYS,
    *(signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
    *(signal.SIGWINCH, signal.SIGCONT),
)


def private_terminal() -> "PrivateTerminal | None":
    """One for the command, if it would otherwise get the user's, which tells its holder the clipboard.

    That is the controlling terminal or, where there is none, as under `su -c`, one that a stream inherits.
    """
    try:
        # Opened afresh, so that O_NONBLOCK does not reach the description that the shell shares with us.
        outer = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
    except OSError:
        streams = [it for it in range(3) if os.isatty(it) and fcntl.fcntl(it, fcntl.F_GETFL) & os.O_RDWR]
        if not streams:
            return None
        outer = os.dup(streams[0])
    from pinfold.run.terminal.private import PrivateTerminal

    return PrivateTerminal(outer)


def terminal_name(private: "PrivateTerminal | None") -> str | None:
    for stream in [private.slave] if private else range(3):
        with contextlib.suppress(OSError):
            return os.ttyname(stream)
    return None


class Job:
    """Runs the one command of `pinfold run`, and passes signals and stops between it and the shell."""

    def __init__(self, supervision: "Supervision", private: "PrivateTerminal | None") -> None:
        self._supervision = supervision
        self._private = private
        self._has_started = False

    def run(self, arguments: Sequence[str]) -> int:
        """Starts the command, passes signals and stops on until it ends, and gives a shell's exit status."""
        signals = self._catch_signals()
        self._start(arguments)
        while True:
            report = self._supervision.wait(signals)
            if isinstance(report, Exited):
                return report.status if report.status >= 0 else 128 - report.status
            if isinstance(report, NotStarted):
                raise launch_failure(arguments[0], report, self._supervision.services.last_denial)
            if isinstance(report, Started):
                self._has_started = True
                if self._private:
                    self._private.follow(self._supervision.wall.pids[-1])
                self._supervision.start_proxy()  # Now, so that its loading does not slow the launch.
            elif isinstance(report, Stopped):
                self._stop_too()
                # The Ctrl-Z that stopped the command may not have been read yet, and is spent now.
                is_pending = select.select([signals], [], [], 0)[0]
                for number in os.read(signals, 256) if is_pending else b"":
                    if number != signal.SIGTSTP:
                        self._forward(number)
            elif report is None:
                for number in os.read(signals, 256):
                    self._forward(number)

    def _catch_signals(self) -> int:
        received, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in _FORWARDED:
            # Under nohup, the command inherits the ignoring.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        return received

    def _start(self, arguments: Sequence[str]) -> None:
        streams = [0, 1, 2]
        kind: SessionKind = "shared" if self._supervision.wall.confines_signals else "own"
        if self._private:
            streams = [self._private.slave if it in self._private.replaces else it for it in streams]
            streams, kind = [*streams, self._private.slave], "terminal"
            self._private.start(self._supervision.services.broker, lambda: self._supervision.paste(arguments))
        self._supervision.spawn(_NUMBER, arguments, os.getcwd(), streams, kind)
        # The other end of a pipe must see it close when the command closes it.
        null = os.open(os.devnull, os.O_RDWR)
        for stream in (it for it in (0, 1) if streams[it] == it):
            os.dup2(null, stream)
        os.close(null)

    def _forward(self, number: int) -> None:
        if self._private and number == signal.SIGWINCH:
            self._private.resize()
        elif self._private and self._has_started and number in _FROM_KEYS:
            self._private.forward(number)
        else:
            if self._private and number == signal.SIGCONT:
                self._private.resume()
            self._supervision.wall.signal(_NUMBER, number, group=number in (*_FROM_KEYS, signal.SIGCONT))

    def _stop_too(self) -> None:
        """The shell watches this process and its group, not the command."""
        if not (self._private and self._private.is_controlling):
            return
        self._private.suspend()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.killpg(0, signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        # The kernel does not stop a group that no shell could continue, and then no SIGCONT comes.
        self._forward(signal.SIGCONT)


def launch_failure(program: str, report: NotStarted, denial: "Record | None") -> PinfoldError:
    if report.cause:
        return PinfoldError(report.cause)
    if report.errno == errno.EACCES and denial:
        reason = f": {denial.reason}" if denial.reason else ""
        answer = f" (answer: {denial.answer.choice})" if denial.answer else ""
        return PinfoldError(
            f"{program} is refused by the rule `{denial.rule}` ({denial.source}){answer}{reason}",
            EXIT_REFUSED,
        )
    if report.errno == errno.ENOENT:
        return PinfoldError(f"{program}: not found in the sandbox. Check its name and PATH.", EXIT_MISSING)
    return PinfoldError(f"{program}: {os.strerror(report.errno)}", EXIT_REFUSED)

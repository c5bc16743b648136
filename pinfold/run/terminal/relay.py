"""Moves bytes between the user's terminal and the child's, and puts questions between them.

The user's terminal is left as it is, since a pager or a parent program may be using it, and it keeps each
line until the child waits for one. So what is typed ahead is there for the shell afterwards. It is made raw
when the child asks for single keys or a password. With both stdin and stdout on the terminal, the run is
*interactive*: after any change of modes it stays raw, and the inner terminal does all the editing.
"""

import contextlib
import os
import select
import stat
import sys
import termios
import time
from collections.abc import Callable

from pinfold.run.approval.broker import Broker, Question
from pinfold.run.terminal import modes
from pinfold.run.terminal.clipboard import ClipboardFilter
from pinfold.run.terminal.dialog import QuestionDialog, fit
from pinfold.run.terminal.keys import is_paste
from pinfold.run.terminal.screen import Screen

CHUNK = 65536
MOST_READS = 256
POLL_SECONDS = 0.1
REDRAW_SECONDS = 0.15


def is_pipe(descriptor: int) -> bool:
    try:
        mode = os.fstat(descriptor).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


class TerminalRelay:
    """Relays bytes between the user's terminal and the command's, and shows questions between them.

    Call `prepare`, select(2) on what it gives, then `transfer`. One thread at a time may use it. OSError or
    termios.error means that the terminal has gone.
    """

    def __init__(self, outer: modes.OuterTerminal, master: int, replaces: tuple[int, ...], broker: Broker):
        self.on_paste: Callable[[], bytes] = bytes
        self.is_awaited: Callable[[], bool] = bool
        self._outer = outer
        self._master = master
        self._broker = broker
        self._has_stdin = 0 in replaces
        self._interactive = 0 in replaces and 1 in replaces
        # What goes down a pipe may reach the terminal behind our back, and draw over a question.
        self._can_ask = outer.is_controlling and not (is_pipe(1) or is_pipe(2))
        self._first_modes, self._stays_raw = termios.tcgetattr(master), False
        self._kept_bytes, self._kept_until = 0, 0.0
        self._screen, self._clipboard = Screen(), ClipboardFilter()
        self._dialog: QuestionDialog | None = None
        self._noticed: set[str] = set()
        self._to_outer = b""
        self._to_child = b""
        self._echo = b""
        self._at_prompt = False
        self._child_is_open = True
        self._size = (0, 0)
        self._shrunk_until = 0.0

    def prepare(self) -> tuple[list[int], list[int], float | None]:
        """Bring modes and questions up to date, and say what to wait for."""
        foreground = self._outer.is_foreground()
        self._update_question(foreground)
        self._update_modes(foreground)
        self._update_size()
        readers, writers = [], []
        if self._to_outer:
            writers.append(self._outer.descriptor)
        elif self._child_is_open and not self._dialog:
            readers.append(self._master)
        if self._to_child:
            writers.append(self._master)
        if self._wants_input():
            readers.append(self._outer.descriptor)
        # Nothing signals `fg` on a running job, or another program's change of modes.
        settled = self._stays_raw and foreground and not self._shrunk_until
        return readers, writers, None if settled else POLL_SECONDS

    def transfer(self, readable: list[int]) -> tuple[str, str] | None:
        """Return a question's id and the choice, if the keys made one."""
        answer = None
        if self._outer.descriptor in readable and self._wants_input():
            if self._outer.is_raw:
                answer = self._read_keys()
            else:
                self._read_lines()
        if self._master in readable and not self._dialog:
            self._read_child()
            # Echo must be off before a password prompt shows.
            self._update_modes(self._outer.is_foreground())
        self._write_outer()
        if self._to_child:
            try:
                self._to_child = self._to_child[os.write(self._master, self._to_child) :]
            except BlockingIOError:
                pass
            except OSError:
                self._to_child = b""
        return answer

    def release(self) -> None:
        """Show what the child has written, and hand the terminal back."""
        with contextlib.suppress(OSError, termios.error):
            self._close_dialog()
            for _ in range(MOST_READS):  # A child that still writes must not keep us for ever.
                if not self._read_child():
                    break
            while self._to_outer:
                select.select([], [self._outer.descriptor], [])
                self._write_outer()
        self._outer.restore()

    def _wants_input(self) -> bool:
        if not self._outer.is_foreground() or (self._to_child and not self._dialog):
            return False
        if self._outer.is_raw:
            return True
        may_read = sys.platform == "linux" or self._has_stdin or self._at_prompt
        return may_read and time.monotonic() >= self._kept_until and modes.edits_lines(self._outer.descriptor)

    def _update_modes(self, foreground: bool) -> None:
        self._stays_raw |= self._interactive and termios.tcgetattr(self._master) != self._first_modes
        if foreground and (self._stays_raw or self._dialog or not modes.edits_lines(self._master)):
            self._outer.make_raw(keep_output=not self._interactive)
        elif self._outer.is_raw:
            self._outer.restore()

    def _update_size(self) -> None:
        size = termios.tcgetwinsize(self._outer.descriptor)
        if size != self._size or 0 < self._shrunk_until < time.monotonic():
            self._size, self._shrunk_until = size, 0.0
            modes.copy_size(self._outer.descriptor, self._master)
            self._draw()

    def _update_question(self, foreground: bool) -> None:
        waiting = self._broker.waiting()
        if self._dialog and not (foreground and self._dialog.question in waiting):
            self._close_dialog()
        if self._dialog or not waiting:
            return
        is_ours = self._stays_raw or self._outer.is_raw or modes.edits_lines(self._outer.descriptor)
        if foreground and is_ours and self._can_ask:
            self._drop_typed_ahead()
            self._dialog = QuestionDialog(waiting[0])
            self._to_outer += self._screen.borrow()
            self._draw()
        else:
            self._give_notice(waiting, in_words=is_ours)

    def _drop_typed_ahead(self) -> None:
        """By reading it, so that the start of an answer with the clipboard does not go unseen."""
        self._outer.make_raw(keep_output=not self._interactive)
        with contextlib.suppress(OSError):
            while keys := os.read(self._outer.descriptor, 4096):
                self._clipboard.passed(keys)

    def _give_notice(self, waiting: list[Question], in_words: bool) -> None:
        for question in waiting:
            if question.id not in self._noticed:
                words = f"\r\npinfold: {fit(question.text, 300)}\r\n  To answer, run `pinfold approve`.\r\n"
                self._to_outer += words.encode() if in_words else b"\a"
        self._noticed = {question.id for question in waiting}

    def _draw(self) -> None:
        if self._dialog:
            rows, columns = self._size
            self._to_outer += self._dialog.draw(rows or 24, max(columns or 80, 2))

    def _close_dialog(self) -> None:
        if not self._dialog:
            return
        self._dialog = None
        self._to_outer += self._screen.give_back()
        if self._screen.is_alternate:
            # Many programs ignore a SIGWINCH that leaves the size as it was, so change it for a moment.
            rows, columns = self._size
            termios.tcsetwinsize(self._master, (rows, max(columns - 1, 1)))
            self._shrunk_until = time.monotonic() + REDRAW_SECONDS

    def _read_lines(self) -> None:
        """Enter on an empty line passes them too, for a program that only looks for input now and then."""
        before, self._kept_bytes = self._kept_bytes, modes.waiting_bytes(self._outer.descriptor)
        if not ((self._has_stdin and self._kept_bytes == before + 1) or self.is_awaited()):
            self._kept_until = time.monotonic() + POLL_SECONDS
            return
        self._kept_bytes = 0
        for _ in range(MOST_READS):
            if not select.select([self._outer.descriptor], [], [], 0)[0]:
                break
            self._read_keys()

    def _read_keys(self) -> tuple[str, str] | None:
        try:
            sent = os.read(self._outer.descriptor, 4096)
        except OSError:  # Another reader was quicker, or we have just lost the foreground.
            return None
        if not (keys := self._clipboard.passed(sent)) and sent:
            return None
        if self._dialog:
            identifier, choice = self._dialog.question.id, self._dialog.press(keys)
            self._draw()
            return (identifier, choice) if choice else None
        if self._outer.is_raw:
            self._to_child += (is_paste(keys) and self.on_paste()) or keys
        else:
            # The outer terminal has edited and echoed this line. It ends early where Ctrl-D was pressed.
            end_of_file = termios.tcgetattr(self._master)[modes.CHARACTERS][termios.VEOF]
            self._to_child += keys if keys.endswith(b"\n") else keys + end_of_file
            self._echo += keys.replace(b"\n", b"\r\n")
        return None

    def _read_child(self) -> bool:
        try:
            output = os.read(self._master, CHUNK)
        except BlockingIOError:
            return False
        except OSError:
            output = b""
        if not output:
            self._child_is_open = False  # macOS revokes a terminal when its session's leader ends.
            return False
        self._at_prompt = not output.endswith(b"\n")
        if self._echo.startswith(output):
            output, self._echo = b"", self._echo.removeprefix(output)
        else:
            output, self._echo = output.removeprefix(self._echo), b""
        self._screen.watch(output)
        self._to_outer += output
        return True

    def _write_outer(self) -> None:
        if self._to_outer:
            # A terminal that is not raw puts the carriage returns back.
            newline = b"\n" if modes.adds_returns(self._outer.descriptor) else b"\r\n"
            output = self._to_outer.replace(b"\r\n", newline)
            with contextlib.suppress(BlockingIOError):
                self._to_outer = output[os.write(self._outer.descriptor, output) :].replace(newline, b"\r\n")

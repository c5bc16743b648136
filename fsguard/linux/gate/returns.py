"""Tells which call a traced thread has just returned from. Only arm64 makes that hard.

There the result replaces the first argument, and the kernel's copy (`orig_x0`) is of the last call that was
entered. That is another call if a handler has run since and `rt_sigreturn` has come back, or if the tracer
has repeated it. The registers show neither. So each such position is marked, and the thread is followed from
call to call until it has left the position behind. A mark that stays costs a repeat, and makes no wrong one.
"""

import contextlib
import os
from collections.abc import Container

from fsguard.linux.gate.call import NAMES
from fsguard.linux.gate.processes import Status
from fsguard.linux.kernel import ptrace
from fsguard.linux.kernel.ptrace import CodePosition, Registers, Return

# A handler that leaves by `longjmp` never comes back, and its thread must not stay slow.
_MOST_STOPS = 400


class _Marks:
    """One thread's marked positions."""

    def __init__(self) -> None:
        # Each with the call's first argument, or with None where a handler has run.
        self.firsts: dict[CodePosition, int | None] = {}
        # Those that the thread is followed for, and for how many more stops.
        self.awaited: set[CodePosition] = set()
        self.stops = 0
        # Where its last call ended, unless a handler has begun since.
        self.standing: CodePosition | None = None


class Returns:
    """Recovers the arguments of the call that a traced thread has just returned from.

    For the tracer's thread, and for stopped threads. `names` are the calls that will be asked about.
    """

    def __init__(self, names: Container[str]) -> None:
        self._names = names
        self._marks: dict[int, _Marks] = {}
        # For threads that may have been seized in a handler: the caught signals that were blocked then.
        self._blocked: dict[int, int] = {}

    def confirm(self, thread: int, guess: Return) -> Return | None:
        """The call with its true arguments, for a thread that is to repeat it. None if there is any doubt."""
        if not ptrace.LOSES_FIRST_ARGUMENT:
            return guess
        position = ptrace.position_of(guess.registers)
        if ptrace.position_after_call(thread, guess.registers) != position:
            return None
        if (blocked := self._blocked.get(thread)) and blocked & ~Status(thread).field(b"SigBlk", 16):
            del self._blocked[thread]
            self._mark(thread, position, None).standing = position
        firsts = self._marks[thread].firsts if thread in self._marks else {}
        if (first := firsts[position] if position in firsts else ptrace.original_x0(thread)) is None:
            return None
        self._mark(thread, position, first).standing = position
        return guess._replace(arguments=[first, *guess.arguments[1:]])

    def follows(self, thread: int) -> bool:
        """Whether the thread must go on with PTRACE_SYSCALL."""
        return thread in self._marks and bool(self._marks[thread].awaited)

    def on_signal(self, thread: int, registers: Registers, signal_number: int) -> None:
        """Before a signal is delivered."""
        if ptrace.LOSES_FIRST_ARGUMENT and NAMES.get(ptrace.returned(registers).number, "") in self._names:
            position = ptrace.position_after_call(thread, registers)
            if position and Status(thread).field(b"SigCgt", 16) >> signal_number - 1 & 1:
                self._mark(thread, position, None).standing = None

    def on_call(self, thread: int) -> None:
        """At the entry to a call of the program's own, or at the exit from any."""
        if not self.follows(thread):
            return
        marks, position = self._marks[thread], ptrace.position_of(ptrace.registers_of(thread))
        if ptrace.entered(thread):
            for left in {position, marks.standing or position}:
                marks.firsts.pop(left, None)
                marks.awaited.discard(left)
        marks.standing, marks.stops = position, marks.stops - 1
        if not marks.stops:
            marks.awaited.clear()
        if not marks.firsts:
            del self._marks[thread]

    def on_seizure(self, thread: int) -> None:
        """A handler may be running unseen. Without SA_NODEFER, its signal is blocked until it returns."""
        if ptrace.LOSES_FIRST_ARGUMENT:
            status = Status(thread)
            self._blocked[thread] = status.field(b"SigBlk", 16) & status.field(b"SigCgt", 16)

    def on_birth(self, child: int) -> None:
        """A child that a handler has forked returns from it too. Which thread forked is not known yet."""
        if not self._marks:
            return
        with contextlib.suppress(OSError):
            for thread in map(int, os.listdir(b"%d/task" % Status(child).field(b"PPid"))):
                for position in self._marks[thread].firsts if thread in self._marks else ():
                    self._mark(child, position, None)

    def forget(self, thread: int) -> None:
        self._marks.pop(thread, None)
        self._blocked.pop(thread, None)

    def _mark(self, thread: int, position: CodePosition, first: int | None) -> _Marks:
        marks = self._marks.setdefault(thread, _Marks())
        marks.firsts[position], marks.stops = first, _MOST_STOPS
        marks.awaited.add(position)
        return marks

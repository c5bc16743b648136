"""Results that did not reach their caller, kept until it asks again.

Before Linux 5.19 a signal can take a thread out of a call that the gate has begun, and the kernel then
makes the call again. Performing it twice would turn a `mkdir` that worked into EEXIST.

Mostly the gate's answer fails then. But one that is sent just as the thread leaves is accepted, and dropped.
The tracer sees that as an interrupted call with the same registers. So it sees a new call that the program
made just like the last, and that was withdrawn before the gate received it. The kernel numbers the calls, and
only that second case leaves a gap in the numbers.

A failure changed nothing, and could be worked out again. But if that takes longer than a timer's period, the
call would never end. So it is kept too, for the thread's next call alone.
"""

import collections
import errno
import os

from fsguard.linux.gate.call import PAGE, OpenedFile, TrappedCall

_MOST_KEPT = 64
_Key = tuple[int, str, tuple[int, ...]]


def _key(call: TrappedCall) -> _Key:
    return call.thread, call.name, tuple(call.arguments)


def _is_failure(outcome: int | OpenedFile) -> bool:
    return isinstance(outcome, int) and outcome < 0


def _discard(outcome: int | OpenedFile) -> None:
    if isinstance(outcome, OpenedFile):
        os.close(outcome.descriptor)


def _meant(address: int, data: bytes) -> bytes:
    """A string is copied up to the end of its page, and what follows its NUL is no part of the call."""
    return data if (address + len(data)) % PAGE else data.partition(b"\0")[0]


class Replays:
    """Stores results that a signal kept from their callers, so that no restarted call is performed twice.

    Each is under its thread and that call's registers.
    """

    def __init__(self) -> None:
        self._kept: dict[_Key, tuple[TrappedCall, int | OpenedFile]] = {}
        self._doubted: collections.deque[TrappedCall] = collections.deque(maxlen=_MOST_KEPT)

    def keep(self, call: TrappedCall, outcome: int | OpenedFile) -> None:
        # ESRCH says only that the thread had left the call. One that has gone will not ask again.
        is_needless = outcome == -errno.ESRCH or (call.was_answered and _is_failure(outcome))
        if is_needless or not os.path.exists(b"%d/cwd" % call.thread):
            _discard(outcome)
            return
        if len(self._kept) >= _MOST_KEPT:
            _discard(self._kept.pop(next(iter(self._kept)))[1])
        self._kept[_key(call)] = (call, outcome)

    def doubt(self, call: TrappedCall, was_handled: bool) -> None:
        """For the tracer's thread: a signal has ended this call or a repeat of it.

        A signal that runs no handler may share one interruption with others, so it counts only alone.
        """
        if not call.listener.killable_wait:
            call.interruptions += was_handled
            self._doubted.append(call)

    def claim(self, call: TrappedCall) -> int | OpenedFile | None:
        """The result of this very call, with the same registers and the same paths, if it was performed."""
        while self._doubted:
            # The caller installs a descriptor itself, so the gate knows whether that has arrived.
            if (doubted := self._doubted.popleft()).was_answered and isinstance(doubted.outcome, int):
                self.keep(doubted, doubted.outcome)
        for key, (_, outcome) in list(self._kept.items()):
            if key[0] == call.thread and key != _key(call) and _is_failure(outcome):
                del self._kept[key]
        if not self._kept or _key(call) not in self._kept:
            return None
        earlier, outcome = self._kept[_key(call)]
        was_lost = not earlier.was_answered or max(earlier.interruptions, 1) > call.gaps - earlier.gaps
        is_repeat = was_lost and all(
            _meant(address, call.memory(address, size)) == _meant(address, data)
            for (address, size), data in earlier.copies.items()
        )
        del self._kept[_key(call)]
        if is_repeat:
            return outcome
        _discard(outcome)
        return None

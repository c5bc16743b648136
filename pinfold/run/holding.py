"""What becomes of a change that the gate proposes: it lands, is a question with its diff, or is held."""

import hashlib
import os
import time
from collections.abc import Mapping

from fsguard.events import Content
from fsguard.wall import Committing, Proposed, Wall
from pinfold import textdiff
from pinfold.escape import printable
from pinfold.held.judge import Judge
from pinfold.held.store import LARGEST, HeldChange, HeldStore
from pinfold.log.record import Answer, Record
from pinfold.phrases import some
from pinfold.run.records import from_event
from pinfold.run.services import Services

# The narrowest terminal shows this much of a line whole.
_WIDTH = 72
_MOST_NAMED = 3
_UNREAD = (
    "not all that is staged or committed in %s could be checked for files that start by themselves. "
    "Read `git diff --cached` before you commit there, and a branch before you check it out"
)


def _kind(content: Content | None) -> str:
    if not content:
        return "nothing"
    return "a symbolic link" if content.is_link else f"a file of mode {content.mode & 0o7777:o}"


def difference(old: Content | None, new: Content | None) -> tuple[str, ...]:
    """Lines that are safe to print, and too short to be cut."""
    lines = [] if _kind(old) == _kind(new) else [f"was {_kind(old)}, is {_kind(new)}"]
    before, after = (os.fsdecode(it.data) if it else "" for it in (old, new))
    for line in textdiff.hunks(before, after):
        line = line.expandtabs(4)
        width = _WIDTH if line.isascii() else _WIDTH // 2
        lines += (line[0] + line[at : at + width] for at in range(1, max(len(line), 2), width))
    return tuple(lines)


class Holder:
    """The supervisor's side of held changes. It answers each of the gate's `Proposed` and `Committing`."""

    def __init__(self, services: Services, wall: Wall, environ: Mapping[str, str]) -> None:
        self._services, self._wall = services, wall
        self._store = HeldStore(environ, services.settings.workspace)
        self._judge = Judge(services.settings.guard.files, environ, self._store, services.links)
        # A program that is refused often tries the same again, in another way.
        self._declined: set[tuple[str, tuple[str, ...]]] = set()

    def serve(self, message: Proposed | Committing) -> None:
        if isinstance(message, Proposed):
            self._decide(message)
            return
        try:
            self._judge.begin(message.folder, message.is_untouched)
        except OSError:
            self._wall.answer(message.number, False)
        else:
            self._wall.answer(message.number, True)

    def close(self) -> None:
        staged, unread = self._judge.end()
        for change in staged:
            self._hold(change, from_event(change.event))
        if unread:
            self._services.problems.append(printable(_UNREAD % some(unread, _MOST_NAMED)))

    def _decide(self, change: Proposed) -> None:
        """Lets a change land if the judge allows it. Otherwise it is a question with a diff, or is held."""
        if (reason := self._judge.refusal(change)) is None:
            self._wall.answer(change.number, True)
            return
        record = from_event(change.event)._replace(reason=reason)
        sides = (change.old, change.new)
        # The digest keeps an answer from covering other content.
        question = record._replace(
            decision="ask", arguments=(hashlib.sha256(repr(sides).encode()).hexdigest(),)
        )
        key = (record.target, question.arguments)

        def done(answer: Answer) -> None:
            try:
                if answer.allowed:
                    self._services.record(record.answered(answer)._replace(final=False))
                    self._store.forget(record.target)
                    # A yes for the whole run covers changes that nobody has seen.
                    self._store.approve(record.target, change.new if answer.choice == "once" else None)
                else:
                    self._declined.add(key)
                    self._hold(change, record._replace(answer=answer))
            finally:
                self._wall.answer(change.number, answer.allowed)

        is_small = all(len(it.data) <= LARGEST for it in sides if it)
        if is_small and key not in self._declined and self._services.broker.is_attended(question):
            self._services.broker.ask(question, done, difference(*sides))
        else:
            self._hold(change, record)
            self._wall.answer(change.number, False)

    def _hold(self, change: Proposed, record: Record) -> None:
        held = HeldChange(
            record.target, self._services.log.run, time.time(), record.reason, change.old, change.new
        )
        try:
            is_kept = self._store.add(held)
        except OSError:
            is_kept = False
        if is_kept:
            record = record._replace(reason=f"held for `pinfold review`: {record.reason}", cause="held")
        else:
            record = record._replace(
                reason=f"{record.reason}. There is no room to keep it for `pinfold review`"
            )
        self._services.record(record)

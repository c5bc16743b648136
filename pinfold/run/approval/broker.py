"""Keeps the questions of one run until someone answers, and remembers the answers that last."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from pinfold.errors import PinfoldError
from pinfold.log.groups import WEB_PORTS, literal_rule
from pinfold.log.record import Answer, Record
from pinfold.run.approval import wording

CHOICES = tuple(wording.CHOICE_KEYS)
MOST_QUESTIONS = 64
MOST_WAITERS = 4096
# Past this many open questions about unlisted things, further ones are a flood.
MOST_UNLISTED = 3
# `pinfold approve` looks for questions four times a second.
WATCHED_SECONDS = 1.5

OnAnswer = Callable[[Answer], None]
AnswerScope = tuple[object, ...]


class Question(NamedTuple):
    """An attempt that waits for a person's answer.

    `text`, `details` and `covers` are safe to print. `record` is as the sandbox gave it.
    """

    id: str
    text: str
    details: tuple[str, ...]
    covers: str
    record: Record


class Waiting(NamedTuple):
    """An open question, the calls that wait for it with the time each began, and its time-out."""

    question: Question
    waiters: list[tuple[OnAnswer, float]]
    timer: threading.Timer


def is_unlisted(record: Record) -> bool:
    """Whether no rule asks this. It is then asked only of a person who is there, and their no lasts."""
    return record.is_request or (record.cause == "unlisted" and record.kind not in ("http", "push"))


def is_probe(record: Record, probes: Iterable[tuple[str, str]]) -> bool:
    """Whether a program is trying a host that it always tries. Where no gate names the program, any is."""
    if record.kind != "net" or record.is_request or not is_unlisted(record):
        return False
    command = " ".join(wording.words_of(record.process[0])) if record.process else None
    return any(host == record.target and (command is None or fnmatchcase(command, by)) for host, by in probes)


def exact_scope(record: Record) -> AnswerScope:
    """What makes two attempts the same, for an answer that is remembered."""
    request = record.operation if record.kind == "http" or record.is_request else ""
    if record.kind in ("net", "dns") and is_unlisted(record) and record.port in WEB_PORTS:
        return ("net", record.target, request)  # As in a rule, a redirect to HTTPS is no other host.
    return (record.kind, record.target, record.port, record.arguments, request)


def session_scope(record: Record) -> AnswerScope:
    """Which attempts a yes "for this run" covers.

    Saving one file takes a temporary name and a rename, so a yes to a write covers its whole rule.

    A yes to a read does not: allowing `~/.ssh/known_hosts` must not give away the key beside it.
    """
    if record.kind == "write" and not record.is_request:
        return ("write rule", record.rule, record.source)
    return exact_scope(record)


class Broker:
    """Matches the calls that an `ask` rule makes wait with answers from the terminal, `approve` or the API.

    Safe to call from any thread.

    `save(action, kind, rule)` stores a lasting answer: "allow" or "deny", the record's kind, and the rule's
    text. `on_ask(question)` is one more answerer: it runs on a thread of its own and returns a choice, or
    None to leave the question to others. `problems` are for the user, once the run has ended.

    `notify(question, waits)` is the desktop: it gets one question at a time, and returns as `on_ask` does, at
    the latest when that no longer `waits`. `is_approving()` tells whether `pinfold approve` is waiting.
    """

    def __init__(
        self,
        policy: str,
        timeout: float,
        save: Callable[[str, str, str], object],
        *,
        home: str = "",
        on_ask: Callable[[Question], str | None] | None = None,
    ) -> None:
        self.problems: list[str] = []
        self.notify: Callable[[Question, Callable[[], bool]], str | None] | None = None
        self.is_approving: Callable[[], bool] = lambda: False
        self._notifying = threading.Lock()
        self._flood: list[tuple[Record, OnAnswer]] = []
        self._refusal = "" if policy == "ask" else "policy"
        self._timeout = timeout
        self._save = save
        self._home = home
        self._on_ask = on_ask
        self._waiting: dict[AnswerScope, Waiting] = {}
        self._remembered: dict[AnswerScope, str] = {}
        self._watchers: list[Callable[[], None]] = []
        self._watched_until = 0.0
        self._lock = threading.Lock()
        self._answering = threading.RLock()

    def ask(self, record: Record, done: OnAnswer, diff: tuple[str, ...] = ()) -> None:
        """Return at once. `done` is called exactly once, on any thread, perhaps before this returns."""
        key = (*exact_scope(record), record.operation)
        with self._lock:
            choice = self._refusal or self._recall(record) or self._overflow(key)
            if not choice and is_unlisted(record) and not self.has_answerer():
                choice = "unattended"
            is_new = not choice and key not in self._waiting
            if is_new and is_unlisted(record) and self._is_flooded():
                self._flood.append((record, done))
                return
            if is_new:
                try:
                    self._waiting[key] = self._open(record, diff)
                except RuntimeError:  # No thread is to be had, so nothing would end the wait.
                    choice = "error"
            if not choice:
                self._waiting[key].waiters.append((done, time.monotonic()))
        if choice:
            done(Answer(choice))
        elif is_new:
            self._announce()

    def is_attended(self, record: Record) -> bool:
        """Whether this question would be answered: at the terminal, by `approve` or the API, or as before."""
        return not self._refusal and (self.has_answerer() or bool(self._recall(record)))

    def has_answerer(self) -> bool:
        is_watched = time.monotonic() < self._watched_until
        return bool(self._watchers or self._on_ask or is_watched or self.is_approving())

    def waiting(self) -> list[Question]:
        """Oldest first."""
        with self._lock:
            return [entry.question for entry in self._waiting.values()]

    def questions(self) -> list[dict[str, Any]]:
        """`waiting`, as the control socket sends it."""
        self._watched_until = time.monotonic() + WATCHED_SECONDS
        return [describe(question) for question in self.waiting()]

    def watch(self, changed: Callable[[], None]) -> None:
        """`changed` is called, and must not block, whenever a question comes or goes."""
        self._watchers.append(changed)

    def answer(self, identifier: str, choice: str) -> str | None:
        """None if no such question waits. Otherwise a warning for whoever answered, most often empty."""
        if choice not in CHOICES:
            raise PinfoldError(f"{choice!r} is not an answer. The answers are: {', '.join(CHOICES)}.")
        if choice == "once" and any(it.id == identifier and it.record.is_request for it in self.waiting()):
            raise PinfoldError("a request cannot be allowed once. The shortest yes is `session`.")
        return self._settle(identifier, choice)

    def close(self) -> None:
        """Deny what waits and all that comes later. An answer that is being saved is finished first."""
        with self._answering:
            with self._lock:
                self._refusal = self._refusal or "closed"
            for question in self.waiting():
                self._settle(question.id, "closed")
        if self._notifying.acquire(timeout=1):  # The desktop's copy is withdrawn before the process ends.
            self._notifying.release()

    def _is_flooded(self) -> bool:
        return sum(is_unlisted(it.question.record) for it in self._waiting.values()) >= MOST_UNLISTED

    def _recall(self, record: Record) -> str:
        return self._remembered.get(exact_scope(record)) or self._remembered.get(session_scope(record), "")

    def _overflow(self, key: AnswerScope) -> str:
        too_many = key not in self._waiting and len(self._waiting) >= MOST_QUESTIONS
        waiters = sum(len(entry.waiters) for entry in self._waiting.values()) + len(self._flood)
        return "overflow" if too_many or waiters >= MOST_WAITERS else ""

    def _open(self, record: Record, diff: tuple[str, ...]) -> Waiting:
        text = wording.sentence(record, self._home)
        question = Question(
            os.urandom(4).hex(), text, (*diff, *wording.details(record)), wording.coverage(record), record
        )
        timer = threading.Timer(self._timeout, self._settle, (question.id, "timeout"))
        timer.daemon = True
        timer.start()
        if self._on_ask:
            threading.Thread(target=self._consult, args=(self._on_ask, question), daemon=True).start()
        elif self.notify:
            threading.Thread(target=self._consult, args=(self._show, question), daemon=True).start()
        return Waiting(question, [], timer)

    def _show(self, question: Question) -> str | None:
        def waits() -> bool:
            return question in self.waiting()

        with self._notifying:
            return self.notify(question, waits) if self.notify and waits() else None

    def _consult(self, on_ask: Callable[[Question], str | None], question: Question) -> None:
        try:
            choice = on_ask(question)
            if choice is not None:
                self.answer(question.id, choice)
        except Exception as error:
            self._report(f"on_ask failed, which counts as a no: {error!r}")
            self._settle(question.id, "error")

    def _settle(self, identifier: str, choice: str) -> str | None:
        with self._answering:
            settled = self._take(identifier, choice)
            if not settled:
                return None
            self._announce()
            # Save first: the program may end as soon as it hears the answer, and the run with it.
            warning = self._store(settled[0].question, choice) if choice in ("project", "never") else ""
        for entry in settled:
            entry.timer.cancel()
            for done, since in entry.waiters:
                try:
                    done(Answer(choice, round(time.monotonic() - since, 3)))
                except Exception as error:  # The other calls must still hear their answer.
                    self._report(f"an answer could not be delivered: {error!r}")
        if is_unlisted(settled[0].question.record):
            self._release_flood(Answer(choice).allowed)
        return warning

    def _release_flood(self, asks: bool) -> None:
        """A no covers the whole flood. A yes covers only what was shown, so the rest are asked in turn."""
        with self._lock:
            flood, self._flood = self._flood, []
        for record, done in flood:
            self.ask(record, done) if asks else done(Answer("overflow"))

    def _take(self, identifier: str, choice: str) -> list[Waiting]:
        """The question itself, then any others that its answer covers."""
        with self._lock:
            key = next((key for key, entry in self._waiting.items() if entry.question.id == identifier), None)
            if key is None:
                return []
            first = self._waiting.pop(key)
            if choice == "session":
                self._remembered[session_scope(first.question.record)] = choice
            elif choice in ("project", "never") or (choice == "deny" and is_unlisted(first.question.record)):
                self._remembered[exact_scope(first.question.record)] = choice
            covered = [key for key, entry in self._waiting.items() if self._recall(entry.question.record)]
            return [first, *map(self._waiting.pop, covered)]

    def _store(self, question: Question, choice: str) -> str:
        rule = literal_rule(question.record)
        try:
            if rule is None:
                raise PinfoldError("a rule would read that name as a pattern")
            if choice == "project" and wording.is_held_change(question.record):
                raise PinfoldError("a rule would let every later change to that file through")
            # No `[[http]]` rule asked this, and a new table would close the rest of the host.
            is_account = (question.record.kind, question.record.cause) == ("http", "unlisted")
            kind = "account" if is_account else question.record.kind
            self._save("allow" if choice == "project" else "deny", kind, rule)
        except Exception as error:
            return self._report(
                f"the answer stands for this run, but was not saved ({question.text}): {error}"
            )
        return ""

    def _report(self, problem: str) -> str:
        if problem not in self.problems:
            self.problems.append(problem)
        return problem

    def _announce(self) -> None:
        for changed in self._watchers:
            changed()


def describe(question: Question) -> dict[str, Any]:
    record = question.record
    return {
        "id": question.id,
        "text": question.text,
        "details": question.details,
        "covers": question.covers,
        "kind": record.kind,
        "target": record.target,
        "port": record.port,
        "operation": record.operation,
        "arguments": record.arguments,
        "rule": record.rule,
        "source": record.source,
        "task": record.task or None,
        "process": [process._asdict() for process in record.process],
    }

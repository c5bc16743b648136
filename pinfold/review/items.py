"""Gathers what waits for a decision. Each item holds the very content that is shown and then acted on."""

import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from pinfold import places
from pinfold.errors import PinfoldError
from pinfold.held import store as held
from pinfold.held.store import Content
from pinfold.log import groups, hints
from pinfold.log.reader import LogReader, Selection
from pinfold.log.record import Record, timestamp
from pinfold.log.retention import log_files
from pinfold.phrases import counted
from pinfold.policy import edit
from pinfold.policy.discovery import LOCAL_FILE, POLICY_FILE
from pinfold.policy.links import LinkSearch
from pinfold.policy.settings import Settings
from pinfold.reports.lifting import addition, is_allowed
from pinfold.reports.listing import explanation, local_time, short_subject
from pinfold.reports.summary import is_of_note
from pinfold.review import commits, later, runs
from pinfold.review.later import Later
from pinfold.review.marks import ReviewMarks
from pinfold.run import control
from pinfold.undo import choosing
from pinfold.undo.entries import Change
from pinfold.undo.journals import shown

MOST_LATER, MOST_BLOCKS = 200, 2000
ItemKind = Literal["held", "later", "block"]


class Difference(NamedTuple):
    """Two contents of one path. None is no file."""

    path: str
    old: Content | None
    new: Content | None


class Item(NamedTuple):
    """One thing that waits for a decision. All of its text may be the sandbox's, and is not yet `printable`.

    Each of the `choices` acts, and gives words for what it did. It raises PinfoldError if it cannot.
    """

    kind: ItemKind
    subject: str
    reason: str
    notes: Sequence[str]
    differences: Sequence[Difference]
    choices: Mapping[str, Callable[[], str]]

    @property
    def id(self) -> str:
        """It changes with any byte of the content, so an answer by id is about what was listed."""
        return hashlib.sha256(ascii((self.kind, self.subject, self.differences)).encode()).hexdigest()[:20]


class Review:
    """The items of one workspace, under its policy as written."""

    def __init__(self, settings: Settings, environ: places.Environ) -> None:
        self._settings, self._workspace, self._environ = settings, settings.workspace, environ
        self._marks, self.has_more = ReviewMarks(environ, self._workspace), False
        self._links = LinkSearch(settings)

    def items(self) -> list[Item]:
        return [*self.files(), *self._blocks()]

    def files(self) -> list[Item]:
        """Each has its content in memory, so past `MOST_LATER` the rest wait for these to be decided."""
        ended = runs.ended(self._environ, self._workspace)
        found = list(
            itertools.islice(itertools.chain(self._commits(ended), self._later(ended)), MOST_LATER + 1)
        )
        self.has_more = len(found) > MOST_LATER
        return [*self._held(), *found[:MOST_LATER]]

    def _held(self) -> Iterator[Item]:
        """An item for each held change, which can be applied only while its file is as it was."""
        store = held.HeldStore(self._environ, self._workspace)

        def apply(change: held.HeldChange) -> str:
            act, flag = functools.partial(store.apply, change), ""
            if self._settings.snapshot and sys.platform == "linux":
                flag = runs.as_part_of(change.run, change.path, act, self._environ, self._workspace)
            else:
                act()
            is_policy = os.path.basename(change.path) in (POLICY_FILE, LOCAL_FILE)
            said = "Applied." + " What it widens still needs `pinfold trust`." * is_policy
            return said + f" It is now a part of the run, which `pinfold undo {flag}` takes back." * bool(
                flag
            )

        def drop(change: held.HeldChange) -> str:
            store.drop(change)
            return "Dropped."

        for change in store.changes():
            name, notes = shown(change.path, self._workspace), []
            choices = {"apply": functools.partial(apply, change), "drop": functools.partial(drop, change)}
            if _readable(change.path) not in (change.old, change.new):
                notes = ["The file has changed since, so this can no longer be applied."]
                del choices["apply"]
            yield Item(
                "held", name, change.reason, notes, [Difference(name, change.old, change.new)], choices
            )

    def _commits(self, ended: Sequence[runs.Run]) -> Iterator[Item]:
        seen = set(self._marks.times)
        for run in reversed(ended):
            for it in commits.in_run(run, self._links.files, self._environ):
                mark = f"{it.key} {it.folder}/{it.ref}"
                if mark not in seen and not run.is_undone(it.change) and commits.exists(it):
                    seen.add(mark)
                    yield self._commit_item(it, mark)

    def _commit_item(self, it: commits.Planted, mark: str) -> Item:
        notes = [f"By {it.run.title}.", *["Not all of it could be read."] * (not it.is_whole)]
        now, path = _readable(it.change.path), it.change.path
        choices = {"keep": functools.partial(self._keep, [mark])}
        if commits.can_move_back(it) and now == _or_none(it.run.new, it.change):
            notes.append("An undo moves the ref back, and so takes all of the run's commits off it.")
            choices["undo"] = functools.partial(self._undo, it.run, path, now, [mark])
        differences = [Difference(shown(path, self._workspace), old, new) for path, old, new in it.files]
        reason = "checking this out, or merging it, lands files that start by themselves"
        return Item("later", f"commit {it.name}", reason, notes, differences, choices)

    def _keep(self, marks: Sequence[str]) -> str:
        self._marks.add(marks)
        return "Kept."

    def _undo(self, run: runs.Run, path: str, seen: Content | None, marks: Sequence[str]) -> str:
        if choosing.is_busy(self._environ, self._workspace):
            raise PinfoldError("a run is under way in this workspace. Undo once it has ended.", 1)
        if _readable(path) != seen:
            raise PinfoldError("it has changed since it was shown, so it was left as it is.", 1)
        flag = run.undo(path)
        self._marks.add(marks)
        return "Undone." + f" To take that back: pinfold undo {flag}" * bool(flag)

    def _later(self, ended: Sequence[runs.Run]) -> Iterator[Item]:
        by_path: dict[str, list[Later]] = {}
        for run in ended:
            for it in later.in_run(run, self._links.files):
                if _mark_of(it) not in self._marks.times and not run.is_undone(it.change):
                    by_path.setdefault(it.change.path, []).append(it)
        ordered = sorted(by_path.values(), key=lambda found: not found[-1].starts_by_itself)
        return filter(None, map(self._later_item, ordered))

    def _later_item(self, found: Sequence[Later]) -> Item | None:
        """One path's changes, oldest first, as one: from what the first run found to what is there now."""
        first, last, path = found[0], found[-1], found[0].change.path
        notes = [f"By {last.run.title}" + f", and {len(found) - 1} before it" * (len(found) > 1) + "."]
        if (now := _readable(path)) is None:
            return None
        marks = list(map(_mark_of, found))
        choices = {
            "keep": functools.partial(self._keep, marks),
            "undo": functools.partial(self._undo, first.run, path, now, marks),
        }
        try:
            old = first.run.old(first.change)
            differs = later.changed_keys(path, old, now, last.keys) if last.keys else old != now
            if len(now.data) <= held.LARGEST and not differs:
                return None
        except OSError:
            old = None
            del choices["undo"]
            notes.append("Its old content was not kept, so all of it is shown.")
        if path in last.run.left_out:
            choices.pop("undo", None)
        elif _or_none(last.run.new, last.change) != now:
            notes.append("It has been edited since. That is shown too, and an undo takes it back too.")
        name = shown(path, self._workspace)
        return Item("later", name, last.reason, notes, [Difference(name, old, now)], choices)

    def _blocks(self) -> Iterator[Item]:
        """An item for each block that is still in force and that a rule could lift, gravest first."""
        found = groups.Groups(MOST_BLOCKS)
        for record, _ in LogReader(Selection()).read(
            log_files(places.log_folder(self._environ, self._workspace))
        ):
            found.add(record)
        for group in sorted(found.all(), key=lambda it: (it.latest.is_grave, it.recency), reverse=True):
            record = group.latest
            line = hints.allow_line(record)
            if group.folder or not line or not is_of_note(group, self._settings.routine):
                continue
            if timestamp(self._marks.times.get(line, 0)) >= record.time or is_allowed(self._settings, record):
                continue
            facts = f"{counted(group.count, 'time')}, last {local_time(record.time)}"
            notes = [facts + f", by {group.named_programs()}" * bool(group.programs) + "."]
            notes += ["A rule forbids this by name. Allow it only if you know why."] * record.is_grave
            choices = {
                "here": functools.partial(self._allow, record, True),
                "team": functools.partial(self._allow, record, False),
                "no": functools.partial(self._leave, line),
            }
            title = f"{groups.verb(record)} {short_subject(group, self._workspace, self._settings.home.real)}"
            yield Item("block", title, explanation(record), notes, [], choices)

    def _allow(self, record: Record, local: bool) -> str:
        done = edit.add_rules([addition(record)], self._environ, self._workspace, local=local)
        said = f'{os.path.basename(done.path)}: {done.additions[0].key} now has "{done.additions[0].match}".'
        if done.untrusted:
            return f"{said} It takes effect after `pinfold trust`."
        list(control.ask_runs(self._environ, "reload", workspace=done.workspace))
        return said

    def _leave(self, line: str) -> str:
        self._marks.add([line])
        return "It stays blocked."


def _mark_of(it: Later) -> str:
    return f"{it.run.key} {it.change.path}"


def _readable(path: str) -> Content | None:
    """A file that cannot be read has no type and no data, so it equals no other."""
    try:
        return runs.present(path)
    except OSError:
        return Content(0, b"")


def _or_none(read: Callable[[Change], Content | None], change: Change) -> Content | None:
    try:
        return read(change)
    except OSError:
        return None

"""Tells whether a change that a run proposes is the user's own content, and so may land unasked."""

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Iterator

from fsguard.events import Event
from fsguard.rules import globs, projects
from fsguard.rules.paths import FilePolicy
from fsguard.wall import Proposed
from pinfold import places
from pinfold.atomic import write_atomically
from pinfold.errors import PinfoldError
from pinfold.held import pushes, staged
from pinfold.held.commits import History, Ledger
from pinfold.held.confined import ConfinedGit
from pinfold.held.guards import guard_of, would_be_held
from pinfold.held.store import HeldStore, present
from pinfold.policy.compile.git import find_repository
from pinfold.policy.links import LinkSearch

_MOST_LEDGERS, _MOST_URLS = 200, 1000
_UNREADABLE = (OSError, ValueError, PinfoldError)
_STAGED = "it is staged, so your next commit would carry it. `git restore --staged` takes it out"


def find_git(files: FilePolicy, environ: places.Environ) -> ConfinedGit | None:
    """The first on PATH that no run could have put there, with the later ones as spares."""
    gits = {}
    for folder in (*environ.get("PATH", "").split(":"), "/usr/bin"):
        if os.path.isabs(folder) and (found := shutil.which("git", path=folder)):
            ways = (os.path.join(os.path.realpath(folder), "git"), os.path.realpath(found))
            if all(files.decide("write", os.fsencode(it)).action == "deny" for it in ways):
                gits[ways[1]] = True
    if not gits:
        return None
    first, *spares = gits
    return ConfinedGit(first, lambda it: files.decide("read", os.fsencode(it)).action == "allow", spares)


class Judge:
    """Judges the changes that one run proposes. The gate waits meanwhile, so nothing changes under it."""

    def __init__(
        self, files: FilePolicy, environ: places.Environ, store: HeldStore, links: LinkSearch
    ) -> None:
        self._files, self._environ, self._store, self._links = files, environ, store, links
        self._git, self._other_folders = find_git(files, environ), projects.other_git_folders(files)
        # Those that are in use, each with a descriptor; and by git folder the latest, in use or not.
        self._ledgers: list[Ledger] = []
        self._latest: dict[str, Ledger] = {}
        # By git folder, each index as the run found it.
        self._indexes: dict[str, staged.Index] = {}

    def begin(self, top: str, is_untouched: bool = True) -> Ledger:
        """Before the run changes anything in this git folder. Raises OSError."""
        if self._latest.get(top) not in self._ledgers or not self._latest[top].is_in_place():
            ledger = Ledger(self._environ, top, self._git)
            ledger.begin(is_untouched)
            with contextlib.suppress(*_UNREADABLE):  # Then all that is staged counts as the run's.
                self._indexes |= staged.indexes(top) if ledger.was_closed else {}
            self._latest[top] = ledger
            self._ledgers.append(ledger)
            if len(self._ledgers) > _MOST_LEDGERS:
                self._ledgers.pop(1).abandon()
        return self._latest[top]

    def end(self) -> tuple[list[Proposed], list[str]]:
        """Gives what is staged unseen, and the git folders that could not be checked in full."""
        found, unread = list[Proposed](), set[str]()
        for top, ledger in self._latest.items():
            try:
                for change in self._staged(ledger) if ledger.is_in_place() else ():
                    found.append(change)
            except _UNREADABLE:
                unread.add(top)
        for ledger in self._ledgers:
            try:
                if ledger.top in unread:
                    ledger.abandon()
                elif not ledger.end():
                    unread.add(ledger.top)
            except _UNREADABLE:
                unread.add(ledger.top)
        return found, sorted(unread)

    def _staged(self, ledger: Ledger) -> Iterator[Proposed]:
        is_whole = True
        for folder, index in staged.indexes(ledger.top).items():
            if (older := self._indexes.get(folder)) != index:
                with ledger.history(index.common) as history:
                    yield from self._unseen(index, older, history)
                    is_whole &= not (history.objects.gaps or history.objects.has_failed)
        if not is_whole:
            raise ValueError("an object that the index names cannot be read")

    def _unseen(
        self, index: staged.Index, older: staged.Index | None, history: History
    ) -> Iterator[Proposed]:
        for inner, entry in index.since(older, history.objects):
            path = os.path.join((older or index).checkout, os.fsdecode(inner))
            guard = guard_of(self._links.files, path, stat.S_ISLNK(entry.mode))
            if not (guard and self._is_in_checkout(os.fsencode(path))):
                continue
            gaps, old, new = history.objects.gaps, None, history.objects.content(entry)
            if history.objects.gaps > gaps:
                history.disown(inner, entry)
                continue
            with contextlib.suppress(OSError):
                old = present(path)
            is_there = old and (old.git_mode, old.data) == (new.git_mode, new.data)
            if is_there or not would_be_held(guard, self._files, path, old, new):
                continue
            if not (self._store.is_approved(path, new) or history.holds(inner, new)):
                history.disown(inner, entry)
                event = Event("write", path, "stage", guard._replace(reason=_STAGED), (), "")
                yield Proposed(0, event, old, new, False)

    def _is_in_checkout(self, path: bytes) -> bool:
        """A forged index can name any path, and a review must not offer to write elsewhere."""
        is_inside = os.path.normpath(path) == path and globs.within(path, self._files.workspace)
        return is_inside and b"/.git/" not in path.removeprefix(self._files.workspace) + b"/"

    def refusal(self, change: Proposed) -> str | None:
        """Why the change needs a person, or None if it may land."""
        path, reason = change.event.target, change.event.verdict.reason
        try:
            if change.new and self._store.is_approved(path, change.new):
                return None
            if change.redirects:
                return self._redirection(change)
            return None if self._is_stashed(change) or self._is_committed(change) else reason
        except _UNREADABLE:
            return reason or "it could not be checked"

    def _is_stashed(self, change: Proposed) -> bool:
        """`git stash -u` may take a project's settings away. What a stash takes may return in any run."""
        event = change.event
        commands = [projects.git_command(it.program, it.arguments) for it in event.process[:2]]
        if "stash" not in commands or None in commands[:1] or "/.git/" in event.target:
            return False
        self._store.approve(event.target, change.old)
        is_policy = event.verdict.cause == "built-in"
        return commands[0] == "clean" and event.verdict.is_project_setting and not is_policy

    def _is_committed(self, change: Proposed) -> bool:
        path = change.event.target
        if "/.git/" in path or not (repository := find_repository(os.path.dirname(path))):
            return False
        top = projects.git_folder_of(os.fsencode(repository.common + "/"), self._other_folders)
        inner = os.fsencode(os.path.relpath(path, repository.checkout))
        if not top:
            return False
        # A planted `.git` file could lead to a repository of the run's, where the gate does not watch.
        is_watched = not projects.Folders().is_foreign(self._files, top)
        is_around = is_watched and globs.within(os.fsencode(path), os.path.dirname(top))
        if not (is_around or projects.is_among(top, self._other_folders)):
            return False
        return self.begin(os.fsdecode(top)).holds(repository.common, inner, change.new)

    def _redirection(self, change: Proposed) -> str | None:
        old, new = (it.data if it else b"" for it in (change.old, change.new))
        path, of_runs = change.event.target, []
        record = os.path.join(places.commits_folder(self._environ), f"{places.workspace_key(path)}.urls")
        with contextlib.suppress(FileNotFoundError), open(record) as file:
            _, of_runs = json.load(file)
        if reason := pushes.refusal(old, new, of_runs, path.endswith("/config")):
            return reason
        if added := pushes.added_urls(old, new) - set(of_runs):
            if len(of_runs) + len(added) > _MOST_URLS:
                return "runs have added too many remotes"
            places.make_private(os.path.dirname(record))
            write_atomically(record, json.dumps([1, [*of_runs, *sorted(added)]]).encode())
        return None

"""Held changes on a Mac, where no gate proposes them: those that git needs, and those moved in."""

import contextlib
import fcntl
import glob
import itertools
import json
import os
import queue
import stat
import threading
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, cast

from fsguard.events import Content, Event
from fsguard.macos.seatbelt.spelling import respell
from fsguard.rules import globs, projects
from fsguard.rules.verdict import Verdict
from fsguard.rules.vetting import check, gitkeys
from fsguard.wall import Proposed, Wall
from pinfold import places
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.held.commits import Ledger
from pinfold.held.judge import Judge, find_git
from pinfold.held.store import HeldChange
from pinfold.hostile import entered
from pinfold.log.record import Record
from pinfold.phrases import some
from pinfold.policy.compile.git import Repository, find_repository
from pinfold.run.arrivals import Known, ProtectedFile, Search
from pinfold.run.checkouts import UNREADABLE, Follower, cause_of
from pinfold.run.holding import Holder
from pinfold.run.services import Services

if TYPE_CHECKING:
    from pinfold.run.shims import ShimmedWall

VERSION = 1
_MOST_NAMED, _MOST_FOLLOWED = 5, 200
_UNRECORDED = "the workspace's repositories cannot be recorded"
_FOLLOWING = ("held", "git-hook", "dotenv")
_NOT_COMPARED = (
    "the held files of %s could not be compared with git's index (%s), "
    "so a commit could take a branch's change back"
)
_IN_DOUBT = "commits in %s could not be checked for a branch's change that they took back (%s)"


class _LateJudge(Judge):
    """A judge for a wall that has no gate.

    Nothing tells of a run's first change in a git folder, so only the launch can vouch for one.
    """

    def begin(self, top: str, is_untouched: bool = False) -> Ledger:
        return super().begin(top, is_untouched)


def _proposal(number: int, path: str, verdict: Verdict, old: Content | None, new: Content | None) -> Proposed:
    return Proposed(number, Event("write", path, "git", verdict, ()), old, new)


class MacHolder(Holder):
    """Keeps the held changes of one run on a Mac.

    Make it before the first command starts, and close it once the tree has ended. What the launch has found
    stays in a locked file meanwhile. If the run is killed, the next one finds that file unlocked, and does
    what was left undone.
    """

    def __init__(self, services: Services, wall: Wall, environ: Mapping[str, str]) -> None:
        super().__init__(services, cast(Wall, self), environ)
        settings = services.settings
        shimmed = cast("ShimmedWall", wall)
        self._files, self._scratch, self._enforced = settings.guard.files, shimmed.scratch, shimmed.files
        self._judge = _LateJudge(self._files, environ, self._store, services.links)
        self.made: set[str] = set()  # The configs of this run's new repositories.
        self._answers: dict[int, queue.SimpleQueue[bool]] = {}
        self._numbers, self._judging = itertools.count(), threading.Lock()
        self._shimmed, self._git = shimmed, find_git(self._files, environ)
        self._followers: dict[Repository, Follower] = {}
        self._following = threading.Lock()
        self.follow(settings.workspace)
        try:
            folder = places.make_private(f"{places.state_folder(environ)}/arrivals")
            start = f"{folder}/{places.workspace_key(settings.workspace)}"
            for path in glob.glob(f"{glob.escape(start)}.*"):
                self._finish_killed(path)
            search = Search(self._files, self._scratch)
            self._known, self._unsearched = search.known(), search.unsearched
            self._record = open(f"{start}.{services.log.run}", "x")  # noqa: SIM115
            fcntl.flock(self._record, fcntl.LOCK_EX)
            print(json.dumps([VERSION, self._known, self._unsearched]), file=self._record, flush=True)
            own = (find_repository(settings.workspace) or ("",))[-1]
            top = projects.git_folder_of(os.fsencode(f"{own}/"), projects.other_git_folders(self._files))
            self._enter([*search.repositories, *([os.fsdecode(top)] if own and top else [])], True)
        except OSError as error:
            raise PinfoldError(f"{_UNRECORDED}: {error}.") from None

    def follow(self, checkout: str, writer: int = -1) -> tuple[list[str], list[str], str]:
        """As `Follower.look`, and what to say if that has failed.

        A `writer` is a process that is about to write the checkout.
        """
        with self._following:
            follower = None
            try:
                follower = self._follower(checkout)
                return (*follower.look(), "") if follower else ([], [], "")
            except UNREADABLE as error:
                return [], [], _NOT_COMPARED % (checkout, cause_of(error))
            finally:
                if follower and writer >= 0:
                    follower.expect(writer)

    def _follower(self, checkout: str) -> Follower | None:
        """None where nothing is protected, and where git inside finds no repository."""
        if any(globs.within(respell(os.fsencode(checkout)), respell(it)) for it in self._scratch):
            return None
        repository = find_repository(checkout)
        if not (repository and self._may_read(f"{repository.folder}/HEAD")):
            return None
        try:
            os.lstat(f"{repository.folder}/HEAD")
        except (FileNotFoundError, NotADirectoryError):
            return None
        follower = self._followers.pop(repository, None)
        if len(self._followers) >= _MOST_FOLLOWED:
            if not (spare := next((key for key, it in self._followers.items() if it.is_settled), None)):
                raise ValueError(f"{_MOST_FOLLOWED} other checkouts are being followed")
            del self._followers[spare]
        self._followers[repository] = follower or Follower(
            repository, self._git, self._is_protected, self._may_read, self._put
        )
        return self._followers[repository]

    def _may_read(self, path: str) -> bool:
        return self._enforced.decide("read", respell(os.fsencode(path))).action == "allow"

    def _is_protected(self, path: str) -> bool:
        return self._shimmed.is_protected(respell(os.fsencode(path)))

    def _put(self, path: str, old: Content | None, new: Content | None) -> bool:
        """No content passes as harmless: a forged index could take it from a closed repository."""
        verdict = self._files.decide("write", name := os.fsencode(path))
        if not (verdict.vetting and verdict.vetting.format in _FOLLOWING):
            return False
        is_harmless = (
            old
            and not (new or old.is_link)
            and check.refusal(verdict.vetting, name, old.data, None, self._files, lambda it: it) is None
        )
        if not (is_harmless or self._wait_for(_proposal(next(self._numbers), path, verdict, old, new))):
            return False
        try:
            self.write(path, old, new)
        except PinfoldError:
            return False
        self._services.record(Record("write", path, "allow", "vetted", "built-in", operation="git"))
        return True

    def allows_config(self, path: str, verdict: Verdict, old: Content, new: Content, harmless: bool) -> bool:
        """It waits for a person if it must, and holds a refusal. A harmless change may redirect a push."""
        if harmless and (
            path in self.made or gitkeys.push_settings(old.data) == gitkeys.push_settings(new.data)
        ):
            return True
        change = _proposal(next(self._numbers), path, verdict, old, new)
        return self._wait_for(change._replace(redirects=harmless))

    def note_config(self, path: str, old: Content | None, new: Content) -> None:
        """The supervisor has written it. That vouches for the new content only if the old was known."""
        if not old:
            self.made.add(path)
        if not old or self._known.get(path, ("", 0, None))[2] == old.data.decode("latin-1"):
            self._known = {**self._known, path: ("", new.mode, new.data.decode("latin-1"))}

    def write(self, path: str, old: Content | None, new: Content | None) -> None:
        """Follows no link. Raises PinfoldError, as when the path does not hold `old`."""
        self._store.apply(HeldChange(path, "", 0, "", old, new))

    def answer(self, number: int, allowed: bool) -> None:
        self._answers.pop(number).put(allowed)

    def close(self) -> None:
        for repository, follower in list(self._followers.items()):
            written, behind, problem = self.follow(repository.checkout)
            self._tell("git could not change these, so pinfold has", written)
            self._tell("git could not change these. To commit them would take a branch's change back", behind)
            undone = sorted(follower.taken_back)
            self._tell("git could not change these, so a commit has taken a branch's change back", undone)
            if said := problem or (follower.doubt and _IN_DOUBT % (repository.checkout, follower.doubt)):
                self._services.problems.append(printable(said))
        with self._judging, self._record:
            search = self._take_back_since(self._known, self._unsearched)
            try:
                self._enter(search.repositories, False)
                os.unlink(self._record.name)
            except OSError as error:
                self._services.problems.append(printable(f"{_UNRECORDED}: {error}. The next run does that."))
            super().close()

    def _enter(self, repositories: Iterable[str], is_untouched: bool) -> None:
        """Opens the ledger of each. Without it, a later run would take this one's commits for the user's."""
        for it in repositories:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # It has gone meanwhile.
                self._judge.begin(it, is_untouched)

    def _wait_for(self, change: Proposed) -> bool:
        answers = self._answers[change.number] = queue.SimpleQueue()
        with self._judging:
            self.serve(change)
        return answers.get()

    def _finish_killed(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError, BlockingIOError), open(path) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with contextlib.suppress(ValueError):  # Its run has started no command.
                version, stored, unsearched = json.load(file)
                if version == VERSION:
                    known: Known = {path: tuple(it) for path, it in stored.items()}
                    self._enter(self._take_back_since(known, unsearched).repositories, False)
                    os.unlink(path)

    def _take_back_since(self, known: Known, unsearched: list[str]) -> Search:
        """Git's files are held. Settings are only named, since the user may have edited them meanwhile."""
        search = Search(self._files, self._scratch, opens_up=True)
        is_opted_out = "nested-repositories" in self._services.settings.macos_allow
        named, held, stuck = [], [], []
        for it, old in search.since(known, self._enforced):
            if (reason := self._refusal(search, it, old)) is None:
                continue
            rule, source = it.verdict[1:3]
            record = Record("write", it.path, "allow", rule, source, reason, operation="rename")
            if is_opted_out or not it.is_gits or it.form == "git-todo":
                named.append(it.path)
            elif self._take_back(
                HeldChange(it.path, self._services.log.run, time.time(), reason, old, it.content)
            ):
                held.append(it.path)
                reason = f"held for `pinfold review`: {reason}"
                record = record._replace(decision="deny", reason=reason, cause="held", final=True)
            else:
                stuck.append(it.path)
            self._services.record(record)
        self._tell("these arrived during a run and start by themselves, so read them first", named)
        self._tell("git would run what these name, so they were taken back for `pinfold review`", held)
        self._tell("git would run what these name, and they could not be taken back. Remove them", stuck)
        unsearched = sorted(set(search.unsearched) - set(unsearched))
        self._tell("these could not be searched for hooks, so do not run git in them", unsearched)
        return search

    def _refusal(self, search: Search, it: ProtectedFile, old: Content | None) -> str | None:
        if not it.is_gits and self._store.is_approved(it.path, it.content):
            return None
        reason = search.refusal(it, old)
        if reason is None and not (old and it.form == "git-config"):
            return None
        change = _proposal(0, it.path, it.verdict._replace(reason=reason or ""), old, it.content)
        return self._judge.refusal(change._replace(redirects=reason is None)) if it.is_gits else reason

    def _take_back(self, change: HeldChange) -> bool:
        """What the store has no room for keeps its content under a name that git does not read."""
        above, name = os.path.split(change.path)
        try:
            with entered(above) as folder:
                for path in (above, change.path) if hasattr(os, "lchflags") else ():
                    os.lchflags(path, 0)  # type: ignore[attr-defined, unused-ignore]
                os.chmod(above, os.fstat(folder).st_mode | stat.S_IRWXU)
                if self._store.add(change):
                    self.write(change.path, change.new, change.old)
                    return True
                os.rename(name, f"{name}.{os.urandom(4).hex()}.sample", src_dir_fd=folder, dst_dir_fd=folder)
            self.write(change.path, None, change.old)
        except (OSError, PinfoldError):
            return False
        return True

    def _tell(self, what: str, paths: list[str]) -> None:
        top = self._services.settings.workspace + "/"
        names = some(sorted(paths, key=len), _MOST_NAMED, lambda it: it.removeprefix(top)[:200])
        if paths:
            self._services.problems.append(printable(f"{what}: {names}"))

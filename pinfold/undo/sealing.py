"""Works out from a journal's log, and from the files as they now are, what a run or an undo has changed."""

import contextlib
import fnmatch
import functools
import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import tomli

from fsguard import journal
from fsguard.journal import JournalRecord
from fsguard.rules.projects import DEPENDENCIES
from pinfold.policy.discovery import SHIPPED
from pinfold.undo import git, looking
from pinfold.undo.entries import Change, FileState, lineage

# The stamp of a file that somebody else changed after the run had, and before the journal was sealed.
LATER = "later"
_MOST_DIGESTS = 500
_NOTHING = journal.record_of(journal.WAS, b"", None)


class JournalOutcome(NamedTuple):
    """What a journal's run did. Paths are absolute, and each folder comes before its contents.

    Old content that the journal has no file for was either left at one of the paths in `sources`, by its
    name, or could not be kept. `interims` has the path of each interim version that the run destroyed, by its
    name. `linked` is the content that had several names. `carried` has, by its old path, where each rebuilt
    folder went when one above it was moved. `rewritten` has the stamps of git's files that are as they were.
    `digests` are of what the run left at some paths, by which a later rewrite with the same bytes is known.
    `left_out` are the new folders that count as rebuilt, and so are not among the changes.
    """

    changes: list[Change]
    sources: dict[str, str]
    interims: dict[str, str]
    linked: list[str]
    carried: dict[str, str]
    rewritten: dict[str, str]
    digests: Mapping[str, str] = {}
    left_out: Sequence[str] = ()


class _Log:
    """A journal's records, indexed. `new` has the folders in which all is new that has no `first` record."""

    def __init__(self, records: Iterable[JournalRecord]) -> None:
        self.first: dict[str, JournalRecord] = {}
        self.new: set[str] = set()
        self.large: set[str] = set()
        self.later: dict[str, str] = {}
        self.carried: dict[int, str] = {}
        self.own: dict[int, int] | None = None
        for record in records:
            path = os.fsdecode(record.path)
            if record.kind == journal.LARGE:
                self.large.add(record.content)
            elif record.kind == journal.NEW:
                self.new.add(path)
            elif record.kind == journal.CARRIED:
                self.carried.setdefault(record.inode, path)
            elif record.kind == journal.OWN:
                figures = list(map(int, path.split()))
                self.own = dict(zip(figures[::2], figures[1::2], strict=True))
            else:
                self._add(path, record)

    def _add(self, path: str, record: JournalRecord) -> None:
        if path not in self.first:
            is_new = bool(self.new) and not self.new.isdisjoint(lineage(path))
            self.first[path] = _NOTHING if is_new else record
            if not stat.S_ISDIR(self.first[path].mode):
                self.new.add(path)
        if stat.S_ISREG(record.mode) and self.first[path] is not record:
            self.later[record.content] = path


@functools.cache
def _settings_names() -> re.Pattern[str]:
    """The first name in each of the baseline's patterns for what starts by itself in any folder."""
    with open(os.path.join(SHIPPED, "baseline.toml"), "rb") as file:
        entries = [it for it in tomli.load(file)["filesystem"]["deny_write"] if isinstance(it, dict)]
    patterns = [
        name for it in entries if it["match"][:2] == "**" for name in it.get("names", [it["match"][3:]])
    ]
    return re.compile("|".join(fnmatch.translate(it) for it in {it.partition("/")[0] for it in patterns}))


def _has_settings(top: str) -> bool:
    """A run can tag any folder that it makes. That must not keep what starts by itself out of the review."""
    failures: list[OSError] = []
    for _, folders, files in os.walk(top, onerror=failures.append):
        if any(map(_settings_names().match, (*folders, *files))):
            return True
        folders[:] = [it for it in folders if os.fsencode(it) not in DEPENDENCIES]
    return bool(failures)


def _walk(log: _Log, now: dict[str, JournalRecord], whole: bool) -> dict[int, str]:
    """Adds to `now` all that lies in new folders. Drops rebuilt ones, tagged ones only unless `whole`.

    Gives the dropped ones by inode.
    """
    ahead, seen, dropped = [it for it in log.new if now.get(it, _NOTHING).mode], set(), {}
    while ahead:
        if (path := ahead.pop()) in seen or not stat.S_ISDIR(now.get(path, _NOTHING).mode):
            continue
        seen.add(path)
        with contextlib.suppress(OSError), looking.entered(path, stat.S_IRUSR | stat.S_IXUSR) as folder:
            names = os.listdir(looking.link_to(folder))
            own, is_carried = os.fsencode(os.path.basename(path)), now[path].inode in log.carried
            is_rebuilt = own in journal.REBUILT_NAMES or (
                (not whole or is_carried) and journal.is_tagged([*map(os.fsencode, names)])
            )
            if is_rebuilt and not (is_carried or own in journal.REBUILT_NAMES & DEPENDENCIES):
                is_rebuilt = not _has_settings(looking.link_to(folder))
            if is_rebuilt and not log.first.get(path, _NOTHING).mode:
                dropped[now.pop(path).inode] = path
                continue
            for name in names:
                now[f"{path}/{name}"] = record = looking.record_in(folder, name)
                if stat.S_ISDIR(record.mode):
                    ahead.append(f"{path}/{name}")
    return dropped


def _without_device(content: str) -> str:
    """A device's number can change when the machine restarts."""
    return content.partition("_")[2]


def digests_of(changes: Iterable[Change]) -> dict[str, str]:
    """For small files, of which the older go first. Git never rewrites an object."""
    files = (it for it in changes if it.now and it.now.is_file and ".git/objects/" not in it.path)
    found = (
        (path, now and now.stamp != LATER and looking.digest_of(path, now))
        for path, _, now in sorted(files, key=lambda it: not it.then)[:_MOST_DIGESTS]
    )
    return {path: digest for path, digest in found if digest}


def outcome_of(folder: str, records: Iterable[JournalRecord], ended: int | None) -> JournalOutcome:
    """What a journal's run changed, from its records and the files as they now are.

    `ended` is in nanoseconds, for a run that was killed. What changed since is not its.
    """
    log, kept = _Log(records), set(os.listdir(folder))
    first, large = log.first, log.large
    older = {it.content: it for it in first.values() if stat.S_ISREG(it.mode)}
    wanted = {_without_device(name): name for name in older.keys() - kept - large}
    for whole in (False, True):
        # A kept file whose path cannot be reached counts as deleted, so that it stays in the journal.
        now = {path: _NOTHING for path, it in first.items() if it.content in kept}
        now |= looking.records_at(list(first))
        dropped = _walk(log, now, whole)
        found = ((wanted.get(_without_device(it.content)), path) for path, it in now.items() if it.mode)
        sources = {name: path for name, path in found if name}
        if len(sources) == len(wanted):
            break

    def is_anothers(present: JournalRecord) -> bool:
        if log.own is None:
            return bool(ended and present.changed > ended and not stat.S_ISDIR(present.mode))
        if not stat.S_ISREG(present.mode) or present.content in older:
            return False
        return present.changed > log.own.get(present.inode, 0) or present.content in log.later

    def differs(path: str, old: JournalRecord, present: JournalRecord) -> bool:
        if (old.mode, old.target, old.uid, old.gid) != (
            present.mode,
            present.target,
            present.uid,
            present.gid,
        ):
            return True
        if not stat.S_ISREG(old.mode):
            return False
        if old.content in kept:
            return old.size != present.size or not looking.is_same_data(f"{folder}/{old.content}", path)
        if old.content in large:
            return (old.inode, old.changed) != (present.inode, present.changed)
        return (old.inode, old.size, old.modified) != (present.inode, present.size, present.modified)

    changes, rewritten = [], {}
    for path, present in now.items():
        old = first.get(path, _NOTHING)
        old = _NOTHING if stat.S_ISSOCK(old.mode) else old  # It cannot be put back.
        if differs(path, old, present):
            after: FileState | None = looking.state_of(present)
            if after and is_anothers(present):
                after = after._replace(stamp=LATER)
            changes.append(Change(path, looking.state_of(old), after))
        elif ".git/" in path and stat.S_ISREG(present.mode):
            rewritten[path] = str(present.modified)
    changes.sort(key=lambda change: change.path.split("/"))
    destroyed = (kept | large) - older.keys() - {it.content for it in now.values() if it.mode}
    return JournalOutcome(
        changes,
        sources,
        {name: path for name, path in log.later.items() if name in destroyed and not git.is_index(path)},
        sorted({it.content for it in first.values() if stat.S_ISREG(it.mode) and it.links > 1}),
        {path: dropped[inode] for inode, path in log.carried.items() if dropped.get(inode, path) != path},
        rewritten,
        left_out=[path for inode, path in dropped.items() if inode not in log.carried],
    )

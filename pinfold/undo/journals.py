"""A workspace's journals: one folder for each run or undo that changed something.

fsguard/journal.py describes a journal that is being written. When its writer has ended it is *sealed*: the
log gives way to `about.json` and `changes.json`, and the folder gets the next number for its name. The files
that it has kept stay beside them, each under the `content` of a change's `then`.
"""

import contextlib
import fcntl
import functools
import json
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from fsguard import journal
from fsguard.copying import copy_file
from fsguard.removal import remove_tree
from fsguard.rules.policy import JournalPlan
from pinfold import places
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.phrases import some
from pinfold.undo import git, looking, sealing
from pinfold.undo.entries import Change, FileState
from pinfold.undo.sealing import JournalOutcome

MOST_KEPT, MOST_BYTES, LONGEST_AGE = 50, 2 << 30, 30 * 24 * 3600
ABOUT, CHANGES = "about.json", "changes.json"
# A run that has just ended seals its own journal. Others leave it that long.
_GRACE_SECONDS = 60
# The gate touches the log while the run is writing. A killed run's last write may come this much later.
_LAST_WRITE_NANOSECONDS = 10**9


class About(NamedTuple):
    """The heading of a journal.

    `cause` is "run" or "undo", and `label` the run's program or the number of what was undone. `size` is the
    bytes that the kept files take.
    """

    version: int
    time: float
    cause: str
    label: str
    size: int = 0


class Journal:
    """One journal. Its `number` is 0 until it is sealed, as while its run is under way."""

    def __init__(self, folder: str, about: About) -> None:
        self.folder, self.about = folder, about
        self.number = int(name) if (name := os.path.basename(folder)).isdigit() else 0
        self.ended: int | None = None
        # The journals that had to go, before their time, to make room for this one.
        self.crowded_out: list[Journal] = []

    @functools.cached_property
    def outcome(self) -> JournalOutcome:
        if not self.number:
            return sealing.outcome_of(self.folder, journal.records_in(_lines(self.folder)[1:]), self.ended)
        try:
            with open(f"{self.folder}/{CHANGES}", "rb") as file:
                rows, *rest = json.load(file)
            changes = [Change(path, *(it and FileState(*it) for it in sides)) for path, *sides in rows]
            return JournalOutcome(changes, *rest)
        except (OSError, ValueError, TypeError) as error:
            raise PinfoldError(f"the journal in {self.folder} is damaged: {error}") from None

    @functools.cached_property
    def by_path(self) -> dict[str, Change]:
        return {change.path: change for change in self.outcome.changes}

    def recorded(self) -> set[str]:
        """Each path that an open journal has a record of, whether or not it differs now."""
        return {os.fsdecode(it.path) for it in journal.records_in(_lines(self.folder)[1:]) if it.path}

    def file_of(self, state: FileState) -> str | None:
        """The path of this old content, if the journal has it."""
        return path if os.path.exists(path := f"{self.folder}/{state.content}") else None

    def unkept(self) -> list[str]:
        """The paths whose old content is neither in the journal nor was left at some path."""
        changes, sources, interims, *_ = self.outcome
        known = {*os.listdir(self.folder), *sources}
        paths = [path for path, then, _ in changes if then and then.is_file and then.content not in known]
        return list(dict.fromkeys([*paths, *(path for name, path in interims.items() if name not in known)]))

    def title(self) -> str:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.about.time))
        event = self.about.label if self.about.cause == "run" else f"an undo of run {self.about.label}"
        return f"{f'run {self.number}' if self.number else 'the open run'} ({when}, {printable(event)})"


def _lines(folder: str, most: int = -1) -> list[bytes]:
    with open(f"{folder}/{journal.LOG}", "rb") as file:
        return file.read(most).split(b"\0")


def read(folder: str) -> Journal | None:
    """None for a folder that has no journal yet, or no longer."""
    try:
        if os.path.basename(folder).isdigit():
            with open(f"{folder}/{ABOUT}", "rb") as file:
                fields = json.load(file)
        else:
            version, began, cause, label = os.fsdecode(_lines(folder, 4096)[0]).split(" ", 3)
            fields = {"version": int(version), "time": int(began) / 1e9, "cause": cause, "label": label}
        if fields["version"] > journal.VERSION:
            raise PinfoldError(f"{folder} was written by a newer pinfold. Upgrade pinfold to use it.")
        return Journal(folder, About(**fields))
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _keep_indexes(it: Journal) -> Iterator[str]:
    """Copies git's index as the run left it, so that an undo can tell whether it has only been refreshed."""
    for path, _, now in it.outcome.changes:
        if now and now.is_file and git.is_index(path):
            with contextlib.suppress(OSError), looking.reading(path) as index:
                with open(f"{it.folder}/{now.content}", "xb") as copy:
                    copy_file(index, copy.fileno(), journal.LARGEST_COPY)
                yield now.content


def _seal(it: Journal, even_if_empty: bool) -> Journal | None:
    """Writes a journal's outcome, gives its folder the next number, and drops needless files."""
    if not (it.outcome.changes or it.outcome.interims or even_if_empty):
        remove_tree(os.fsencode(it.folder))
        return None
    needed = {change.then.content for change in it.outcome.changes if change.then and change.then.is_file}
    needed.update(it.outcome.interims, _keep_indexes(it))
    it.outcome = it.outcome._replace(digests=sealing.digests_of(it.outcome.changes))
    names = set(os.listdir(it.folder))
    about = it.about._replace(
        size=sum(os.lstat(f"{it.folder}/{name}").st_blocks for name in names & needed) * 512
    )
    for name, value in ((CHANGES, it.outcome), (ABOUT, about._asdict())):
        with open(f"{it.folder}/{name}", "w") as file:
            file.write(json.dumps(value, separators=(",", ":")))
    store = os.path.dirname(it.folder)
    number = max((int(name) for name in os.listdir(store) if name.isdigit()), default=0) + 1
    while True:
        try:
            os.rename(it.folder, f"{store}/{number}")
            break
        except OSError:
            if not os.path.exists(f"{store}/{number}"):
                raise
            number += 1  # Another run was quicker.
    for name in names - needed - {CHANGES, ABOUT}:
        os.unlink(f"{store}/{number}/{name}")
    sealed = Journal(f"{store}/{number}", about)
    sealed.outcome = it.outcome
    return sealed


def seal(folder: str, was_killed: bool = False, even_if_empty: bool = False) -> Journal | None:
    """Seals a journal and gives it, or None if it has no changes. One in use or on a full disk stays open."""
    if it := read(folder):
        with contextlib.suppress(OSError), open(f"{folder}/{journal.LOG}", "rb") as log:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if was_killed:
                it.ended = os.fstat(log.fileno()).st_mtime_ns + _LAST_WRITE_NANOSECONDS
            return _seal(it, even_if_empty)
    return it


def all_in(store: str, grace: float = _GRACE_SECONDS) -> list[Journal]:
    """Oldest first. Seals those whose writer was killed more than `grace` seconds ago."""
    found = []
    for name in sorted(os.listdir(store)) if os.path.isdir(store) else ():
        folder, is_left = f"{store}/{name}", False
        with contextlib.suppress(OSError):
            is_left = (
                not name.isdigit() and time.time() - os.stat(f"{folder}/{journal.LOG}").st_mtime >= grace
            )
        found.append(seal(folder, was_killed=True) if is_left else read(folder))
    return sorted(filter(None, found), key=lambda it: it.about.time)


def expired(journals: list[Journal], now: float) -> list[Journal]:
    """Of journals given oldest first. The latest run stays, with the undos after it, whatever their size."""
    runs = [index for index, it in enumerate(journals) if it.about.cause == "run" and it.number]
    size = 0
    for index in reversed(range(len(journals))):
        about = journals[index].about
        size += about.size
        is_over = size > MOST_BYTES or len(journals) - index > MOST_KEPT or now - about.time > LONGEST_AGE
        if is_over and runs and index < runs[-1]:
            return [it for it in journals[: index + 1] if it.number]
    return []


@contextlib.contextmanager
def locked(store: str) -> Iterator[None]:
    """One process at a time may undo or prune. Raises BlockingIOError for a second."""
    with journal.closing(os.open(store, os.O_RDONLY)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def prune(store: str, spared: Journal) -> None:
    with contextlib.suppress(OSError, PinfoldError), locked(store):
        known, now = all_in(store), time.time()
        for it in expired(known, now):
            if it.folder != spared.folder:
                remove_tree(os.fsencode(it.folder))
                if it.about.size and it in known[-MOST_KEPT:] and now - it.about.time <= LONGEST_AGE:
                    spared.crowded_out.append(it)


def shown(path: str, workspace: str) -> str:
    return "." if path == workspace else path.removeprefix(workspace.rstrip("/") + "/")


def interim_notes(it: Journal, workspace: str) -> list[str]:
    """Where the versions are that somebody else saved during the run, and that it then destroyed."""
    return [
        printable(
            f"{shown(path, workspace)}, as it was saved outside during the run, is in {it.folder}/{name}"
        )
        for name, path in it.outcome.interims.items()
        if os.path.exists(f"{it.folder}/{name}")
    ]


def _some(paths: list[str], workspace: str) -> str:
    return some(paths, 5, lambda path: printable(shown(path, workspace)))


def warnings(it: Journal, workspace: str) -> list[str]:
    """What the exit summary must say about content that now exists only in a journal, or no longer."""
    lines, limit = [], f"{MOST_BYTES >> 30} GiB"
    if unkept := it.unkept():
        cause = f"over {journal.LARGEST_COPY >> 20} MiB, or changed outside"
        lines.append(f"undo has no copy of {_some(unkept, workspace)}: {cause}")
    if paths := sorted(set(it.outcome.interims.values()) - set(unkept)):
        names = _some(paths, workspace)
        lines.append(f"the run changed what was saved outside while it lasted: {names}. See pinfold diff")
    if it.crowded_out:
        numbers = ", ".join(str(other.number) for other in it.crowded_out)
        lines.append(f"run {numbers} can no longer be undone: a workspace's journals are limited to {limit}")
    if it.about.size > MOST_BYTES:
        lines.append(f"this run's journal is over {limit}, so it lasts only until another run changes a file")
    return lines


def begin(plan: JournalPlan) -> None:
    """Makes an empty journal, which the gate takes over at the run's first change."""
    try:
        with journal.closing(os.open(places.make_private(os.fsdecode(plan.folder)), os.O_PATH)) as folder:
            os.close(journal.Writer(folder, b"%d run %s" % (plan.began, plan.label)).log)
    except OSError as error:
        raise PinfoldError(
            f"no journal can be kept in {os.fsdecode(plan.folder)}: {error.strerror}."
        ) from None


def conclude(folder: str, even_if_empty: bool) -> Journal | None:
    """Seals the journal of a run that has just ended, and prunes the older ones."""
    if it := seal(folder, even_if_empty=even_if_empty):
        prune(os.path.dirname(folder), it)
    return it

"""Finds files that start by themselves in the commits that a run has left, where a checkout would land them.

Such a commit needs no change to the file itself, so the gate has held nothing. Each ref that the run has set
is compared with the commits that the repository's refs named before, and so is each commit on the way there.
"""

import contextlib
import functools
import glob
import itertools
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from fsguard.events import Content
from fsguard.rules.paths import FilePolicy
from pinfold import places
from pinfold.held import refs, reftable
from pinfold.held.commits import Ledger
from pinfold.held.guards import guard_of, would_be_held
from pinfold.held.judge import find_git
from pinfold.held.objects import Commit, Objects
from pinfold.held.staged import checkout_of
from pinfold.held.store import HeldStore
from pinfold.policy.compile.git import find_repository
from pinfold.review import runs
from pinfold.review.runs import Run
from pinfold.undo.entries import Change

_MOST_ENTRIES, _MOST_BASES, _MOST_FILES, _MOST_BETWEEN = 200_000, 200, 50, 2000
_REF_FILE = re.compile(
    r"(?s)(.*?\.git(?:/modules/.+?)?)/((?:worktrees/[^/]+/)?HEAD|packed-refs|refs/.+|reftable/[^/]+)"
)
_LARGEST_REFS = 256 << 20
_TABLES = "reftable/tables.list"
_TIP = re.compile(rb"(?m)^([0-9a-f]{40}(?:[0-9a-f]{24})?)\b(?:[ \t](.*))?")
_GITLINK = 0o160000
_Found = tuple[str, Content | None, Content]


class Planted(NamedTuple):
    """A ref whose commit has files that start by themselves: each path, with its content before and after.

    `change` is that of the ref's file. Unless `is_whole`, the commit may have more than could be read.
    """

    run: Run
    change: Change
    folder: str
    ref: str
    tip: str
    files: list[_Found]
    is_whole: bool

    @property
    def key(self) -> str:
        """What a decision is remembered by. With reftable it may be unknown which run has set the ref."""
        return self.tip if self.change.path.endswith(_TABLES) else self.run.key

    @property
    def name(self) -> str:
        return re.sub("^refs/(heads|remotes|tags)/", "", self.ref)


def _tips(content: Content | None, name: str) -> dict[str, str]:
    """The refs in one file."""
    found = _TIP.findall(content.data) if content else []
    return {os.fsdecode(ref) if name == "packed-refs" else name: tip.decode().lower() for tip, ref in found}


class _Search:
    """Searches one repository's commits for files that start by themselves.

    `left` counts down the entries that the latest search may still look at.
    """

    def __init__(self, objects: Objects, checkout: str, files: FilePolicy) -> None:
        self._objects, self._checkout, self._files = objects, checkout, files
        self._listing = functools.lru_cache(4096)(lambda tree: dict(objects.listing(tree)))
        self.left = 0

    def on_the_way(
        self, tip: Commit, bases: list[str], made: Collection[str], is_own: Callable[[bytes, Content], bool]
    ) -> Iterator[_Found]:
        """What is new in the tip, and then in the `made` commits behind it, which a rebase checks out too."""
        self.left = _MOST_ENTRIES
        yield from self._new_in(tip.tree, bases)
        waiting, seen = list(tip.parents), set[str]()
        while waiting and self.left > 0:
            if (name := waiting.pop()) in seen or name not in made or not (it := self._objects.commit(name)):
                continue
            seen.add(name)
            waiting += it.parents
            parents = [parent.tree for parent in map(self._objects.commit, it.parents[:2]) if parent]
            # Most commits have none, and the bases are many.
            if any(self._new_in(it.tree, parents)):
                for path, old, new in self._new_in(it.tree, [*parents, *bases]):
                    if not is_own(os.fsencode(os.path.relpath(path, self._checkout)), new):
                        yield path, old, new
            self.left = self.left if len(seen) < _MOST_BETWEEN else 0

    def _new_in(self, tree: str, bases: list[str]) -> Iterator[_Found]:
        """The tree's files that start by themselves, and that none of the older trees has."""
        waiting = [(b"", tree, bases)]
        while waiting and self.left > 0:
            prefix, tree, bases = waiting.pop()
            known = list(map(self._listing, dict.fromkeys(bases)))
            for name, entry in self._objects.listing(tree):
                self.left -= 1
                olds = [it[name] for it in known if name in it]
                if entry in olds or entry.mode == _GITLINK:
                    continue
                path = os.path.join(self._checkout, "") + os.fsdecode(prefix + name)
                if stat.S_ISDIR(entry.mode):
                    waiting.append((prefix + name + b"/", entry.name, [it.name for it in olds]))
                    self.left -= len(prefix) // 16
                elif guard := guard_of(self._files, path, stat.S_ISLNK(entry.mode)):
                    old, new = self._objects.content(olds[0]) if olds else None, self._objects.content(entry)
                    if would_be_held(guard, self._files, path, old, new):
                        yield path, old, new


def _is_on_disk(path: str, content: Content, change: Change) -> bool:
    """Whether the commit only records a file that was there, and so is the user's or has been dealt with."""
    with contextlib.suppress(OSError):
        now, stamp = runs.present(path), change.now.stamp if change.now else ""
        is_older = not stamp.isdigit() or os.lstat(path).st_ctime_ns <= int(stamp)
        return bool(now and (now.git_mode, now.data) == (content.git_mode, content.data) and is_older)
    return False


# The tip of each ref that a run has set, before and after. The latter has the change to the ref's file too.
_Moves = tuple[dict[str, str], dict[str, tuple[str, Change]]]


def _in_files(run: Run, changes: dict[str, Change]) -> _Moves:
    before: dict[str, str] = {}
    after: dict[str, tuple[str, Change]] = {}
    # A loose ref outranks a packed one.
    for name, change in sorted(changes.items(), key=lambda item: item[0] != "packed-refs"):
        with contextlib.suppress(OSError):
            before |= _tips(run.old(change, _LARGEST_REFS), name)
        with contextlib.suppress(OSError):
            try:
                new = run.new(change, _LARGEST_REFS)
            except FileNotFoundError:
                new = runs.present(change.path, _LARGEST_REFS)  # The user has built on it since.
            after |= {ref: (tip, change) for ref, tip in _tips(new, name).items()}
    return before, after


def _in_tables(run: Run, folder: str, changes: dict[str, Change], made: Collection[str]) -> _Moves:
    """Git merges its tables all the time, so the run's may be gone. The ledger knows which tips runs made."""

    def as_found(name: str) -> bytes:
        content, change = None, changes.get(f"reftable/{name}")
        with contextlib.suppress(OSError):
            path = f"{folder}/reftable/{name}"
            content = run.old(change, _LARGEST_REFS) if change else runs.present(path, _LARGEST_REFS)
        return content.data if content else b""

    with contextlib.suppress(OSError, ValueError):
        now = {ref: tip for ref, tip in dict(refs.in_tables(folder)).items() if "\0" not in ref}
        before = {ref: tip for ref, tip in now.items() if tip not in made} | dict(reftable.records(as_found))
        return before, {ref: (tip, changes[_TABLES]) for ref, tip in now.items() if tip in made}
    return {}, {}


def _in_repository(
    run: Run, folder: str, changes: dict[str, Change], files: FilePolicy, environ: places.Environ
) -> Iterator[Planted]:
    """The refs that the run set in one git folder whose commits have such files, or cannot be read whole."""
    git = find_git(files, environ)
    ledger = Ledger(environ, re.sub(r"(?s)(?<=\.git)/modules/.*", "", folder), git)
    try:
        made, is_known = ledger.made(folder), True
    except OSError:
        made, is_known = set(), False
    before, after = _in_tables(run, folder, changes, made) if _TABLES in changes else _in_files(run, changes)
    if not (after := {ref: it for ref, it in after.items() if it[0] not in before.values()}):
        return
    workspace, others = os.fsdecode(files.workspace), list(before.values())
    own, store = find_repository(workspace), HeldStore(environ, workspace)
    checkout = own.checkout if own and own.common == folder else checkout_of(folder)
    with contextlib.suppress(OSError, ValueError):
        others += _untouched(folder, changes)
    scratch = places.make_private(places.commits_folder(environ))
    with contextlib.ExitStack() as cleanup:
        objects = Objects(git, scratch, f"{folder}/objects", cleanup)
        search, is_own = _Search(objects, checkout, files), functools.partial(ledger.holds, folder)
        made.difference_update(others)
        for ref, (tip, change) in after.items():
            if tip in others:
                continue
            names = [it for it in dict.fromkeys([before.get(ref), *others]) if it][:_MOST_BASES]
            bases = [it.tree for it in map(objects.commit, names) if it]
            gaps, commit, found = objects.gaps, objects.commit(tip), list[_Found]()
            for path, old, content in search.on_the_way(commit, bases, made, is_own) if commit else ():
                is_listed = any((path, content) == (it[0], it[2]) for it in found)
                if not (is_listed or _is_on_disk(path, content, change) or store.is_approved(path, content)):
                    found.append((path, old, content))
                if len(found) == _MOST_FILES:
                    break
            is_read = objects.gaps == gaps and not objects.has_failed and bool(commit or objects.read(tip)[0])
            is_whole = is_known and is_read and not (commit and search.left <= 0) and len(found) < _MOST_FILES
            if found or not is_whole:
                yield Planted(run, change, folder, ref, tip, found, is_whole)
            if objects.has_failed:
                return


def _untouched(folder: str, changes: dict[str, Change]) -> Iterator[str]:
    """The tips of the branches, tags and detached HEAD that the run has not set."""
    loose = (f"{above}/{name}" for above, _, names in os.walk(f"{folder}/refs") for name in names)
    for path in (f"{folder}/HEAD", *itertools.islice(loose, 5 * _MOST_BASES), f"{folder}/packed-refs"):
        if (name := os.path.relpath(path, folder)) not in changes:
            yield from _tips(runs.present(path, _LARGEST_REFS), name).values()


def in_run(run: Run, files: FilePolicy, environ: places.Environ) -> Iterator[Planted]:
    """A repository that the run has made is left out: its files are named as those of a new folder."""
    by_folder: dict[str, dict[str, Change]] = {}
    made = {it.path for it in run.changes if not it.then}
    for change in run.changes:
        if ".git/" in change.path and (found := _REF_FILE.fullmatch(change.path)) and found[1] not in made:
            by_folder.setdefault(found[1], {})[found[2]] = change
    for folder, changes in by_folder.items():
        if os.path.isdir(f"{folder}/objects"):
            yield from _in_repository(run, folder, changes, files, environ)


def exists(it: Planted) -> bool:
    """False once the user has deleted the ref."""
    with contextlib.suppress(OSError):
        packed = _tips(runs.present(f"{it.folder}/packed-refs", _LARGEST_REFS), "packed-refs")
        return bool(
            it.change.path.endswith(_TABLES) or it.ref in packed or runs.present(f"{it.folder}/{it.ref}")
        )
    return True


def can_move_back(it: Planted) -> bool:
    """Not a ref that shares its file with others, nor one that is checked out: its index would not follow."""
    heads = [f"{it.folder}/HEAD", *glob.glob(f"{glob.escape(it.folder)}/worktrees/*/HEAD")]
    with contextlib.suppress(OSError):
        named = {head.data.strip() for head in map(runs.present, heads) if head}
        is_loose = it.ref.startswith("refs/") and it.change.path.endswith(it.ref)
        return is_loose and b"ref: " + os.fsencode(it.ref) not in named
    return False

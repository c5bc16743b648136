"""Takes a workspace's snapshots, and compares the workspace with one of them."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fsguard.macos.seatbelt.marks import RunFolders
from fsguard.macos.seatbelt.spelling import for_run, respell
from fsguard.rules.paths import FilePolicy
from fsguard.rules.policy import Policy
from pinfold import places
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.held.store import HeldStore, present
from pinfold.undo import entries, git, grants
from pinfold.undo.entries import Change, FileState
from pinfold.undo.progress import Progress
from pinfold.undo.scan import Scan
from pinfold.undo.scope import Scope, Sieve
from pinfold.undo.store import FILE, Heading, Snapshot, SnapshotStore, folder_of, name_of, open_store

MOST_NAMED = 5
AGAIN = "it has changed since the run. `--force` puts it back too"
SHARED = "somebody else may have changed it, so only what has gone is put back. `--force` puts back all"


class Comparison(NamedTuple):
    """How the workspace differs from the snapshot `then`.

    The workspace's present content is in the store, and stays there only if `scan` is added to it.
    """

    then: Snapshot
    newest: Snapshot
    scan: Scan
    changes: list[Change]
    notes: list[str]


def _own_folders(environ: places.Environ) -> list[str]:
    return [os.path.realpath(it) for it in (places.state_folder(environ), places.cache_folder(environ))]


def _scan(
    store: SnapshotStore,
    workspace: str,
    environ: places.Environ,
    sieve: Sieve,
    newest: Snapshot | None,
    then: entries.Manifest | None,
    progress: Progress,
) -> Scan:
    own = _own_folders(environ)
    own_folders = {workspace, *own, *(os.path.relpath(folder, workspace) for folder in own)}
    with progress:
        scan = Scan(sieve, store, progress, newest.manifest.entries if newest else {}, then, own_folders)
        scan.walk(workspace)
    return scan


def notes_on(causes: Mapping[str, str], lead: str) -> list[str]:
    notes = [f"{lead} {printable(path)}: {causes[path]}" for path in sorted(causes)[:MOST_NAMED]]
    return notes + [f"{lead} {len(causes) - MOST_NAMED:,} more"] * (len(causes) > MOST_NAMED)


def _scope(
    workspace: str, include: Sequence[str], files: FilePolicy | None, environ: places.Environ
) -> Scope:
    outside = grants.git_folder(workspace, files) if files else []
    home, spared = os.path.realpath(environ.get("HOME", "/")), (workspace, *outside, *_own_folders(environ))
    return Scope(
        list(include), {}, [], [], outside, *(grants.survey(files, home, spared) if files else ([], {}))
    )


def not_covered(scope: Scope) -> list[str]:
    return notes_on(scope.uncovered, "undo does not cover")


def take(
    workspace: str,
    include: Sequence[str],
    program: str,
    environ: places.Environ,
    say: Callable[[str], None],
    quiet: bool = False,
    files: FilePolicy | None = None,
) -> int:
    """Record the workspace before a run, and give the snapshot's number. `say` hears what was skipped."""
    with open_store(folder_of(environ, workspace), say) as store:
        newest = store.newest()
        covered = newest.manifest.entries.keys() - set(newest.scope.rebuilt or ()) if newest else ()
        sieve = Sieve(_scope(workspace, include, files, environ), covered)
        progress = Progress("snapshot", not quiet)
        manifest = _scan(store, workspace, environ, sieve, newest, None, progress).manifest
        label = printable(os.path.basename(program))[:60]
        number = store.add(time.time(), "run", label, sieve.scope, manifest, newest)
        # Runs that change nothing must not push out the snapshots that differ.
        if newest and newest.heading.cause == "run" and _same(newest, sieve, manifest):
            store.drop_duplicate(newest.heading)
        too_large = store.prune(time.time())
        store.commit()
    if too_large:
        say(f"to stay within 2 GiB, the snapshots up to number {too_large[-1].number} were removed")
    for note in notes_on(manifest.skipped, "the snapshot lacks") + not_covered(sieve.scope) * (not quiet):
        say(note)
    return number


def _meaning(store: SnapshotStore, path: str, state: FileState | None) -> list[int | str] | None:
    """Git rewrites its index whenever it looks at the files, so of that only what is staged counts."""
    if state and state.is_file and git.is_index(path):
        with contextlib.suppress(OSError):
            return [state.mode, name_of(repr(git.staged(b"".join(store.content(state)))).encode())]
    return [state.mode, state.content] if state else None


def _pinned(policy: Policy) -> FilePolicy:
    """The profile's rules but for the denials with `**`, whose files a run can replace with their folders."""
    files = for_run(policy, RunFolders(b"/-/-"), False).files
    main, *vetoes = (
        [it for it in group if not (it.kind.startswith("deny") and b"**" in it.pattern)]
        for group in (files.rules, *files.vetoes)
    )
    return FilePolicy(files.mode, files.workspace, main, vetoes, fold_case=True)


def _is_the_users(change: Change, workspace: str, enforced: FilePolicy, held: HeldStore) -> bool:
    """Whether a file was saved that the profile closes, with content that pinfold has not written for git.

    Nothing else tells who has written a file. The profile may leave a `head` open, and pinfold writes git's.
    """
    path = os.path.join(workspace, change.path)
    if not (change.now and change.now.is_file) or git.folder_of(change.path) or change.path.lower() == "head":
        return False
    with contextlib.suppress(OSError):
        is_closed = enforced.decide("write", respell(os.fsencode(path))).action == "deny"
        return bool(is_closed and (now := present(path)) and not held.is_approved(path, now))
    return False


def note_ending(workspace: str, environ: places.Environ, policy: Policy | None = None) -> None:
    """Record what the last run may have changed, so that an undo can tell it from what the user has done."""
    enforced, held = policy and _pinned(policy), HeldStore(environ, workspace)
    with open_store(folder_of(environ, workspace), lambda _: None) as store:
        found = compare(store, workspace, environ, None, [])
        own = (it for it in found.changes if not (enforced and _is_the_users(it, workspace, enforced, held)))
        ending = {path: _meaning(store, path, now) for path, _, now in own}
        store.roll_back()  # No snapshot has the present content, so nothing would ever remove it.
        store.note_ending(found.then.heading, ending)
        store.commit()


def of_the_run(store: SnapshotStore, found: Comparison) -> list[Change]:
    """The changes to the paths that the snapshot's run changed. If it was not seen to end, all."""
    ending = store.ending(found.then.heading)
    return [change for change in found.changes if ending is None or change.path in ending]


def steps_back(store: SnapshotStore, found: Comparison, force: bool) -> tuple[list[Change], dict[str, str]]:
    """What undoes the snapshot's run, and why each other path of the run's is left."""
    ending, own, scope = store.ending(found.then.heading), of_the_run(store, found), found.then.scope
    again = {it.path for it in own if ending and _meaning(store, it.path, it.now) != ending[it.path]}
    later = again | {it.path for it in found.changes if ending is not None and it.path not in ending}
    left = {} if force else dict.fromkeys(again, AGAIN)

    def git_folder(path: str) -> str:
        return next((it for it in scope.outside if entries.lies_in(path, [it])), git.folder_of(path))

    # Where another checkout may have committed while the run lasted, or the user after it was killed.
    shared = {*scope.outside, *(git_folder(it.path) for it in own if git.is_worktrees(it))}
    if ending is None and scope.rebuilt is not None:
        shared |= {git_folder(it.path) for it in own} - {it.path for it in own if not it.then} - {""}
    # A loose ref that came back would hide the newer, packed one.
    packed = {
        f"{git_folder(path)}/{os.fsdecode(line.partition(b' ')[2])}"
        for path, _, now in own
        if now and now.is_file and path == f"{git_folder(path)}/packed-refs"
        for line in b"".join(store.content(now)).split(b"\n")
    }
    steps = []
    for change in (it for it in own if it.path not in left):
        folder = git_folder(change.path)
        is_lost = not change.now and change.path not in packed
        if force or folder not in shared or folder == change.path or is_lost:
            steps.append(change)
        else:
            left[folder] = SHARED
    needed = git.needed(steps, {*map(git.folder_of, later), *map(git.folder_of, shared)} - {""})
    return [it for it in steps if it.path not in needed], dict.fromkeys(needed.values(), git.IN_USE) | left


def moves_of_head(store: SnapshotStore, steps: Sequence[Change]) -> list[str]:
    """What git's logs say of the commits, checkouts and stashes that these steps take back."""
    found = []
    for path, then, now in steps:
        if git.folder_of(path) and path.endswith(("/logs/HEAD", "/logs/refs/stash")):
            old, new = (b"".join(store.content(it)) if it and it.is_file else b"" for it in (then, now))
            known = set(old.split(b"\n"))
            found += [it.partition(b"\t")[2] for it in new.split(b"\n") if it not in known]
    return [os.fsdecode(it[:200]) for it in found if it]


def _same(snapshot: Snapshot, sieve: Sieve, manifest: entries.Manifest) -> bool:
    if (snapshot.scope, snapshot.manifest.skipped) != (sieve.scope, manifest.skipped):
        return False
    return snapshot.manifest.entries == manifest.entries or not entries.compare(snapshot.manifest, manifest)


def has_snapshots(environ: places.Environ, workspace: str) -> bool:
    return os.path.exists(os.path.join(folder_of(environ, workspace), FILE))


def existing_folder(environ: places.Environ, workspace: str) -> str:
    if not has_snapshots(environ, workspace):
        raise _no_snapshot(workspace)
    return folder_of(environ, workspace)


def _no_snapshot(workspace: str) -> PinfoldError:
    return PinfoldError(f"there is no snapshot of {workspace}, and no journal of a run that changed it.")


def choose(headings: Sequence[Heading], number: int | None, workspace: str) -> Heading:
    """By default the last run's, so that an undo which was cut short is finished by the same command."""
    for heading in reversed(headings):
        if heading.number == number or (number is None and heading.cause == "run"):
            return heading
    if number is None:
        raise _no_snapshot(workspace)
    raise PinfoldError(f"there is no snapshot {number}. `pinfold diff --list` shows those that are kept.")


def relative_path(text: str, cwd: str, workspace: str) -> str:
    """By its spelling, since the links on the way are the sandbox's. Empty for the workspace itself.

    A path outside the workspace stays absolute.
    """
    path = os.path.normpath(os.path.join(cwd, text))
    for folder in reversed([path, *(f"/{each}" for each in entries.lineage(path.lstrip("/")))]):
        if os.path.realpath(folder) == workspace:
            return path[len(folder) :].strip("/")
    return path


def compare(
    store: SnapshotStore, workspace: str, environ: places.Environ, number: int | None, paths: Sequence[str]
) -> Comparison:
    """Scans the workspace, and compares it with a snapshot.

    `paths` are as `relative_path` gives them. Without any, all of it is compared.
    """
    headings = store.headings()
    then = store.load(choose(headings, number, workspace))
    newest = then if then.heading == headings[-1] else store.load(headings[-1])
    sieve = Sieve(then.scope, then.manifest.entries)
    scan = _scan(store, workspace, environ, sieve, newest, then.manifest, Progress("comparing"))
    changes = [
        it
        for it in entries.compare(then.manifest, scan.manifest)
        if _meaning(store, it.path, it.then) != _meaning(store, it.path, it.now)
    ]
    skipped = then.manifest.skipped | scan.manifest.skipped
    if paths and "" not in paths:
        for path in paths:
            if not any(path in known for known in (then.manifest.entries, scan.manifest.entries, skipped)):
                hint = "Check its name; folders that a tool rebuilds are left out."
                hint = f"It is outside the workspace, {workspace}." if os.path.isabs(path) else hint
                raise PinfoldError(f"snapshot {then.heading.number} does not cover {path}. {hint}")
        changes = entries.select(changes, set(paths))
        skipped = {path: cause for path, cause in skipped.items() if entries.lies_in(path, paths)}
    return Comparison(then, newest, scan, changes, notes_on(skipped, "cannot compare"))

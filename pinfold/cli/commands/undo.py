"""`pinfold undo`: takes back what a run changed, by its journal, or goes back to a snapshot."""

import argparse
import os
import time

from pinfold import places
from pinfold.cli.output import complain
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.policy import trust
from pinfold.policy.discovery import find_workspace
from pinfold.undo import choosing, entries, git, history, journals, reverting, wording
from pinfold.undo.entries import Change
from pinfold.undo.progress import Progress
from pinfold.undo.restore import Restorer
from pinfold.undo.store import SnapshotStore, open_store

MOST_LISTED = 40
STEPS = ("remove", "restore", "revert")
MIXED = (
    "A snapshot does not say who made a change, so some of these may be yours. To pick: pinfold undo PATH..."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="*", help="put back only these files and folders")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--run", metavar="N", type=int, help="undo this run, not the last one")
    which.add_argument("--snapshot", metavar="N", type=int, help="go back to this snapshot")
    parser.add_argument("--force", action="store_true", help="also put back what has changed since the run")
    parser.add_argument("-y", "--yes", action="store_true", help="do it without asking")


def main(arguments: argparse.Namespace) -> int:
    workspace = find_workspace(os.getcwd())
    if choosing.is_busy(os.environ, workspace):
        raise PinfoldError("a run is under way in this workspace. Undo once it has ended.")
    known = choosing.all_of(os.environ, workspace)
    if arguments.snapshot is not None or not (it := choosing.choose(known, arguments.run)):
        return to_snapshot(workspace, arguments)
    try:
        with journals.locked(os.path.dirname(it.folder)):
            return by_journal(reverting.Contents(it, known), workspace, arguments)
    except BlockingIOError:
        raise PinfoldError("another undo is under way in this workspace.") from None
    except OSError as error:
        raise PinfoldError(
            f"the undo cannot keep its journal: {error.strerror}. Make a little room."
        ) from None


def by_journal(contents: reverting.Contents, workspace: str, arguments: argparse.Namespace) -> int:
    it = contents.journal
    changes = choosing.changes_at(it, arguments.paths, os.getcwd(), workspace)
    steps, left = reverting.without_unkept(
        reverting.plan(changes, contents, arguments.force), contents, arguments.force
    )
    name(left, "leaving", workspace)
    for note in journals.interim_notes(it, workspace):
        complain(note)
    if not steps:
        print(f"Nothing to undo of {it.title()}.")
        return int(bool(left))
    if not agreed(f"before {it.title()}", listed(choosing.as_shown(steps, workspace)), arguments.yes):
        return 1
    folder = places.new_journal(os.environ, workspace, began := time.time_ns())
    failures = reverting.revert(contents, steps, folder, began, workspace)
    occupied = {path for path, cause in failures.items() if cause is reverting.OCCUPIED}
    name({it: failures[it] for it in occupied if os.path.dirname(it) not in occupied}, "leaving", workspace)
    name(failed := {it: failures[it] for it in failures.keys() - occupied}, "could not put back", workspace)
    print("Undone in part." if left or failed else "Undone.")
    if (saved := journals.seal(folder)) and saved.number:
        print(f"To take this undo back: pinfold undo --run {saved.number}")
    return int(bool(left or failed))


def name(causes: dict[str, str], lead: str, workspace: str) -> None:
    for path in sorted(causes):
        complain(f"{lead} {printable(journals.shown(path, workspace))}: {causes[path]}")


def to_snapshot(workspace: str, arguments: argparse.Namespace) -> int:
    """Undoes a snapshot's run or, with `--snapshot`, all since that snapshot. Gives the exit status."""
    paths = [history.relative_path(path, os.getcwd(), workspace) for path in arguments.paths]
    with open_store(history.existing_folder(os.environ, workspace), complain) as store:
        found = history.compare(store, workspace, os.environ, arguments.snapshot, paths)
        is_whole = arguments.snapshot is not None
        own, left = (found.changes, {}) if is_whole else history.steps_back(store, found, arguments.force)
        changes, kept = without_occupied_folders(found, own)
        for note in (
            *found.notes,
            *history.not_covered(found.then.scope),
            *history.notes_on(kept | left, "leaving"),
        ):
            complain(note)
        if not changes:
            print(f"Nothing to undo since {wording.title(found.then.heading)}.")
        elif not (
            agreed(wording.title(found.then.heading), in_full(store, changes, arguments.yes), arguments.yes)
            and restore(store, workspace, found, changes)
        ):
            return 1
    # A file that the snapshot has, and that cannot be saved as it is now, has not been put back.
    unsaved = found.scan.manifest.skipped.keys() & found.then.manifest.entries.keys()
    return int(
        bool(left) or any(not paths or "" in paths or entries.lies_in(path, paths) for path in unsaved)
    )


def without_occupied_folders(
    found: history.Comparison, own: list[Change]
) -> tuple[list[Change], dict[str, str]]:
    """Of the changes in `own`, a new folder stays if it has something else, or that no snapshot covers."""
    later = {it.path for it in found.changes if it.now} - {it.path for it in own}
    uncovered = (*found.scan.left_out, *found.scan.manifest.skipped, *later)
    occupied = {folder for path in uncovered for folder in entries.lineage(path)}
    kept = {change.path for change in own if not change.then and change.path in occupied}
    tops = [path for path in kept if os.path.dirname(path) not in kept]
    changes = [change for change in own if change.path not in kept]
    newer = {folder for path in later for folder in entries.lineage(path)}
    return changes, {
        it: "it has newer files" if it in newer else "it has files that snapshots leave out" for it in tops
    }


def listed(changes: list[Change], most: int = MOST_LISTED) -> list[str]:
    named = wording.worth_naming(changes)
    more = f"  and {len(named) - most:,} more, which `pinfold diff --names` lists"
    return [f"  {wording.summary(change, STEPS)}" for change in named[:most]] + [more] * (len(named) > most)


def in_full(store: SnapshotStore, changes: list[Change], yes: bool) -> list[str]:
    """Any step back to a snapshot may take the user's own work, so one who is asked is shown them all."""
    files = [it for it in changes if not git.is_object(it.path)]
    lines = [f"  and {count:,} of git's objects"] if (count := len(changes) - len(files)) else []
    lines += (printable(f"  take back  {it}") for it in history.moves_of_head(store, changes))
    return [*listed(files, MOST_LISTED if yes else len(files)), *lines, MIXED]


def agreed(title: str, lines: list[str], yes: bool) -> bool:
    print(f"Back to {title}:", *lines, sep="\n", flush=True)
    if not yes and not trust.can_ask():
        raise PinfoldError("there is no terminal to ask on. To do this, add `--yes`.")
    if not yes and not trust.confirm("Undo these changes?"):
        print("Nothing was changed.")
        return False
    return True


def restore(store: SnapshotStore, workspace: str, found: history.Comparison, changes: list[Change]) -> bool:
    target = str(found.then.heading.number)
    saved = store.add(time.time(), "undo", target, found.then.scope, found.scan.manifest, found.newest)
    store.commit()
    print(f"The present state is saved. To return to it: pinfold undo --snapshot {saved}")
    print("With a path after it, that brings back one file.", flush=True)
    with Progress("restoring") as progress:
        restorer = Restorer(workspace, store.content, found.scan.seen, progress)
        restorer.apply(changes)
    for note in history.notes_on(restorer.failures, "could not put back"):
        complain(note)
    print("Undone in part." if restorer.failures else "Undone.")
    return not restorer.failures

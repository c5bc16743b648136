"""Picks out the changes that will run outside the sandbox later, by the list in configs/runs-later.toml."""

import contextlib
import functools
import json
import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tomli

from fsguard.rules.paths import FilePolicy, PathRule
from fsguard.rules.projects import DEPENDENCIES, Folders
from fsguard.rules.verdict import Verdict
from pinfold.held.guards import guard_of, is_among_dependencies, would_be_held
from pinfold.held.store import LARGEST, Content
from pinfold.policy.discovery import SHIPPED, nearest_holding
from pinfold.review.runs import Run, present
from pinfold.undo.entries import Change, FileState

# These name commits or patches that no ref need lead to. Any `git commit` applies a merge's autostash.
_UNFINISHED = re.compile(
    r"(?s).*/\.git/(?:(?:modules|worktrees)/.+/)?"
    r"(?:MERGE_AUTOSTASH|sequencer/todo|rebase-merge/git-rebase-todo|rebase-apply/last)"
)


class Later(NamedTuple):
    """A run's change that will run later. With `keys`, that is so only for the values of those.

    `changed` are those of them that the run has changed.
    """

    run: Run
    change: Change
    reason: str
    starts_by_itself: bool = False
    keys: Sequence[str] = ()
    changed: Sequence[str] = ()


@functools.cache
def _listed(fold_case: bool) -> tuple[FilePolicy, dict[str, Sequence[str]]]:
    """The list as path rules, and the keys of each rule."""
    with open(os.path.join(SHIPPED, "runs-later.toml"), "rb") as file:
        groups = {pattern: group for group in tomli.load(file)["files"] for pattern in group["match"]}
    rules = [PathRule("deny_write", f"/**/{it}".encode(), it, "", groups[it]["reason"]) for it in groups]
    keys = {pattern: group.get("keys", ()) for pattern, group in groups.items()}
    return FilePolicy("permissive", b"/", rules, fold_case=fold_case), keys


def _values(name: str, content: Content | None, keys: Sequence[str]) -> list[object]:
    text = content.data.decode("utf-8-sig") if content else ""
    document = {} if not content else json.loads(text) if ".json" in name.lower() else tomli.loads(text)

    def inner(table: Any, key: str) -> Any:
        return table.get(key) if isinstance(table, dict) else table

    return [functools.reduce(inner, key.split("."), document) or None for key in keys]


def changed_keys(path: str, old: Content | None, new: Content | None, keys: Sequence[str]) -> list[str]:
    """A link, or a file that cannot be parsed or was not read whole, may hold anything."""
    if any(side and len(side.data) > LARGEST for side in (old, new)):
        return list(keys)
    if not any(side and side.is_link for side in (old, new)):
        with contextlib.suppress(ValueError, RecursionError):
            before, after = (_values(os.path.basename(path), side, keys) for side in (old, new))
            return [key for key, was, now in zip(keys, before, after, strict=True) if was != now]
    return list(keys) * (old != new)


def made_folders(run: Run, files: FilePolicy) -> Folders:
    """As the gate counts them: the new ones, and those that were empty, as a submodule's is."""
    made, added = Folders(most_made=sys.maxsize), {path for path, then, _ in run.changes if not then}
    for above in {os.path.dirname(path) for path in added} - added:
        with contextlib.suppress(OSError), os.scandir(above) as entries:
            if all(entry.path in added for entry in entries):
                made.add(files, os.fsencode(above))
    for path, then, now in run.changes:
        if path.endswith("/.git") and not then:
            made.add(files, os.fsencode(os.path.dirname(path)))
        elif now and now.is_folder and not (then and then.is_folder):
            made.add(files, os.fsencode(path))
    return made


def _leads_to_dependencies(path: str, files: FilePolicy) -> bool:
    target = os.fsencode(os.path.realpath(path)).removeprefix(files.workspace)
    return not DEPENDENCIES.isdisjoint(target.split(b"/")) and not os.path.isfile(path)


def _is_as_in_workspace(path: str, files: FilePolicy) -> bool:
    """Whether a checkout inside the workspace, such as a new worktree, has just what the workspace has."""
    workspace, checkout = os.fsdecode(files.workspace), nearest_holding(".git", os.path.dirname(path))
    with contextlib.suppress(OSError):
        if checkout and checkout.startswith(workspace + "/"):
            its, ours = present(path), present(workspace + path.removeprefix(checkout))
            return bool(its and its == ours and not its.is_link and len(its.data) <= LARGEST)
    return False


def _is_partial_clone(run: Run, change: Change, files: FilePolicy) -> bool:
    """Only a repository that the run has made can have become one unasked."""
    guard = guard_of(files, change.path, False)
    if guard and guard.vetting and guard.vetting.format == "git-config" and not change.then:
        from fsguard.rules.vetting import check, gitkeys

        with contextlib.suppress(OSError, ValueError):
            new = run.new(change, check.LARGEST)
            return bool(new and gitkeys.promisor_refusal(b"", new.data))
        return True
    return False


def judge(run: Run, change: Change, files: FilePolicy, made: Folders) -> Later | None:
    found = _judge(run, change, files, made)
    is_copy = found and made.exempting(files, os.fsencode(change.path)) and not change.then
    return None if is_copy and _is_as_in_workspace(change.path, files) else found


def _judge(run: Run, change: Change, files: FilePolicy, made: Folders) -> Later | None:
    """Why this change will run outside later, or None if it will not.

    In an older folder, a file that starts by itself has landed only as the user's own or at their word.
    """
    path, _, now = change
    inner = os.fsencode(path).removeprefix(files.workspace.rstrip(b"/"))
    if path.endswith("/config") and _is_partial_clone(run, change, files):
        return Later(run, change, "git fetches from this remote unasked, even in `git status`", True)
    if now and _UNFINISHED.fullmatch(path):
        reason = "git was left in mid-command. Going on checks out what this names, held files included"
        return Later(run, change, reason, path.endswith("STASH"))
    # What git keeps for itself is checked as it is written, wherever it lies.
    if not now or now.is_folder or b"/.git/" in inner or is_among_dependencies(files, os.fsencode(path)):
        return None
    if now.is_link and _leads_to_dependencies(path, files):
        return Later(run, change, "it leads to a folder whose settings nobody has seen", True)
    # What a new link leads to was not held while the run changed it.
    if (now.is_link or made.exempting(files, os.fsencode(path))) and (
        guard := guard_of(files, path, now.is_link)
    ):
        is_named = True
        with contextlib.suppress(OSError):
            is_named = would_be_held(guard, files, path, None, run.new(change))
        if is_named:
            return Later(run, change, guard.reason, True)
    listed, keys = _listed(files.fold_case)
    verdict: Verdict | None = listed.decide("write", inner)
    if verdict and verdict.action == "allow":
        verdict = listed.refusal_beneath(inner) if now.is_link else None
    if not verdict:
        return None
    found = Later(run, change, verdict.reason, False, keys[verdict.rule])
    with contextlib.suppress(OSError):
        if found.keys:
            changed = changed_keys(path, run.old(change), run.new(change), found.keys)
            return found._replace(changed=changed) if changed else None
    return found


def _unlisted(run: Run, files: FilePolicy, made: Folders) -> Iterator[Later]:
    """A run can pass a new folder of settings off as a tool's cache."""
    for path in run.left_out:
        guard = made.exempting(files, os.fsencode(path)) and guard_of(files, path, is_link=True)
        if guard and guard.vetting and guard.vetting.covers:
            reason = f"{guard.reason}. It passes for a tool's cache, so its files are not shown"
            yield Later(run, Change(path, None, FileState(stat.S_IFDIR)), reason, True)


def in_run(run: Run, files: FilePolicy) -> list[Later]:
    """Those that start by themselves come first."""
    made = made_folders(run, files)
    found = filter(None, (judge(run, change, files, made) for change in run.changes))
    return sorted(
        [*found, *_unlisted(run, files, made)],
        key=lambda it: (not it.starts_by_itself, it.change.path.count("/")),
    )

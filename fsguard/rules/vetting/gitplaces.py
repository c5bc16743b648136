"""The three ways to send git to another folder: a `.git` file, `commondir` and `core.worktree`."""

import os
import re
from collections.abc import Callable

from fsguard.rules import globs
from fsguard.rules.paths import FilePolicy
from fsguard.rules.verdict import Vetting

Resolve = Callable[[bytes], bytes | None]

_LINK = rb"gitdir: ([^\0-\x1f]+)\n?"
_INNER_GIT_FOLDER = rb"(?:^|/)\.git/(?:modules|worktrees)/[^/]"
_COMMONDIR_PLACE = rb"(?s).*/\.git/(?:(?:modules|worktrees)/.+/)?worktrees/[^/]+/commondir"
# A folder under `worktrees` without a `commondir` is a repository of its own, with config and hooks.
_RUNS_CODE = (b"config", b"config.worktree", b"commondir", b"hooks/pre-commit")


def _destination(file: bytes, text: bytes, resolve: Resolve) -> bytes | None:
    """Where a path written in `file` leads, provided that no link, present or future, can bend it.

    `a/../b` is refused even though it is sound today, since `a` could become a link later.
    """
    if b".." in re.sub(rb"\A(?:\.\./)*", b"", text + b"/").split(b"/"):
        return None
    target = os.path.normpath(os.path.join(os.path.dirname(file), text))
    return target if resolve(target) == target else None


def _is_guarded(folder: bytes, files: FilePolicy) -> bool:
    verdicts = (files.decide("write", folder + b"/" + name) for name in _RUNS_CODE)
    return all(verdict.action != "allow" and verdict.vetting != Vetting("any") for verdict in verdicts)


def link_refusal(path: bytes, content: bytes, files: FilePolicy, resolve: Resolve) -> str | None:
    """Why a `.git` file must not get this content: it may lead only to a protected git folder."""
    link = re.fullmatch(_LINK, content)
    if not link:
        return "a .git file must be the one line `gitdir: PATH`"
    # The text itself must hold the protected names, or moving the file's folder could lose them.
    target = _destination(path, link[1], resolve) if re.search(_INNER_GIT_FOLDER, link[1]) else None
    if not target or not re.search(_INNER_GIT_FOLDER, target):
        return "gitdir must lead straight to a folder under .git/modules or .git/worktrees. Do this outside"
    if not _is_guarded(target, files):
        return "gitdir leads to a folder whose config and hooks are not protected"
    return None


def commondir_refusal(path: bytes, content: bytes, files: FilePolicy) -> str | None:
    """Why a `commondir` must not get this content: it may name only its worktree's own repository."""
    if content not in (b"../..\n", b"../..") or not re.fullmatch(_COMMONDIR_PLACE, path):
        return "commondir may only be the `../..` of a folder under .git/worktrees"
    if not _is_guarded(path.rsplit(b"/", 3)[0], files):
        return "commondir leads to a folder whose config and hooks are not protected"
    return None


def may_be_worktree(config: bytes, value: bytes, files: FilePolicy, resolve: Resolve) -> bool:
    """Whether `core.worktree` may have this value.

    Only a submodule needs `core.worktree`, and its files lie in an ordinary writable folder.
    """
    if not re.search(_INNER_GIT_FOLDER, config) or not value.startswith(b"../"):
        return False
    target = _destination(config, value, resolve)
    if not target or b".git" in target.lower().split(b"/"):
        return False
    checkouts = (config.partition(b"/.git/")[0], files.workspace)
    return (
        any(globs.within(os.path.dirname(target), checkout) for checkout in checkouts)
        and files.decide("write", target).action == "allow"
        and not files.refusal_beneath(target)
    )


def is_nested(path: bytes, workspace: bytes) -> bool:
    """Whether this file of git's belongs to a clone, worktree or submodule that lies in the workspace.

    Such a one may be removed where its content allows. The workspace's own repository may not.
    """
    own = (workspace + b"/.git" + name for name in (b"", b"/config", b"/config.worktree", b"/commondir"))
    return globs.within(path, workspace) and path not in own

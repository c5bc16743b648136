"""Finds a project's `.env` files, and tells the private ones from examples and from those that git tracks.

A launch must not take longer in a larger project. So only a workspace's first launch walks all of it. Later
ones look at the files that are known, and at the top of the project, and the rest is walked during the run.
"""

import collections
import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import Any

from fsguard.rules.policy import may_be_dotenv
from pinfold.errors import PinfoldError
from pinfold.hostile import read_real, stamp
from pinfold.policy.compile.git import pointer

_EXAMPLES = frozenset(
    ("example", "examples", "sample", "template", "tmpl", "tpl", "dist", "defaults", "schema")
)
# Tools fill these with other people's files.
SKIPPED = frozenset((".git", "node_modules", "site-packages", "__pycache__"))
ENTRIES_AT_LAUNCH = 1000
_MOST_GONE = 200
_LARGEST_TRACKED, _LARGEST_INDEX = 1 << 20, 256 << 20


def _words(path: str) -> list[str]:
    return re.findall(r"[a-z]+", os.path.basename(path).lower())


def is_dotenv(name: str) -> bool:
    """`.env`, `.envrc` and such names as `.env.local` or `.env copy`, with editors' drafts of them."""
    if ".env" not in name or not may_be_dotenv(os.fsencode(f"/{name}")):
        return False
    first, *rest = _words(name)
    return first in ("env", "envrc") and _EXAMPLES.isdisjoint(rest)


def git_objects(content: bytes) -> list[bytes]:
    """The ids that git could give this content: in either hash, and with or without CRLF."""
    import hashlib

    return [
        digest(b"blob %d\0%s" % (len(blob), blob), usedforsecurity=False).digest()
        for blob in dict.fromkeys((content, content.replace(b"\r\n", b"\n")))
        for digest in (hashlib.sha1, hashlib.sha256)
        if blob
    ]


def format_of(path: str) -> str:
    return "shell" if os.path.basename(path).startswith(".envrc") else "dotenv"


def walk(top: str, on_folder: Callable[[str], object] = bool) -> Iterator[str | None]:
    """Each dotenv file beneath `top`, the shallowest first, and None for every other entry."""
    waiting = collections.deque([top])
    while waiting:
        on_folder(folder := waiting.popleft())
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        waiting += () if entry.name in SKIPPED else (entry.path,)
                        yield None
                    else:
                        yield entry.path if is_dotenv(entry.name) else None
        except OSError:  # A folder that cannot be listed may still be entered.
            yield from filter(os.path.lexists, usual(folder))


def usual(root: str) -> list[str]:
    """The files that are looked for by name, since a folder may have too many entries to list in time."""
    return [f"{root}/{name}" for name in (".env", ".env.local", ".envrc")]


def find_at_launch(root: str, known: dict[str, Any]) -> set[str]:
    """`known` is this module's part of the memory."""
    entries = walk(root)
    if known.get("root") == root:
        found = {
            *known["paths"],
            *usual(root),
            *(it for it, _ in zip(entries, range(ENTRIES_AT_LAUNCH), strict=False)),
        }
    else:
        found = {*entries}
    paths = set(filter(may_exist, filter(None, found)))
    # What a link leads to is the `.env` file, whatever its name.
    for target in [os.path.realpath(it) for it in paths if os.path.islink(it)]:
        is_projects = target.startswith(f"{root}/") and SKIPPED.isdisjoint(target[len(root) :].split("/"))
        paths |= {target} if is_projects and _EXAMPLES.isdisjoint(_words(target)) else set()
    known["root"] = root
    remember(paths, known)
    if "presumed" in known:
        for path in paths:
            is_private(path, root, known)
        del known["presumed"]
    return paths


def untracked(known: dict[str, Any]) -> set[str]:
    """The files that have been seen untracked."""
    return {path for path, it in known["paths"].items() if it and it["untracked"]}


def may_exist(path: str) -> bool:
    """True also in a folder that cannot be entered: the sandbox may have locked it, and can unlock it."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def remember(paths: set[str], known: dict[str, Any]) -> None:
    """A file that has gone stays known while there is room, since an editor may be about to put it back."""
    old = known.get("paths", {})
    known["paths"] = {path: old.get(path) for path in [*sorted(paths), *old][: len(paths) + _MOST_GONE]}


def checkout_of(path: str, root: str) -> tuple[str, str]:
    """The nearest checkout around a file beneath `root`, and the path of its index."""
    checkout = os.path.dirname(path)
    while checkout != root and not os.path.lexists(f"{checkout}/.git"):
        checkout = os.path.dirname(checkout)
    index = f"{checkout}/.git/index"
    with contextlib.suppress(PinfoldError):
        index = (pointer(f"{checkout}/.git", b"gitdir: ") or f"{checkout}/.git") + "/index"
    return checkout, index


def is_private(path: str, root: str, known: dict[str, Any]) -> bool:
    """Whether this is a file, and not one that git tracks.

    The sandbox can add a name to git's index. So a file that was once seen untracked counts as tracked only
    when the index has its very content, which the sandbox cannot know. A file that is new to `known` needs
    that content once. Where no file is known yet, `presumed` says instead whether they were seen untracked.
    """
    try:
        kind = stat.S_IFMT(os.lstat(path).st_mode)
    except OSError:
        return may_exist(path)
    if kind in (stat.S_IFDIR, stat.S_IFLNK) or os.path.realpath(path) != path:
        return False
    checkout, index = checkout_of(path, root)
    stamps, was = [stamp(path), stamp(index)], known["paths"].get(path)
    if not was or was["stamps"] != stamps:
        has_name, has_content = _look_up(index, os.path.relpath(path, checkout), path)
        if has_name and not (was or "presumed" in known) and stamps[0] and not stamps[0][1]:
            return False  # Any index may have empty content. The verdict waits until the file has some.
        was_untracked = not has_name or (was["untracked"] if was else known.get("presumed", not has_content))
        was = {"stamps": stamps, "untracked": was_untracked, "private": was_untracked and not has_content}
        known["paths"][path] = was
    return bool(was["private"])


def _look_up(index: str, name: str, path: str) -> tuple[bool, bool]:
    """Whether git's index has this name, and whether it has this file's content under any.

    See gitformat-index(5): an entry's path follows its length, in a field whose top four bits are flags. In
    version 4 paths are abbreviated, so there only the content is found.
    """
    encoded, ids = os.fsencode(name), git_objects(read_real(path, _LARGEST_TRACKED) or b"")
    try:
        with open(os.open(index, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = file.read(_LARGEST_INDEX) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""
    except OSError:
        return False, False
    entry = (len(encoded) & 0xFFF).to_bytes(2) + encoded + b"\0"
    return entry in data, any(it in data for it in ids)

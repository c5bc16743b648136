"""Finds a repository in which a run has left objects that are not what their names say.

A checkout trusts those names. So such an object changes what the user's commits land, though no ref moves.
"""

import contextlib
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import IO

from pinfold import places
from pinfold.held.confined import SECONDS, ConfinedGit, empty_repository
from pinfold.held.objects import ask, hash_of
from pinfold.undo.entries import Change

_CHUNK = 1 << 20
_AMONG_OBJECTS = re.compile(r"(?s)(.*?\.git(?:/modules/.+?)?)/(objects(?:/.*)?|refs/replace/.*)")
_LOOSE = re.compile(r"objects/([0-9a-f]{2})/([0-9a-f]{38,62})")
# These have git take one object for another, or look for objects elsewhere.
_DETOURS = ("refs/replace/", "objects/info/alternates")


def _name_of_next(stream: IO[bytes], kind: bytes, size: int, algorithm: str) -> str:
    digest = hashlib.new(algorithm, b"%s %d\0" % (kind, size))
    while part := stream.read(min(size, _CHUNK)):
        digest.update(part)
        size -= len(part)
    return digest.hexdigest() if stream.read(1) == b"\n" else ""


def _are_sound(names: list[str], objects: str, git: ConfinedGit, repository: str, deadline: float) -> bool:
    """Whether these loose objects are what their names say. Git is shown no pack, which it would prefer.

    Git sends all that a file holds, whatever size it claims. So that one file cannot answer for the next,
    each is asked for in turn, and nothing may follow the last.
    """
    with tempfile.TemporaryDirectory(dir=repository) as view:
        for start in {it[:2] for it in names}:
            os.symlink(f"{objects}/{start}", f"{view}/{start}")
        seconds, algorithm = deadline - time.monotonic(), os.path.basename(repository)
        with git.started(["cat-file", "--batch"], repository, objects, seconds, view) as reader:
            assert reader.stdin and reader.stdout
            for name in names:
                if head := ask(reader, name):
                    if _name_of_next(reader.stdout, *head, algorithm) != name:
                        return False
                elif os.path.lexists(f"{objects}/{name[:2]}/{name[2:]}"):  # Or a `git gc` has packed it.
                    return False
            reader.stdin.close()
            return not reader.stdout.read(1) and reader.wait() == 0


def _check_for(folder: str, name: str) -> tuple[str, ...]:
    """The command of git's that verifies a file among the objects, if it is one that a checkout reads."""
    if name.startswith("objects/info/commit-graph"):
        return "commit-graph", "verify"
    if name.startswith("objects/pack/multi-pack-index"):
        return "multi-pack-index", "verify"
    stem, suffix = os.path.splitext(f"{folder}/{name}")
    return (
        ("index-pack", "--verify", f"{stem}.pack")
        if suffix in (".idx", ".pack") and os.path.exists(f"{stem}.idx")
        else ()
    )


def _is_sound(
    folder: str, changes: dict[str, Change], git: ConfinedGit | None, scratch: str, deadline: float
) -> bool:
    if any(not (it.now and it.now.is_file) or name.startswith(_DETOURS) for name, it in changes.items()):
        return False
    loose = [it[1] + it[2] for it in map(_LOOSE.fullmatch, changes) if it]
    checks = {_check_for(folder, name) for name in changes} - {()}
    if not (git and (loose or checks)):
        return not (loose or checks)
    repository, objects = empty_repository(scratch, hash_of(folder)), f"{folder}/objects"
    for words in checks:
        with git.started(words, repository, objects, deadline - time.monotonic()) as check:
            if check.wait():
                return False
    return not loose or _are_sound(loose, objects, git, repository, deadline)


def in_doubt(changes: Sequence[Change], git: ConfinedGit | None, environ: places.Environ) -> Iterator[str]:
    """The git folders whose new objects are forged, or were not verified in time. Not those of new clones."""
    by_folder: dict[str, dict[str, Change]] = {}
    made, deadline = {it.path for it in changes if not it.then}, time.monotonic() + SECONDS
    for it in changes:
        found = it.now and not it.now.is_folder and _AMONG_OBJECTS.fullmatch(it.path)
        if found and found[1] not in made:
            by_folder.setdefault(found[1], {})[found[2]] = it
    for folder, inner in by_folder.items():
        with contextlib.suppress(OSError, ValueError):
            if _is_sound(folder, inner, git, places.make_private(places.commits_folder(environ)), deadline):
                continue
        yield folder

"""Looks at the repository before a run: for a password, and for parts that git could not reach."""

import os
import re
import shlex
from collections.abc import Iterator

from fsguard.rules.paths import Access, FilePolicy
from pinfold.errors import PinfoldError
from pinfold.home.copies import LARGEST_COPY, mask
from pinfold.hostile import read_real
from pinfold.policy.compile.git import Repository, find_repository, object_folders
from pinfold.policy.compile.home import is_written
from pinfold.policy.patterns import quote
from pinfold.policy.settings import Settings
from pinfold.policy.site import within

_MOST_LENDERS = 8
# Most configs have none of these, and are not parsed.
_SUSPECT = rb"(?i)://[^/\s]*:[^/\s]*@|https?://[^/\s]*@|extraheader\s*=|(?:pass(?:word)?|token)\s*="


def examine_repository(settings: Settings) -> list[str]:
    """Notes for the user. Raises PinfoldError if the run must not start."""
    if not settings.home.dotenv_root or not (repository := find_repository(settings.workspace)):
        return []
    _refuse_password(settings.guard.files, repository)
    return closed_parts(settings, repository)


def closed_parts(settings: Settings, repository: Repository) -> list[str]:
    """A note with the line that opens a separate git folder, and the objects that a clone borrows.

    They are never opened unasked: a run can write `alternates`, and a `.git` file can come in an archive.
    """
    files, is_whole = settings.guard.files, repository.checkout == settings.workspace
    borrowers = (repository.common, *_submodules(repository))
    needs: list[tuple[Access, str]] = [("read", it) for own in borrowers for it in _lenders(f"{own}/objects")]
    if not within(repository.folder, settings.home.dotenv_root) and os.path.isfile(
        f"{repository.folder}/HEAD"
    ):
        needs += (("write" if is_whole else "read", it) for it in (repository.folder, repository.common))
    if not (closed := [it for it in dict.fromkeys(needs) if _is_closed(files, *it)]):
        return []
    words = " ".join(f"--{access} {shlex.quote(quote(path))}" for access, path in closed)
    return [
        "git keeps a part of this repository outside the workspace, and will fail inside. "
        f"If you set it up so: `pinfold allow --local {words}`"
    ]


def _is_closed(files: FilePolicy, access: Access, folder: str) -> bool:
    """Whether no rule speaks of it. Of a linked worktree's shared folder, only parts are ever open."""
    path = f"{folder}/objects" if os.path.isdir(f"{folder}/objects") else folder
    verdict = files.decide(access, os.fsencode(path))
    return verdict.action == "deny" and verdict.cause == "unlisted"


def _lenders(own: str) -> list[str]:
    """The folders of objects that `git clone --shared` or `--reference` has left this one to borrow from."""
    found = object_folders(own, lambda it: os.path.isdir(f"{it}/pack"))
    return [it for it in found if it != own][:_MOST_LENDERS]


def _refuse_password(files: FilePolicy, repository: Repository) -> None:
    """A masked copy cannot stand in for git's config, since git inside must be able to change it."""
    for path in map(os.path.realpath, _configs(repository)):
        content = read_real(path, LARGEST_COPY)
        if not (os.access(path, os.R_OK) if content is None else re.search(_SUSPECT, content)):
            continue
        if files.decide("read", os.fsencode(path)).action != "allow" or is_written(files, path):
            continue
        masked, name = mask(path, "git-config"), shlex.quote(os.path.relpath(path))
        if masked.credentials or masked.problem:
            found = f"{masked.problem}, and may have" if masked.problem else "has"
            raise PinfoldError(
                f"{name} {found} a password or token, which the sandbox could read. Take it out, as with "
                "`git remote set-url`, and let a credential helper keep it. "
                f"To hand it over: `pinfold allow --read {name}`."
            )


def _configs(repository: Repository) -> Iterator[str]:
    """The repository's, the worktree's and each submodule's."""
    yield from (f"{repository.common}/config", f"{repository.folder}/config.worktree")
    yield from (f"{folder}/config" for folder in _submodules(repository))


def _submodules(repository: Repository) -> Iterator[str]:
    for folder, inside, names in os.walk(f"{repository.folder}/modules"):
        if "config" in names:
            yield folder
            inside[:] = {"modules"}.intersection(inside)

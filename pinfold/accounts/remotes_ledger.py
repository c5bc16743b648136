"""Remembers which of a repository's remotes the user set, since a run can change `.git/config` too.

Each run looks at the config as it starts and as it ends. What is new at a start is the user's, unless a run
here or in an enclosing folder has been under way since the last look. All else that is new is a run's, for
as long as it stays. A look that finds no file changed parses nothing.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from pinfold import places
from pinfold.atomic import write_atomically
from pinfold.errors import PinfoldError
from pinfold.hostile import stamp
from pinfold.policy.compile import git
from pinfold.policy.discovery import upward
from pinfold.policy.site import within

VERSION = 1
# A file beside the ledger, which each run holds a shared lock on. It is empty once the last has ended well.
_RUNS = ".runs"


def own_repository(workspace: str, environ: Mapping[str, str]) -> git.Repository | None:
    """Not one that keeps the home's dotfiles, nor one that a planted `.git` file or link leads to."""
    found = git.find_repository(workspace)
    if not found or within(os.path.realpath(environ.get("HOME", "/")), found.checkout):
        return None
    return found if within(found.common, found.checkout) or git.grants(found.checkout, found)[1] else None


def _git_folder(workspace: str, environ: Mapping[str, str]) -> str:
    """Worktrees share one config, and so one ledger. A run may make the repository that is not there yet."""
    repository = own_repository(workspace, environ)
    return repository.common if repository else os.path.join(workspace, ".git")


def _ledger_path(folder: str, environ: Mapping[str, str]) -> str:
    # The folder itself is not resolved: a link in its place would lead to another repository's ledger.
    above, name = os.path.split(folder)
    return f"{places.state_folder(environ)}/remotes/{places.workspace_key(above)}-{name[:100]}"


def _load(path: str) -> dict[str, Any] | None:
    try:
        with open(path, "rb") as file:
            stored: dict[str, Any] = json.load(file)
        if stored["v"] == VERSION:
            return stored
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError):
        pass
    return _empty({})  # Nothing that is there now is vouched for.


def _empty(stamps: Mapping[str, None]) -> dict[str, Any]:
    return {"v": VERSION, "stamps": stamps, "read": [], "own": [], "seen": []}


def _runs(folder: str, environ: Mapping[str, str]) -> tuple[bool, int]:
    """Whether a run of that repository is under way or was killed, and when the last began or ended."""
    try:
        status = os.stat(_ledger_path(folder, environ) + _RUNS)
    except FileNotFoundError:
        return False, 0
    return status.st_size > 0, status.st_mtime_ns


def _is_quiet(workspace: str, folder: str, environ: Mapping[str, str], since: int) -> bool:
    """Whether no run that could write the git folder has been under way since then."""
    for above in {*upward(workspace), *upward(os.path.dirname(folder))}:
        theirs = _git_folder(above, environ)
        # A linked worktree's runs are recorded under its common folder as well.
        is_linked = theirs == folder and not within(folder, above)
        for each in {theirs} if is_linked else {theirs, os.path.join(above, ".git")}:
            is_busy, last = _runs(each, environ)
            if is_busy or (each != folder and last and last >= since):
                return False
    return True


def _look(workspace: str, folder: str, environ: Mapping[str, str]) -> tuple[dict[str, Any], bool]:
    """The ledger as it should be now, and whether that differs from the stored one."""
    old = _load(_ledger_path(folder, environ))
    if old and old["stamps"] and all(stamp(path) == was for path, was in old["stamps"].items()):
        return old, False
    if os.path.islink(folder) or not (old or os.path.isdir(folder)):
        return old or _empty({f"{folder}/config": None}), not old
    from pinfold.accounts import remotes_survey

    since = _runs(folder, environ)[1] if old else remotes_survey.made(folder)
    is_quiet = _is_quiet(workspace, folder, environ, since)
    return remotes_survey.updated(old, workspace, folder, since if is_quiet else None) | {"v": VERSION}, True


def own_entries(workspace: str, environ: Mapping[str, str]) -> list[tuple[str, str]]:
    """What the user set, as the pairs of `remotes_survey`. It stays the same while a run is under way."""
    ledger, _ = _look(workspace, _git_folder(workspace, environ), environ)
    return [(kind, value) for kind, value in ledger["own"]]


class RemotesWatch:
    """Updates the ledger of remotes as a run starts and as it ends.

    Make it before the first command starts, and close it once the tree has ended. Where `repository` is kept
    elsewhere, the run could put another in the workspace, so that is watched too.
    """

    def __init__(self, workspace: str, environ: Mapping[str, str]) -> None:
        self.repository = found = own_repository(workspace, environ)
        here = os.path.join(workspace, ".git")
        folders = dict.fromkeys((found.common if found else here, here))
        self._watches = [_Watch(workspace, folder, environ) for folder in folders]

    def close(self) -> None:
        while self._watches:
            self._watches.pop().close()


class _Watch:
    """The two looks at one git folder, and the lock that says that a run is under way there."""

    def __init__(self, workspace: str, folder: str, environ: Mapping[str, str]) -> None:
        self._workspace, self._environ, self._folder = workspace, environ, folder
        self._path = _ledger_path(self._folder, environ)
        try:
            places.make_private(os.path.dirname(self._path))
            self._runs = os.open(self._path + _RUNS, os.O_RDWR | os.O_CREAT, 0o600)
            with self._turn():
                # On a full disk, what is new counts as this run's. Its mark needs no space.
                with contextlib.suppress(OSError, PinfoldError):
                    self._update()
                fcntl.flock(self._runs, fcntl.LOCK_SH)
                os.ftruncate(self._runs, 1)
        except OSError as error:
            raise PinfoldError(
                f"the repository's remotes cannot be recorded in {self._path}: {error.strerror}."
            ) from None

    def close(self) -> None:
        """If this fails or the run is killed, the next run takes all that is new for this one's."""
        with contextlib.suppress(OSError, PinfoldError), self._turn():
            self._update()
            if self._is_alone():
                os.ftruncate(self._runs, 0)
            fcntl.flock(self._runs, fcntl.LOCK_UN)  # Before another run's turn.
        os.close(self._runs)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        descriptor = os.open(os.path.dirname(self._path), os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _is_alone(self) -> bool:
        try:
            fcntl.flock(self._runs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _update(self) -> None:
        ledger, is_changed = _look(self._workspace, self._folder, self._environ)
        if is_changed:
            write_atomically(self._path, json.dumps(ledger).encode())

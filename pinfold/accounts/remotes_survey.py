"""Reads a repository's remotes and submodules from its files, which a run may have written.

An entry is a kind and a value: a "remote" or a "submodule" with its URL, a URL that is only "listed" in
`.gitmodules`, the "email" of the user, or the name of a "default" branch.
"""

import os
import re
from typing import Any

from fsguard.rules.vetting import gitconfig
from pinfold.hostile import Stamp, read_real, stamp
from pinfold.policy.discovery import nearest_holding

LARGEST_FILE, MOST_FILES, DEEPEST_SUBMODULE = 1 << 20, 500, 8
RemoteEntry = tuple[str, str]
# A name that is too long for a user's, or has a password after it.
_LOGIN = rb"^(https?://)(?:[^/]*:[^/]*|[^/]{32,})@"


def made(folder: str) -> int:
    """A time by which the folder was there, in nanoseconds, or 0. No process can set a ctime back."""
    try:
        return min(entry.stat(follow_symlinks=False).st_ctime_ns for entry in os.scandir(folder))
    except (OSError, ValueError):
        return 0


def _settings(path: str) -> list[tuple[str, str]] | None:
    """None if the file cannot be read. Passwords and tokens are left out, so that the ledger keeps none."""
    content = read_real(os.path.realpath(path), LARGEST_FILE)
    try:
        parsed = [] if content is None else gitconfig.parse(content)
    except ValueError:
        return None
    values = ((key, re.sub(_LOGIN, rb"\1", value)) for key, value in parsed if value)
    return None if content is None else [(os.fsdecode(key), os.fsdecode(value)) for key, value in values]


class _Survey:
    """Reads a git folder and its submodules'. `configs` has the entries of each that could be read."""

    def __init__(self, folder: str) -> None:
        self.stamps: dict[str, Stamp | None] = {}
        self.configs: dict[str, set[RemoteEntry]] = {}
        self._read(folder, 0)

    def _is_new(self, path: str) -> bool:
        if path in self.stamps or len(self.stamps) >= MOST_FILES:
            return False
        self.stamps[path] = stamp(path)
        return True

    def _read(self, folder: str, depth: int) -> None:
        if not self._is_new(f"{folder}/config") or (settings := _settings(f"{folder}/config")) is None:
            return
        found = self.configs[folder] = set()
        for key, value in settings:
            section, _, rest = key.partition(".")
            name, _, last = rest.rpartition(".")
            if key == "user.email":
                found.add(("email", value))
            elif section == "submodule" and last == "url" and depth < DEEPEST_SUBMODULE:
                found.add(("submodule", value))
                self._read(f"{folder}/modules/{name}", depth + 1)
            elif section == "remote" and last in ("url", "pushurl"):
                found.add(("submodule" if depth else "remote", value))
                if self._is_new(head := f"{folder}/refs/remotes/{name}/HEAD"):
                    text = os.fsdecode(read_real(os.path.realpath(head), LARGEST_FILE) or b"").strip()
                    if text.startswith(prefix := f"ref: refs/remotes/{name}/"):
                        found.add(("default", text.removeprefix(prefix)[:255]))


def _listed(workspace: str) -> set[RemoteEntry]:
    found = _settings(f"{nearest_holding('.git', workspace)}/.gitmodules") or ()
    return {("listed", value) for key, value in found if key.endswith(".url")}


def updated(old: dict[str, Any] | None, workspace: str, folder: str, since: int | None) -> dict[str, Any]:
    """The ledger after a look. `since` is the time of the last, or None if a run may have written after it.

    `.gitmodules` counts at the first look alone: later, the user's own checkout may bring in a run's commit.
    A config that the last look did not read counts only if it was made since, or a run could hide what it
    wrote. A run's entry stays `seen` when it has gone, since an undo can bring it back. A default branch only
    narrows what is pushed, so any that was ever seen stays.
    """
    survey = _Survey(folder)
    now = {it for entries in survey.configs.values() for it in entries}
    own: set[RemoteEntry] = {(kind, value) for kind, value in old["own"]} if old else set()
    seen: set[RemoteEntry] = {(kind, value) for kind, value in old["seen"]} if old else set()
    kept = now | (seen - own)
    if since is not None and old is None:
        own = now | _listed(workspace)
    elif since is not None and old and folder in survey.configs:
        own = {it for it in own if it in now or it[0] in ("listed", "default")}
        for each, entries in survey.configs.items():
            own |= entries - seen if each in old["read"] or made(each) > since else set()
        if folder not in old["read"] and made(folder) > since:
            own |= _listed(workspace)
    own |= {it for it in now if it[0] == "default"}
    return {"stamps": survey.stamps, "read": list(survey.configs), "own": sorted(own), "seen": sorted(kept)}

"""Where projects' settings are held, and which folders git would take for a repository."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

from fsguard.rules import globs
from fsguard.rules.ancestry import Tops
from fsguard.rules.paths import FilePolicy

# Tools fill these with other people's projects, which nobody opens.
DEPENDENCIES = frozenset(
    (b"node_modules", b"site-packages", b".venv", b"vendor", b"Pods", b"_deps", b".terraform")
)
BARE_CONFIGS = (b"config", b"config.worktree", b"commondir")
# The names that make a folder a bare repository, or that git then obeys, as a zone's marks.
BARE_MARKS = frozenset(b"/%s/" % name for name in (b"head", b"hooks", *BARE_CONFIGS))
_GIT_OPTIONS_WITH_VALUE = ("-c", "-C", "--git-dir", "--work-tree", "--namespace")
_MOST_MADE, _MOST_VACATED = 100_000, 1_000_000


class Folders:
    """What a run has done to the workspace's folders.

    A folder counts as *made* only if its path was not there at launch. So one that the run has removed or
    moved away cannot be put back with new settings in it.
    """

    def __init__(self, most_made: int = _MOST_MADE) -> None:
        self._made, self._most_made = Tops(), most_made
        self._vacated: set[bytes] = set()

    def exempting(self, files: FilePolicy, path: bytes, by_name_only: bool = False) -> bytes | None:
        """The made folder or dependency that this path lies beneath, if any."""
        if not globs.within(path, files.workspace):
            return None
        start = len(files.workspace.rstrip(b"/"))
        places = ((path.find(b"/%s/" % name, start), name) for name in DEPENDENCIES)
        found = [path[: at + 1] + name for at, name in places if at >= 0]
        if not by_name_only and (made := self._made.outermost(path.rpartition(b"/")[0])):
            found.append(made)
        return min(found) if found and files.decide("write", min(found)).action == "allow" else None

    def is_foreign(self, files: FilePolicy, path: bytes) -> bool:
        """Whether the path is outside the workspace or in a dependency, where no repository is looked for."""
        return not globs.within(path, files.workspace) or bool(self.exempting(files, path, by_name_only=True))

    def was_there(self, path: bytes) -> bool:
        """A `__pycache__` counts as a part of the folder around it, since no journal says what it holds."""
        if b"/__pycache__/" in path + b"/":
            return True
        path = path.lower()  # The filesystem may ignore case.
        while path and path not in self._vacated:
            path = path.rpartition(b"/")[0]
        return bool(path) or len(self._vacated) >= _MOST_VACATED

    def add(self, files: FilePolicy, path: bytes) -> None:
        """For a new folder. One such as `.claude` is a part of the project around it."""
        is_plain = self._is_watched(files, path) and not files.refusal_beneath(path)
        if is_plain and not self.was_there(path) and len(self._made.folders) < self._most_made:
            self._made.add(path)

    def remove(self, files: FilePolicy, above: bytes, paths: Iterable[bytes]) -> None:
        """For names that have gone from beneath one folder. Those of files may be among them."""
        if len(self._vacated) < _MOST_VACATED and not self.exempting(files, above + b"/"):
            self._vacated.update(it.lower() for it in paths if it not in self._made.folders)

    def _is_watched(self, files: FilePolicy, path: bytes) -> bool:
        is_inside = path.startswith(files.workspace + b"/") and b"/.git/" not in path
        return is_inside and not self.exempting(files, path + b"/")


def as_in_repository(path: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each folder whose HEAD would make git obey this path, with its equivalent in that folder's `.git`."""
    folder, name = os.path.split(path)
    if name.lower() in (*BARE_CONFIGS, b"hooks"):
        yield folder, b"%s/.git/%s" % (folder, name.lower())
    if folder.lower().endswith(b"/hooks"):
        yield os.path.dirname(folder), b"%s/.git/hooks/%s" % (os.path.dirname(folder), name)


def other_git_folders(files: FilePolicy) -> list[bytes]:
    """Those that are not called `.git`, and so have rules of their own. The outermost come first."""
    configs = (it.pattern for it in files.rules if it.vetting and it.vetting.format == "git-config")
    return sorted({os.path.dirname(base) for base, is_whole in map(globs.base, configs) if is_whole}, key=len)


def is_among(folder: bytes, others: Iterable[bytes]) -> bool:
    return any(globs.within(it, folder) for it in others)


def git_folder_of(path: bytes, others: Iterable[bytes], fold_case: bool = False) -> bytes | None:
    """The outermost git folder that this path lies beneath."""
    above, found, _ = (path.lower() if fold_case else path).partition(b"/.git/")
    return (
        path[: len(above)] + b"/.git"
        if found
        else next((it for it in others if path.startswith(it + b"/")), None)
    )


def git_command(program: str, arguments: Sequence[str]) -> str | None:
    """The subcommand of a process that is git."""
    if os.path.basename(program) != "git":
        return None
    words = itertools.pairwise(arguments)
    return next((it for last, it in words if it[:1] != "-" and last not in _GIT_OPTIONS_WITH_VALUE), "")

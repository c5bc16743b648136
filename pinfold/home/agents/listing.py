"""Lists the user's files that a seed names. Every launch does this, so it opens none of them."""

import os
import stat
from fnmatch import fnmatchcase
from typing import NamedTuple

from pinfold.home.agents.access import PresetReach
from pinfold.policy.settings import AgentFiles
from pinfold.policy.site import within

MOST_FILES = 50_000
_DEEPEST = 32
# A repository's config can hold a token, and an agent makes the others anew.
_LEFT_OUT = (".git", ".system", "__pycache__")
_DEPENDENCIES = ("node_modules", ".venv")


class SeedFile(NamedTuple):
    """One of the user's files that a seed names.

    `path` is free of links, and `stamp` differs whenever the file has changed.
    """

    path: str
    stamp: list[int]
    mode: int


def _may_follow(seed: AgentFiles, name: str, target: str, above: tuple[str, ...]) -> bool:
    """A link such as skills/NAME is the user's. A deeper one may come with a download, and lead to a key.

    So that must stay in its folder, or lead to the same path in another, as a dotfiles manager's links do.
    """
    top = 1 if seed.names else 0
    return len(above) <= top + 1 or target.endswith(name) or any(within(target, it) for it in above[top:])


def list_files(seed: AgentFiles, access: PresetReach, whole: bool) -> dict[str, SeedFile]:
    """Each file by its path beneath the seed, which is empty or starts with a slash.

    Unless `whole`, a folder stands for its contents if it lies at the seed's `depth` or holds dependencies.
    """
    found: dict[str, SeedFile] = {}

    def visit(name: str, path: str, above: tuple[str, ...]) -> None:
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                path = access.resolve(path) or ""
                if not _may_follow(seed, name, path, above):
                    return
                status = os.lstat(path)
            is_summary = not whole and (len(above) == seed.depth or name.endswith(_DEPENDENCIES))
            if stat.S_ISREG(status.st_mode) or is_summary:
                found[name] = SeedFile(
                    path, [status.st_ino, status.st_size, status.st_ctime_ns], status.st_mode
                )
            elif len(above) < _DEEPEST and not any(within(it, path) for it in above):
                for child in sorted(os.listdir(path)):
                    is_named = above or not seed.names or any(fnmatchcase(child, it) for it in seed.names)
                    if is_named and child not in _LEFT_OUT and len(found) < MOST_FILES:
                        visit(f"{name}/{child}", f"{path}/{child}", (*above, path))
        except OSError:
            return  # What is gone, or closed to the user too, is not handed in.

    if os.path.lexists(seed.source) and (top := access.resolve(seed.source)):
        visit("", top, ())
    return found

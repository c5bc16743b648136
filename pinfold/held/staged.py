"""Finds what a run has staged in git's index without writing the file, so that the gate has held nothing."""

import contextlib
import functools
import hashlib
import os
import stat
from collections.abc import Iterator

from pinfold.held import index, refs
from pinfold.held.objects import Objects, TreeEntry, hash_of
from pinfold.policy.compile.git import config_values, pointer

_MOST_EXPANDED = 1_000_000
_UNSETTLED = 0x3000 | 0x4000 << 16  # An entry's stage, and skip-worktree.


def checkout_of(folder: str) -> str:
    """Where the files of a repository, a worktree or a submodule lie, given its git folder."""
    if os.path.basename(os.path.dirname(folder)) == "worktrees" and (link := pointer(f"{folder}/gitdir")):
        return os.path.dirname(link)
    named = dict(config_values(f"{folder}/config", b"worktree")).get(b"core.worktree", "..")
    return os.path.normpath(os.path.join(folder, named))


class Index:
    """The index in a checkout's git `folder`, as it is now. `common` is that of its repository."""

    def __init__(self, folder: str, common: str) -> None:
        self.common, self.checkout = common, checkout_of(folder)
        self._data = refs.read(f"{folder}/index")
        names = (it for it in os.listdir(folder) if it.startswith("sharedindex."))
        self._shared = {name: refs.read(f"{folder}/{name}") for name in names}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (other._data, other._shared) == (self._data, self._shared)

    @functools.cached_property
    def files(self) -> dict[bytes, TreeEntry]:
        """The files and links that are staged."""
        kept = (it for it in self._entries if stat.S_ISREG(it.mode) or stat.S_ISLNK(it.mode))
        return {it.path: TreeEntry(it.mode, it.name) for it in kept}

    @functools.cached_property
    def unsettled(self) -> set[bytes]:
        """The paths that are in conflict, or that a sparse checkout leaves out."""
        with contextlib.suppress(*index.DAMAGE):
            found = index.entries(self._data, self._hash_size)
            return {it.path for it, _ in found if it.flags & _UNSETTLED}
        return set()

    @functools.cached_property
    def _hash_size(self) -> int:
        return hashlib.new(hash_of(self.common)).digest_size

    @functools.cached_property
    def _entries(self) -> set[index.IndexEntry]:
        try:
            return index.staged(self._data, self._hash_size, lambda name: self._shared.get(name, b""))
        except index.DAMAGE as error:
            raise ValueError("the index cannot be parsed") from error

    def since(self, older: "Index | None", objects: Objects) -> Iterator[tuple[bytes, TreeEntry]]:
        """The files and links that a commit could take from this index, and not from the older one.

        Raises ValueError if they cannot all be told.
        """
        seen = set[index.IndexEntry]()
        with contextlib.suppress(ValueError):  # Then all of this one's count as new.
            seen.update(older._entries if older else ())
        waiting = list(self._entries - seen)
        most = len(seen) + len(waiting) + _MOST_EXPANDED
        seen.update(waiting)
        while waiting:
            if len(seen) > most:
                raise ValueError("the index names too many files")
            path, mode, name, _ = waiting.pop()
            if stat.S_ISDIR(mode):
                inner = {
                    index.IndexEntry(os.path.join(path, it), *entry) for it, entry in objects.listing(name)
                }
                waiting += inner - seen
                seen |= inner
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                yield path, TreeEntry(mode, name)


def indexes(top: str) -> dict[str, Index]:
    """By git folder, those of a repository's worktrees and submodules. Raises OSError or ValueError."""
    found = ((it, common) for common in refs.repositories(top) for it in refs.checkouts(common))
    return {folder: Index(folder, common) for folder, common in found if os.path.isdir(folder)}

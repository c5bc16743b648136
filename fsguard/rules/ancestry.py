"""Finds a marked folder at or above a path, in a number of steps that does not grow with the path's depth."""

from collections.abc import Callable

# Of the folders' paths, each with what a dictionary adds to it.
_MOST_BYTES, _ENTRY_BYTES = 8 << 20, 256


class Ancestry:
    """A cache of the outermost marked folder above each path.

    Asks `is_marked` once for each folder. Call `forget` when one of its answers may have changed.
    """

    def __init__(self, is_marked: Callable[[bytes], bool]) -> None:
        self._is_marked = is_marked
        self.forget()

    def forget(self) -> None:
        self._known: dict[bytes, bytes] = {}
        self._room = _MOST_BYTES

    def outermost(self, path: bytes) -> bytes:
        """The first marked folder on the way to this absolute path, which counts too. Empty for none."""
        end = len(path)
        while end > 0 and path[:end] not in self._known:
            end = path.rfind(b"/", 0, end)
        found = self._known.get(path[:end], b"")
        while not found and end < len(path):
            end = len(path) if (slash := path.find(b"/", end + 1)) < 0 else slash
            if (folder := path[:end]) and self._is_marked(folder):
                found = folder
            self._remember(folder, found)
        if end < len(path):
            self._remember(path, found)
        return found

    def includes(self, path: bytes) -> bool:
        return bool(self.outermost(path))

    def _remember(self, folder: bytes, found: bytes) -> None:
        if self._room < 0:
            self.forget()
        self._known[folder] = found
        self._room -= len(folder) + _ENTRY_BYTES


class Tops(Ancestry):
    """An `Ancestry` that marks a set of `folders`, which only `add` and `remove` may change."""

    def __init__(self) -> None:
        self.folders: set[bytes] = set()
        super().__init__(self.folders.__contains__)

    def add(self, folder: bytes) -> None:
        self.folders.add(folder)
        self.forget()

    def remove(self, folders: set[bytes]) -> None:
        if folders:
            self.folders -= folders
            self.forget()

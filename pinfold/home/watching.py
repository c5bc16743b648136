"""Follows a project's `.env` files during a run, by inotify(7)."""

import os
import select
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from pinfold.home import dotenv

_IN_CLOSE_WRITE, _IN_MOVED_FROM, _IN_MOVED_TO, _IN_CREATE, _IN_DELETE = 0x8, 0x40, 0x80, 0x100, 0x200
_IN_Q_OVERFLOW, _IN_IGNORED, _IN_ISDIR = 0x4000, 0x8000, 0x40000000
_IN_ONLYDIR, _IN_DONT_FOLLOW, _IN_MASK_ADD = 0x1000000, 0x2000000, 0x20000000
_ARRIVALS = _IN_CREATE | _IN_MOVED_TO
_CHANGES = _ARRIVALS | _IN_CLOSE_WRITE | _IN_MOVED_FROM | _IN_DELETE
# The user's editors need watches too, and older kernels allow 8,192 in all. The shallowest folders get ours.
MOST_WATCHES = 2048
# Where inotify is refused, or used up, the known files are looked at this often.
_POLL_SECONDS = 0.02
# A process that has had a watch takes some 10 ms longer to exit, so a short run only polls.
_SECONDS_WITHOUT_WATCHES = 0.3
_ENTRIES_BETWEEN_LOOKS = 128
# A walk that never paused would keep Python's lock from the supervisor, for 5 ms after each system call.
_PAUSE_SECONDS = 0.0001
# After so many reads in quick succession, as when an archive is unpacked, events are left to gather.
_FLOOD_READS, _FLOOD_SECONDS = 32, 0.002


class _Watches:
    """An inotify instance. It watches a folder with a dotenv file for changes, and others for new names."""

    def __init__(self, is_used: bool) -> None:
        self.is_used = self.is_whole = is_used
        self._folders: dict[int, str] = {}
        self._flood = 0
        self._descriptor = self._call("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)

    def add(self, folder: str, has_dotenv: bool = False) -> None:
        if has_dotenv or len(self._folders) < MOST_WATCHES:
            mask = (_CHANGES if has_dotenv else _ARRIVALS) | _IN_ONLYDIR | _IN_DONT_FOLLOW | _IN_MASK_ADD
            number = self._call("inotify_add_watch", self._descriptor, os.fsencode(folder) + b"\0", mask)
            self._folders[number] = folder
            self.is_whole &= number >= 0 or not has_dotenv

    def add_index(self, index: str) -> None:
        """A sandbox can choose this path, so no event's path is ever spelt by it."""
        folder, mask = os.fsencode(os.path.dirname(index)), _IN_MOVED_TO | _IN_ONLYDIR | _IN_MASK_ADD
        self._call("inotify_add_watch", self._descriptor, folder + b"\0", mask)

    def events(self, wait: bool) -> Iterator[tuple[int, str]]:
        """Each event's mask and path. The path is empty where any file's verdict may have changed."""
        seconds = (None if self.is_whole else _POLL_SECONDS) if wait else _PAUSE_SECONDS
        if wait and self._flood > _FLOOD_READS:
            time.sleep(_FLOOD_SECONDS)
        began = time.monotonic()
        if not select.select([self._descriptor] if self._descriptor >= 0 else [], [], [], seconds)[0]:
            return
        self._flood = self._flood + 1 if time.monotonic() < began + _FLOOD_SECONDS else 0
        from fsguard.linux.kernel import libc

        for number, mask, name in libc.inotify_events(self._descriptor):
            if mask & _IN_IGNORED:
                self._folders.pop(number, None)
            elif mask & _IN_Q_OVERFLOW or (name == b"index" and not mask & _IN_ISDIR):
                yield mask, ""
            elif number in self._folders and (mask & _IN_ISDIR or b".env" in name):
                yield mask, os.path.join(self._folders[number], os.fsdecode(name))

    def _call(self, name: str, *arguments: int | bytes) -> int:
        if not self.is_used:
            return -1
        from fsguard.linux.kernel import libc

        try:
            return libc.syscall(name, *arguments)
        except OSError:
            return -1


def changes(
    root: str,
    known: set[str],
    follows: bool,
    warm_up: Callable[[], None],
    walking: AbstractContextManager[object],
) -> Iterator[set[str]]:
    """Yields the dotenv files that may have come, gone or changed. A set may be empty.

    Unless it `follows`, it ends after one walk, which is then for the next launch's sake. A run that lasts
    calls `warm_up`. A walk pauses while another thread has the lock `walking`.
    """
    watches, begun = _Watches(is_used=False), time.monotonic()
    walks = [dotenv.walk(root)]
    while walks or follows:
        if follows and not watches.is_used and time.monotonic() > begun + _SECONDS_WITHOUT_WATCHES:
            watches = _Watches(is_used=True)
            for path in known:
                watches.add(os.path.dirname(path), has_dotenv=True)
            walks = [dotenv.walk(root, watches.add)]
            warm_up()
            yield set()
        found, is_due = set(), not walks and not watches.is_whole
        for mask, path in watches.events(wait=not walks):
            if mask & _IN_Q_OVERFLOW:
                walks, is_due = [dotenv.walk(root, watches.add)], True
            elif not path:
                is_due = True
            elif not mask & _IN_ISDIR:
                found |= {path} if dotenv.is_dotenv(os.path.basename(path)) else set()
            elif mask & _ARRIVALS and os.path.basename(path) not in dotenv.SKIPPED:
                walks.append(dotenv.walk(path, watches.add))
        changed = found.copy()
        if is_due:
            found.update(filter(os.path.lexists, dotenv.usual(root)))
        if walks:
            with walking:
                batch = [it for _, it in zip(range(_ENTRIES_BETWEEN_LOOKS), walks[-1], strict=False)]
            found.update(filter(None, batch))
            walks = walks if len(batch) == _ENTRIES_BETWEEN_LOOKS else walks[:-1]
        for path in changed | (found - known):  # A checkout writes its files first, and the index last.
            watches.add_index(dotenv.checkout_of(path, root)[1])
        known |= found
        for path in found:
            watches.add(os.path.dirname(path), has_dotenv=True)
        if found or is_due:
            yield found

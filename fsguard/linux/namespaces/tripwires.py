"""Notices attempts on closed files where the gate sees no reads, at no cost to any other read.

A refused `open` gives no inotify event. But following a symbolic link sets its time of access. So the lid
over a folder of secrets gets a link for each name in the real one, which leads into a closed folder. The
lid cannot be listed, so only a program that names a secret follows one. It fails with EACCES, as before.
A closed folder at the top, such as /mnt, gets the same.

The closed names in the home and in other ways are links too, which `points.py` makes. Each leads through a
second one in memory, since the private home's disk may keep no such times.
"""

import contextlib
import itertools
import os
import stat
import time
from collections.abc import Iterator

from fsguard.events import Event
from fsguard.linux.kernel import libc
from fsguard.linux.layout import PUBLISHED, WIRES, Layout, folders_above
from fsguard.rules.paths import FilePolicy

# A link leads to its own path beneath this folder, by which the gate knows what was meant.
CLOSED = PUBLISHED + b"/closed"
MOST_NAMES, _MOST_LOGGED = 64, 4096
# A command whose arguments name a closed path is logged as it starts, and trips the wire within this time.
_FORETOLD_NANOSECONDS = 2 * 10**9
_LOOKED_FOR = "a program looked for it, or for something in it"


class Tripwires:
    """Sets tripwires on closed names, and tells which were tried. The supervisor has it.

    `published` is a descriptor of that folder, and so a way into the tree's mounts.
    """

    def __init__(self, layout: Layout, files: FilePolicy, published: int) -> None:
        self.files, self._folders = files, dict[bytes, int]()
        self._published, self.is_armed = published, layout.reads == "unwatched"
        self._secrets: set[bytes] = set()
        # For a closed name, the time until which a trip of its wire is no news.
        self._logged: dict[bytes, int] = {}
        secrets = {rule.text for rule in files.rules if rule.origin == "baseline"}
        ends = [*(it.path for it in layout.mounts), *(it.path for it in layout.links)]
        ways = {b"/run", *(it[: it.find(b"/", 1)] for it in ends if b"/" in it[1:])}
        for path, kind, _ in layout.mounts if self.is_armed else ():
            is_top = kind == "closed" and os.path.dirname(path) == b"/" and path not in ways
            if is_top or (kind == "lid" and files.decide("read", path).rule in secrets):
                with contextlib.suppress(OSError):  # A file's lid has no names in it.
                    self._arm(path, published, is_top)

    def _arm(self, path: bytes, published: int, is_top: bool) -> None:
        with os.scandir(path) as entries:
            names = [it.name for it in itertools.islice(entries, MOST_NAMES)]
        if is_top and not 0 < len(names) < MOST_NAMES:
            return  # A name without a link would pass for missing.
        lid = libc.open_without_links(published, b"../.." + path, os.O_PATH | os.O_DIRECTORY)
        self._folders[path] = lid
        if os.fstat(lid).st_dev == os.stat(path).st_dev:
            return
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.basename(CLOSED), 0, dir_fd=published)
        os.chmod(b"/proc/self/fd/%d" % lid, 0o311)
        try:
            for name in names:
                with contextlib.suppress(FileExistsError):  # It is open, and mounted there.
                    os.symlink(CLOSED + path + b"/" + name, name, dir_fd=lid)
                    os.utime(name, (0, 0), dir_fd=lid, follow_symlinks=False)
                    self._secrets.add(path + b"/" + name)
        finally:
            os.chmod(b"/proc/self/fd/%d" % lid, 0o111)

    def disarm(self, target: str) -> None:
        """The gate has reported this path itself, with the process."""
        names = [path := os.fsencode(target), *folders_above(path)]
        self._secrets.difference_update(names)
        if len(self._logged) > _MOST_LOGGED:
            self._logged.clear()
        self._logged |= dict.fromkeys(names, time.time_ns() + _FORETOLD_NANOSECONDS)

    def tripped(self) -> list[Event]:
        """A secret's name comes once in a run, and any other at most once a call."""
        found = []
        for path in sorted(self._secrets):
            folder, name = os.path.split(path)
            with contextlib.suppress(OSError):
                status = os.lstat(name, dir_fd=self._folders[folder])
                if stat.S_ISLNK(status.st_mode) and status.st_atime_ns:  # A later grant replaces the link.
                    self._secrets.remove(path)
                    found.append((path, self.files.decide("read", path)))
        for path in self._followed(b"") if self.is_armed else ():
            found.append((path, self.files.decide("read", path)._replace(reason=_LOOKED_FOR)))
        return [
            Event("read", os.fsdecode(path), "lookup", it, ()) for path, it in found if it.action == "deny"
        ]

    def _followed(self, way: bytes) -> Iterator[bytes]:
        """The closed names at and beneath this way whose wires have been tripped. It sets those again."""
        try:
            folder = os.open(
                os.path.basename(WIRES) + way, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=self._published
            )
        except OSError:
            return
        untouched, tripped = list[bytes](), dict[bytes, int]()
        for name in map(os.fsencode, os.listdir(folder)):
            with contextlib.suppress(OSError):
                if stat.S_ISDIR((status := os.lstat(name, dir_fd=folder)).st_mode):
                    yield from self._followed(way + b"/" + name)
                elif status.st_atime_ns <= status.st_mtime_ns:
                    untouched.append(way + b"/" + name)
                else:
                    tripped[way + b"/" + name] = status.st_atime_ns
                    os.utime(name, (0, 0), dir_fd=folder, follow_symlinks=False)
        os.close(folder)
        # A program that looks at every name, as `ls -l` does, has only listed the folder.
        if len(tripped) < 2 or any(map(self._is_closed, untouched)):
            yield from (path for path, when in tripped.items() if when > self._logged.get(path, 0))

    def _is_closed(self, path: bytes) -> bool:
        """Whether the name still leads to its wire, and is no mount or way."""
        with contextlib.suppress(OSError):
            return os.readlink(b"../.." + path, dir_fd=self._published).startswith(WIRES)
        return False

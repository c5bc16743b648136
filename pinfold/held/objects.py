"""Reads git's objects from a folder that a sandbox can write.

A confined git unpacks them. Each is then checked against its name, so a forged file reads as a missing one.
"""

import contextlib
import hashlib
import os
import re
import stat
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from fsguard.events import Content
from pinfold.held.confined import SECONDS, ConfinedGit, empty_repository
from pinfold.held.store import LARGEST
from pinfold.policy.compile.git import config_values

_LARGEST = 16 << 20
_FORMATS = {40: "sha1", 64: "sha256"}
_DEEPEST_TAG = 8


class Commit(NamedTuple):
    name: str
    tree: str
    parents: tuple[str, ...]
    time: int


class TreeEntry(NamedTuple):
    mode: int
    name: str


def name_of(kind: bytes, data: bytes, like: str) -> str:
    """An object's name, by the hash that gave the name `like`."""
    return hashlib.new(_FORMATS[len(like)], b"%s %d\0%s" % (kind, len(data), data)).hexdigest()


def hash_of(folder: str) -> str:
    """The hash by which a repository names its objects, given its git folder. The last setting counts."""
    named = dict(config_values(f"{folder}/config", b"objectformat")).get(b"extensions.objectformat")
    return "sha256" if named == "sha256" else "sha1"


def ask(reader: "subprocess.Popen[bytes]", name: str) -> tuple[bytes, int] | None:
    """Has `git cat-file --batch` send an object. Gives its type and size, or None if it is missing.

    Raises OSError or ValueError.
    """
    assert reader.stdin and reader.stdout
    os.write(reader.stdin.fileno(), name.encode() + b"\n")
    if (head := reader.stdout.readline(256)).endswith(b" missing\n"):
        return None
    if not (found := re.fullmatch(rb"\w+ (\w+) (\d+)\n", head)):
        raise ValueError("git has failed")
    return found[1], int(found[2])


class Objects:
    """Reads commits, trees and files from one object folder, through a confined git.

    Whatever cannot be read in time, or is not what its name says, is None.
    """

    def __init__(
        self, git: ConfinedGit | None, scratch: str, folder: str, cleanup: contextlib.ExitStack
    ) -> None:
        self._git, self._scratch, self._folder, self._cleanup = git, scratch, folder, cleanup
        self._readers: dict[int, subprocess.Popen[bytes]] = {}
        self._commits: dict[str, Commit | None] = {}
        self._entries: dict[tuple[str, bytes], TreeEntry | None] = {}
        # Whether git has died or run out of time, after which nothing is read.
        self.has_failed = git is None
        # How often something was not read that git might still check out, now or once it has arrived.
        self.gaps = 0

    def commit(self, name: str) -> Commit | None:
        """A tag leads to its commit."""
        if name not in self._commits:
            self._commits[name] = self._read_commit(name)
        return self._commits[name]

    def entry(self, tree: str, path: bytes) -> TreeEntry | None:
        """What a tree has at a relative path."""
        if (tree, path) not in self._entries:
            first, _, rest = path.partition(b"/")
            found = next((it for name, it in self.listing(tree, first) if name == first), None)
            self._entries[tree, path] = self.entry(found.name, rest) if found and rest else found
        return self._entries[tree, path]

    def listing(self, tree: str, sought: bytes = b"") -> Iterator[tuple[bytes, TreeEntry]]:
        """A tree's entries. It may give none if `sought` is not among their names."""
        kind, data = self.read(tree)
        entry, offset = re.compile(rb"(?s)([0-7]{5,6}) ([^\0]+)\0(.{%d})" % (len(tree) // 2)), 0
        if kind == b"tree" and sought + b"\0" in data:
            while found := entry.match(data, offset):
                yield found[2], TreeEntry(int(found[1], 8), found[3].hex())
                offset = found.end()
            self.gaps += offset < len(data)
        self.gaps += kind not in (b"tree", b"blob")

    def content(self, entry: TreeEntry) -> Content:
        """A file or a link, cut just past `LARGEST`."""
        mode = stat.S_IFLNK | 0o777 if stat.S_ISLNK(entry.mode) else entry.mode
        kind, data = self.read(entry.name)
        self.gaps += not kind
        return Content(mode, data[: LARGEST + 1])

    def read(self, name: str) -> tuple[bytes, bytes]:
        """An object's type and content. Both are empty if it is not to be had."""
        if self.has_failed or len(name) not in _FORMATS:
            return b"", b""
        try:
            reader = self._readers.get(len(name)) or self._start(len(name))
            assert reader.stdout
            if not (head := ask(reader, name)):
                return b"", b""
            if head[1] > _LARGEST:
                raise ValueError
            kind, data = head[0], reader.stdout.read(head[1] + 1)[:-1]
        except (OSError, ValueError):
            self.has_failed = True
            return b"", b""
        if name_of(kind, data, name) != name:
            self.gaps += 1
            return b"", b""
        return kind, data

    def _read_commit(self, name: str) -> Commit | None:
        for _ in range(_DEEPEST_TAG):
            kind, data = self.read(name)
            head = data.partition(b"\n\n")[0].decode("latin-1").lower()
            if kind == b"tag" and (target := re.match(r"object ([0-9a-f]+)\n", head)):
                name = target[1]
            elif kind == b"commit" and (
                found := re.match(r"tree ([0-9a-f]+)\n((?:parent [0-9a-f]+\n)*)", head)
            ):
                time = re.search(r"\ncommitter .*> (\d{1,12}) ", head)
                return Commit(name, found[1], tuple(found[2].split()[1::2]), int(time[1]) if time else 0)
            else:
                break
        self.gaps += kind in (b"tag", b"commit")
        return None

    def _start(self, length: int) -> "subprocess.Popen[bytes]":
        assert self._git
        repository = empty_repository(self._scratch, _FORMATS[length])
        started = self._git.started(["cat-file", "--batch"], repository, self._folder, SECONDS)
        self._readers[length] = self._cleanup.enter_context(started)
        return self._readers[length]

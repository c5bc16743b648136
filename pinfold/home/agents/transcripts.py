"""Keeps this project's transcripts the same inside and outside, so that either side can resume a session.

What comes back is hostile input. It is parsed, filtered and written anew, and only ever added to the user's
files: as a new transcript, or at the end of one that has not changed outside meanwhile.
"""

import contextlib
import errno
import hashlib
import os
from collections.abc import Iterator
from typing import Any

from pinfold.home.agents.layouts import SessionLayout, records, spell
from pinfold.hostile import HostileFolder, read_real, stamp
from pinfold.policy.site import within

LARGEST_TRANSCRIPT = 256 << 20
MOST_RETURNED_BYTES, MOST_RETURNED_FILES = 512 << 20, 1000
_HEAD_BYTES = 4 << 20
_FOREIGN = "foreign"


def _mark(state: list[int] | None, content: bytes) -> dict[str, Any]:
    return {"stamp": state, "size": len(content), "hash": hashlib.sha256(content).hexdigest()}


def _added(mark: dict[str, Any], content: bytes) -> bytes | None:
    """What has been added to a file since its mark. None if it has changed in another way."""
    return content[mark["size"] :] if _mark(mark["stamp"], content[: mark["size"]]) == mark else None


def _whole_lines(content: bytes) -> bytes:
    """An agent may be in the middle of the last."""
    return content[: content.rfind(b"\n") + 1]


class Transcripts:
    """Copies transcripts both ways between `source` outside and `inner` in the private home.

    For each, the `ledger` has a mark of both files from when they last said the same. Each then gets only
    what the other has added, since Codex indexes a transcript by byte offsets. The ledger also remembers
    which sessions are other projects', so that each is opened only once.
    """

    def __init__(
        self, layout: SessionLayout, source: str, home: HostileFolder, inner: str, ledger: dict[str, Any]
    ) -> None:
        self._layout, self._home, self._inner, self._ledger = layout, home, inner, ledger
        above, self._top = os.path.split(source)
        self._real = HostileFolder(above)
        self.new: dict[str, list[str]] = {"inside": [], "real": []}  # The keys that each side has just got.

    def hand_in(self) -> None:
        """Copies the user's new and grown transcripts in, but over none that has changed inside."""
        inside = dict(self._layout.find(self._home, self._inner))
        for key, name in self._layout.find(self._real, self._top):
            known, path = self._ledger.get(key), f"{self._real.root}/{name}"
            if known == _FOREIGN or not (known or self._is_ours(key, path)):
                continue
            state = stamp(path)
            if key in inside and (not known or known["real"]["stamp"] == state):
                continue
            if key in inside and known and known["inside"]["stamp"] != self._stamp(inside[key]):
                continue  # It has something that the user's lacks.
            if not (content := _whole_lines(read_real(path, LARGEST_TRANSCRIPT) or b"")):
                continue
            if key in inside and known and (added := _added(known["real"], content)) is not None:
                copy = (self._home.read(inside[key], LARGEST_TRANSCRIPT) or b"") + self._layout.entering(
                    added
                )
            else:
                copy = self._layout.entering(content)
            inner, beside = (
                (inside[key], {}) if key in inside else self._layout.place(self._home, self._inner, key)
            )
            self.new["inside"] += [] if key in inside else [key]
            for each, text in (*beside.items(), (inner, copy)):
                self._home.write(each, text)
            with self._home.opened(os.path.dirname(inner)) as folder:  # Agents sort sessions by this time.
                saved = os.stat(path).st_mtime_ns
                os.utime(os.path.basename(inner), ns=(saved, saved), dir_fd=folder, follow_symlinks=False)
            self._ledger[key] = {
                "name": name,
                "real": _mark(state, content),
                "inside": _mark(self._stamp(inner), copy),
            }

    def carry_back(self) -> Iterator[str]:
        """Yields what the user should be told."""
        room, count = MOST_RETURNED_BYTES, 0
        for key, inner in self._layout.find(self._home, self._inner):
            known, state = self._ledger.get(key) or {}, self._stamp(inner)
            if known == _FOREIGN or (known and state in (known["inside"]["stamp"], known.get("told"))):
                continue
            content = self._home.read(inner, min(room, LARGEST_TRANSCRIPT))
            if content is None or (count := count + 1) > MOST_RETURNED_FILES:
                yield "some sessions are too many, too large or no plain files, so they stay in the sandbox."
                continue
            room -= len(content)
            content = _whole_lines(content)
            if not known:
                self._add(key, content, state)
            elif self._extend(known, content):
                known["inside"] = _mark(state, content)
            else:
                known["told"] = state
                yield f"the session {os.path.basename(key)!a} differs inside and outside. Each keeps its own."

    def _add(self, key: str, content: bytes, state: list[int] | None) -> None:
        folder = self._folder(key, content) or ""
        if folder not in self._layout.starts or not self._layout.may_return(key, folder):
            return
        copy, (name, beside) = self._filtered(content), self._layout.place(self._real, self._top, key)
        with contextlib.suppress(FileExistsError):
            for each, text in (*beside.items(), (name, copy)):
                _create(f"{self._real.root}/{each}", text)
            self.new["real"].append(key)
            real = _mark(stamp(f"{self._real.root}/{name}"), copy)
            self._ledger[key] = {"name": name, "real": real, "inside": _mark(state, content)}

    def _extend(self, known: dict[str, Any], content: bytes) -> bool:
        if (added := _added(known["inside"], content)) is None:
            return False
        if copy := self._filtered(added):
            path = f"{self._real.root}/{known['name']}"
            if (former := read_real(path, LARGEST_TRANSCRIPT)) is None or _added(
                known["real"], former
            ) != b"":
                return False
            _append(path, copy)
            known["real"] = _mark(stamp(path), former + copy)
        return True

    def _filtered(self, content: bytes) -> bytes:
        return spell(filter(None, map(self._layout.returning, records(content))))

    def _folder(self, key: str, content: bytes) -> str | None:
        named = (self._layout.folder_of(key, record) for record in records(content))
        return next((os.path.normpath(it) for it in named if isinstance(it, str)), None)

    def _is_ours(self, key: str, path: str) -> bool:
        folder = None
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            while not folder and file.tell() < _HEAD_BYTES and (line := file.readline(LARGEST_TRANSCRIPT)):
                folder = self._folder(key, line)
        if folder and not within(folder, self._layout.workspace):
            self._ledger[key] = _FOREIGN
        return bool(folder) and key not in self._ledger

    def _stamp(self, inner: str) -> list[int] | None:
        status = self._home.status(inner)
        return [status.st_ino, status.st_size, status.st_ctime_ns] if status else None


def _create(path: str, content: bytes) -> None:
    """Makes a file atomically. Raises FileExistsError rather than replace one."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    draft = f"{os.path.dirname(path)}/.pinfold-{os.urandom(8).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        os.link(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _append(path: str, content: bytes) -> None:
    """In place, not by a rename: an agent outside may have the file open, and would write to the old one."""
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW), "ab", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if file.write(content) != len(content):
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

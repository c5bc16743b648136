"""Finds the files that start by themselves, and tells which of them have arrived since an earlier look.

Seatbelt judges the two ends of a move and not what the moved folder holds. So a run on a Mac can fill a
folder where no name is protected, as in its temp folder, and then move it into the workspace or link to it.
"""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fsguard.events import Content
from fsguard.macos.seatbelt.moves import UNPINNED
from fsguard.macos.seatbelt.spelling import respell
from fsguard.rules import globs
from fsguard.rules.paths import FilePolicy, Position
from fsguard.rules.projects import DEPENDENCIES
from fsguard.rules.verdict import Verdict
from fsguard.rules.vetting import check
from pinfold.held.store import LARGEST, content_in
from pinfold.hostile import entered

# For each path: its inode and time of change, its mode, and its content or a digest of that.
Known = Mapping[str, tuple[str, int, str]]


class ProtectedFile(NamedTuple):
    """A protected file or link. It `is_gits` if it is a `.git`, or lies in a folder that git would obey."""

    path: str
    stamp: str
    content: Content
    verdict: Verdict
    is_gits: bool

    @property
    def form(self) -> str:
        return self.verdict.vetting.format if self.verdict.vetting else ""

    @property
    def entry(self) -> tuple[str, int, str]:
        """The content is kept only where a change is judged against it. A `.env` may hold keys."""
        data, is_needed = self.content.data, self.is_gits or self.form == "package-json"
        text = data.decode("latin-1") if is_needed else hashlib.sha256(data).hexdigest()
        return self.stamp, self.content.mode, text


class _Place(NamedTuple):
    path: bytes
    position: Position
    is_gits: bool = False
    is_foreign: bool = False  # Among dependencies or outside the workspace, where only git's files count.


class Search:
    """One walk of the writable folders. It enters the `scratch` folders only where a link leads there."""

    def __init__(self, files: FilePolicy, scratch: Sequence[bytes], opens_up: bool = False) -> None:
        self.found: list[ProtectedFile] = []
        self.repositories: list[str] = []
        self.unsearched: list[str] = []
        self._files, self._scratch, self._opens_up = files, scratch, opens_up
        self._marks: dict[object, re.Pattern[bytes]] = {}
        grants = (globs.base(it.pattern) for it in files.rules if it.kind == "write")
        others = (path for path, is_whole in grants if is_whole and not globs.within(path, files.workspace))
        # A grant of the whole home or of /tmp would take too long to search.
        roots = [it for it in others if not any(globs.within(it, a) or globs.within(a, it) for a in scratch)]
        waiting = [_Place(it, files.locate(it), b"/.git/" in it + b"/", True) for it in roots]
        waiting.append(_Place(files.workspace, files.locate(files.workspace)))
        seen = set()
        while waiting:
            if (place := waiting.pop()).path not in seen:
                seen.add(place.path)
                with self._trying(os.fsdecode(place.path)):
                    waiting += self._enter(place)

    @contextlib.contextmanager
    def _trying(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            self.unsearched.append(path)

    def _enter(self, place: _Place) -> Iterator[_Place]:
        files, entries = self._files, self._listing(place.path)
        names = {it.name.lower() for it in entries}
        is_bare = b"head" in names and (b"commondir" in names or names >= {b"objects", b"refs"})
        if is_bare and not (place.is_gits or place.is_foreign):
            place = place._replace(position=files.locate(place.path + b"/.git"), is_gits=True)
        marks, plain = self._marks_at(place), files.step(place.position, b"\0")
        for entry in entries:
            name, path = entry.name.lower(), entry.path
            position = files.step(place.position, entry.name) if marks.search(b"/%s/" % name) else plain
            is_gits = place.is_gits or name == b".git"
            if entry.is_dir(follow_symlinks=False):
                if name == b".git" and not place.is_foreign:
                    self.repositories.append(os.fsdecode(path))
                if path not in self._scratch and position.verdicts["read"].action != "deny":
                    yield _Place(path, position, is_gits, place.is_foreign or entry.name in DEPENDENCIES)
                continue
            verdict: Verdict | None = position.verdicts["write"]
            if entry.is_symlink():
                if verdict and verdict.action == "allow" and (is_gits or position is not plain):
                    equivalent = place.path + b"/.git/" + name if is_bare and not place.is_foreign else path
                    verdict = files.refusal_beneath(equivalent, place.is_foreign)
                if os.path.isdir(path) and self.is_scratch(target := os.path.realpath(path)):
                    yield _Place(target, files.locate(target), False, place.is_foreign)
            if verdict and verdict.action != "allow" and (is_gits or not place.is_foreign):
                self._note(os.fsdecode(path), verdict, is_gits and not verdict.is_project_setting)

    def _listing(self, folder: bytes) -> "list[os.DirEntry[bytes]]":
        """Git can enter a folder that cannot be listed."""
        try:
            return list(os.scandir(folder))
        except PermissionError:
            if not (self._opens_up and os.access(folder, os.X_OK)):
                raise
        os.chmod(folder, os.stat(folder).st_mode | stat.S_IRUSR)
        return list(os.scandir(folder))

    def _marks_at(self, place: _Place) -> re.Pattern[bytes]:
        """Matches each name that a rule may tell from any other, which spares most names the rules."""
        if (key := (place.position.pending, place.is_foreign)) not in self._marks:
            marks = {it.lower() for it in place.position.marks(place.is_foreign)}
            self._marks[key] = re.compile(b"|".join(map(re.escape, marks)))
        return self._marks[key]

    def _note(self, path: str, verdict: Verdict, is_gits: bool) -> None:
        if verdict.vetting.format == "any" if verdict.vetting else not is_gits:
            return
        with self._trying(path), entered(os.path.dirname(path)) as folder:
            status = os.lstat(name := os.path.basename(path), dir_fd=folder)
            if self._opens_up and stat.S_ISREG(status.st_mode) and not status.st_mode & stat.S_IRUSR:
                os.chmod(name, status.st_mode | stat.S_IRUSR, dir_fd=folder)  # It could still run.
            if content := content_in(folder, name):
                self.found.append(
                    ProtectedFile(path, f"{status.st_ino}.{status.st_ctime_ns}", content, verdict, is_gits)
                )

    def is_scratch(self, path: bytes) -> bool:
        return any(globs.within(path.lower(), it.lower()) for it in self._scratch)

    def known(self) -> Known:
        return {it.path: it.entry for it in self.found}

    def since(self, known: Known, enforced: FilePolicy) -> Iterator[tuple[ProtectedFile, Content | None]]:
        """Each that a run may have brought, with its earlier content if that was kept.

        The `enforced` rules are the profile's, which keep only the top folder's settings from a move.
        One of git's is known by its inode, since a copy of a config would take its hooks from another place.
        """
        stamps = {it[0] for it in known.values()}
        settings = {(os.path.basename(path), it[2]) for path, it in known.items()}
        for it in self.found:
            (_, mode, text), before = it.entry, known.get(it.path)
            if (
                it.stamp in stamps
                or (before and before[1:] == (mode, text))
                or self._is_pinned(it, known, enforced)
            ):
                continue
            if it.is_gits or (os.path.basename(it.path), text) not in settings:
                is_kept = before and (it.is_gits or it.form == "package-json")
                yield it, Content(before[1], before[2].encode("latin-1")) if before and is_kept else None

    def _is_pinned(self, it: ProtectedFile, known: Known, enforced: FilePolicy) -> bool:
        """Whether the profile lets no run change or replace it, so that a change is the user's."""
        path, own = os.fsencode(it.path), self._files.workspace + b"/.git"
        if not it.is_gits:
            return enforced.decide("write", respell(path)).action != "allow"
        folder = os.path.dirname(it.path).removesuffix("/hooks")
        is_older = f"{folder}/config" in known or f"{folder}/commondir" in known
        is_own = globs.within(path, own) and (is_older or own in (path, os.fsencode(folder)))
        return is_own and it.form != "git-todo" and not re.search(UNPINNED, path, re.IGNORECASE | re.DOTALL)

    def refusal(self, it: ProtectedFile, old: Content | None) -> str | None:
        """Why the change is not harmless, as the gate of Linux would judge it."""

        def resolve(path: bytes) -> bytes | None:
            return None if self.is_scratch(real := os.path.realpath(path)) else real

        if not it.verdict.vetting or it.content.is_link or len(it.content.data) > LARGEST:
            return it.verdict.reason
        path, data = os.fsencode(it.path), old.data if old else None
        try:
            reason = check.refusal(
                it.verdict.vetting, path, data, it.content.data, self._files, resolve, made_by_run=not old
            )
        except RecursionError:  # A long chain of links.
            reason = ""
        if old and it.verdict.vetting.covers and old.git_mode != it.content.git_mode:
            reason = ""
        return reason if reason is None else reason or it.verdict.reason

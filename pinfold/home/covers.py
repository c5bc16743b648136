"""Decides which files read as masked copies in their own place: `.env`, and settings inside toolchains."""

import os
import shlex
import threading
from collections.abc import Callable, Sequence

from fsguard.rules.policy import Cover, drafted
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.home import dotenv
from pinfold.home.copies import Masked, mask
from pinfold.home.memory import Memory
from pinfold.hostile import stamp
from pinfold.policy.compile.home import is_written
from pinfold.policy.settings import Settings, SettingsCopy
from pinfold.policy.site import within

_MOST_NAMED, _MOST_GONE = 4, 64


def _load_masking() -> None:
    """Loading it takes several times as long as covering a file, which lies open meanwhile."""
    from pinfold.home.masking import mask_file

    for format_name in ("dotenv", "shell"):
        mask_file(format_name, b"A_TOKEN='a'\nURL=https://a:b@c/\n", salt="")


class Covers:
    """The covers of one run. The launch finds the files, and a thread follows the host's changes to them.

    `lock` keeps that thread and a reload apart.
    """

    def __init__(self, settings: Settings, memory: Memory) -> None:
        self.lock, self.walking = threading.RLock(), threading.Lock()
        self._settings, self._memory = settings, memory
        self._root = settings.home.dotenv_root
        self._masked = memory.section("masked")
        self._record = Memory(settings.home.folder, settings.home.dotenv_record)
        self._known = self._record.section("dotenv")
        self._known.setdefault("paths", {})
        if "root" not in self._known:  # Before a workspace's first run, the index is the user's own.
            self._known["presumed"] = self._record.is_lost
        self._recorded = dotenv.untracked(self._known)
        self._paths: set[str] = set()
        self._current: tuple[Cover, ...] = ()
        self._is_watching = False

    def look(self) -> None:
        """Finds the `.env` files that there are at launch."""
        if self._root:
            self._paths = dotenv.find_at_launch(self._root, self._known)

    def save(self, must: bool = False) -> None:
        """A record that lacks an untracked file is marked as lost, lest a later run take that for tracked.

        If it `must`, it raises PinfoldError where not even that can be done.
        """
        self._memory.save()
        untracked = dotenv.untracked(self._known)
        if self._root and self._record.save():
            self._recorded = untracked
        elif missing := untracked - self._recorded:
            try:
                self._record.mark_lost()
            except OSError as error:
                if must:
                    name = printable(os.path.relpath(min(missing)))
                    raise PinfoldError(
                        f"pinfold cannot record that {name} is untracked, so a later run could show it "
                        f"unmasked: {error.filename}: {error.strerror}."
                    ) from None

    def untracked(self) -> list[str]:
        """The masked `.env` files, relative to the project's root."""
        return [os.path.relpath(it, self._root) for it in sorted(self._paths) if self._is_private(it)]

    def would_cover(self, path: str) -> bool:
        """Whether a run would mask the file at this real path."""
        if any(copy.source == path for copy in self._settings.home.masked_in_place):
            return True
        *folders, name = path.removeprefix(self._root).split("/")
        is_sought = (dotenv.is_dotenv(name) and dotenv.SKIPPED.isdisjoint(folders)) or path in self._known[
            "paths"
        ]
        return bool(self._root) and within(path, self._root) and is_sought and self._is_private(path)

    def find(self, settings: Settings) -> tuple[Cover, ...]:
        with self.lock:
            self._settings = settings
            before = {it: stamp(os.fsdecode(it.path)) for it in self._current}
            wanted = [*settings.home.masked_in_place]
            private = filter(self._is_private, sorted(self._paths | self._covered()))
            wanted += (SettingsCopy(path, "", dotenv.format_of(path)) for path in private)
            found = {it.path: it for it in map(self._cover, wanted) if it}
            # A cover is dropped only for a file that was there throughout, and needs none.
            gone = [
                it._replace(is_gone=True)
                for it, was in before.items()
                if it.path not in found and not (was and was == stamp(os.fsdecode(it.path)))
            ]
            self._current = (*found.values(), *gone[:_MOST_GONE])
            for path in self._masked.keys() - {copy.source for copy in wanted}:
                del self._masked[path]
            return self._current

    def notes(self) -> list[str]:
        """A masked credential is mentioned once, and a file that is left out each time."""
        notes, fresh = [], []
        for path, known in self._masked.items():
            name = printable(shlex.quote(os.path.relpath(path)))
            if known["content"] is None:
                notes.append(
                    f"{name} {known['problem']}, so it is closed. `pinfold allow --read {name}` opens it."
                )
            elif path in self._paths and not known["told"]:
                fresh.append(name)
            known["told"] = True
        if fresh:
            from pinfold.phrases import some

            notes.append(
                f"credentials in {some(fresh, _MOST_NAMED)} read as stand-ins. "
                f"`pinfold allow --read {fresh[0]}` opens the real file."
            )
        return notes

    def watch(self, apply: Callable[[Sequence[Cover]], None], follows: bool) -> None:
        """From a thread, calls `apply` for each file that is found and, if it `follows`, each change."""
        if self._root and not self._is_watching:
            self._is_watching = True
            threading.Thread(target=self._follow, args=(apply, follows), daemon=True).start()

    def examine(self, path: str, apply: Callable[[Sequence[Cover]], None]) -> None:
        with self.lock:
            if self.would_cover(path) or path in self._covered():
                self._paths |= {path} if self._root and within(path, self._root) else set()
                apply(self.find(self._settings))
                self.save()

    def _follow(self, apply: Callable[[Sequence[Cover]], None], follows: bool) -> None:
        from pinfold.home import watching

        def warm_up() -> None:
            with self.lock:
                if not self._current:
                    return
                apply(self._current)  # A wall starts to watch its covers at this.
            _load_masking()

        for paths in watching.changes(self._root, self._paths.copy(), follows, warm_up, self.walking):
            with self.lock:
                self._paths = set(filter(dotenv.may_exist, self._paths | paths))
                before = self._current
                if self.find(self._settings) != before:
                    apply(self._current)
                dotenv.remember(self._paths, self._known)
                self.save()

    def _covered(self) -> set[str]:
        """The `.env` files that have a cover now."""
        in_place = {copy.source for copy in self._settings.home.masked_in_place}
        return {os.fsdecode(it.path) for it in self._current} - in_place

    def _is_private(self, path: str) -> bool:
        files = self._settings.guard.files
        if files.decide("read", os.fsencode(path)).action != "allow" or is_written(files, path):
            return False
        return dotenv.is_private(path, self._root, self._known)

    def _cover(self, copy: SettingsCopy) -> Cover | None:
        if (now := stamp(copy.source)) is None:
            return Cover(os.fsencode(copy.source), None) if dotenv.may_exist(copy.source) else None
        known = self._masked.get(copy.source)
        if not known or known["stamp"] != now:
            # A draft may be binary, or half written, so it reads as empty.
            is_draft = drafted(os.fsencode(copy.source))
            masked = Masked(b"") if is_draft else mask(copy.source, copy.format, copy.secrets)
            content = None if masked.content is None else masked.content.decode("latin-1")
            is_told = not masked.credentials or bool(known and known["content"] == content and known["told"])
            known = {"stamp": now, "content": content, "problem": masked.problem, "told": is_told}
            if masked.content and (masked.credentials or len(masked.content) != now[1]):
                # Git reads as much as `stat` says, which without namespaces is the real file's size.
                reads = dict.fromkeys((masked.content, masked.content[: now[1]]))
                known["objects"] = [it.hex() for read in reads for it in dotenv.git_objects(read)]
            self._masked[copy.source] = known
        shown = None if known["content"] is None else known["content"].encode("latin-1")
        objects = tuple(f"/{it[2:]}".encode() for it in known.get("objects", ()))
        return Cover(os.fsencode(copy.source), shown, now[-1], objects)

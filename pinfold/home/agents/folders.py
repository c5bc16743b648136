"""Agents' folders during one run: filled before the command starts, and read when the tree has ended."""

import contextlib
import fcntl
import os
import stat
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pinfold.home.agents.access import PresetReach
from pinfold.home.agents.listing import MOST_FILES, SeedFile, list_files
from pinfold.home.memory import MAKER, Memory
from pinfold.hostile import HostileFolder, read_real, stamp
from pinfold.policy.settings import AgentFiles, Settings

if TYPE_CHECKING:
    from pinfold.home.agents.seeds import Seeder

_DEEPEST_MERGE = 4


class Saved(NamedTuple):
    """A key in one of the user's settings files. Without a `stand_in`, its `place` is a gateway's URL."""

    seed: AgentFiles
    name: str
    path: str
    key: str
    stand_in: str
    place: str


def _file_name(inner: str) -> str:
    return inner.replace("%", "%25").replace("/", "%2F")


def _flock(descriptor: int, operation: int) -> bool:
    """False only if another run holds the lock. A filesystem without locks is taken to have one run."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


class AgentFolders:
    """Fills the agents' private folders before a run, and carries their sessions back after it.

    In order: the constructor, `move_in`, after which `saved` is complete, and `close`. `store` is out of the
    tree's reach. It has the ledgers, a lock that runs take in turns, a lock for each folder that its users
    share, and a shelf: a run without an agent's preset moves that agent's folder there, sign-in and all,
    unless another run is using it. Each launch imports only what its changes call for.
    """

    def __init__(self, settings: Settings, store: str, points: Collection[str]) -> None:
        self._plan, self._workspace, self.store = settings.home, settings.workspace, store
        self.access = PresetReach(settings.guard.files, settings.workspace, points)
        self._settings, self.home = settings, HostileFolder(self._plan.folder)
        self._starts = (settings.workspace, self._plan.start)
        self._moves: dict[str, str] = {}
        self._users: dict[str, int] = {}
        self._variables: Mapping[str, str] = {}
        self._gateways = [it for each in settings.proxy.agents.providers for it in each.gateways]
        self._values: dict[Saved, tuple[object, str]] = {}
        self.saved: list[Saved] = []
        self._has_moved_in = False
        self._entries = [it for it in self._plan.agent_files if not self.access.is_shown(it.root)]
        self.notes = [
            f"the policy shows your own ~/{root}, so the agent gets no private one."
            for root in sorted({it.root for it in self._plan.agent_files if it not in self._entries})
        ]
        os.makedirs(f"{store}/shelf", 0o700, exist_ok=True)
        with self._turn() as index:
            self._take_folders(index.section("folders"))

    def move_in(self, home: str, variables: Mapping[str, str]) -> None:
        """`home` is the path at which the tree has the private home. `variables` maps keys to stand-ins."""
        self._variables = variables
        self._moves = {it.real_root: f"{home}/{it.root}" for it in self._entries if it.names}
        self._has_moved_in = True
        self.notes += self._update(self._entries, "launch")

    def value_of(self, saved: Saved) -> str:
        """What the user's file has for this key now, if it is still for the same place. Raises ValueError."""
        now = stamp(saved.path)
        if saved not in self._values or self._values[saved][0] != now:
            found = self._seeder(saved.seed).credentials(saved.name, SeedFile(saved.path, [], 0))
            # A stand-in starts with its value's public prefix, which may have changed.
            same = (
                it for it in found if (it.stand_in[-32:], it.place) == (saved.stand_in[-32:], saved.place)
            )
            self._values[saved] = now, next((it.value for it in same), "")
        return self._values[saved][1]

    def is_news(self, subject: str) -> bool:
        """True the first time that this workspace is asked about a subject."""
        with self._turn() as index:
            is_new, index.section("told")[subject] = subject not in index.section("told"), True
        return is_new

    def inner(self, path: str) -> str:
        """Where the private home has the copy of this file of the user's, if anywhere."""
        return next((it.inner for it in self._entries if it.source == path), "")

    def is_real(self, path: str) -> bool:
        """Whether the agent uses the user's own file, since the policy shows its folder."""
        return any(it.source == path and it not in self._entries for it in self._plan.agent_files)

    def resolve(self, path: str) -> str:
        """The real path, or nothing if the file may not be used on the agent's behalf."""
        real = self.access.resolve(path)
        return real if real and self.access.allows("read", real) else ""

    def read(self, path: str) -> bytes:
        return read_real(self.resolve(path), 1 << 20) or b""

    def close(self) -> list[str]:
        """Gives what the user should be told."""
        said = []
        if self._has_moved_in:
            self._has_moved_in = False
            said = self._update([it for it in self._entries if it.sessions], "end")
        while self._users:
            os.close(self._users.popitem()[1])
        return list(dict.fromkeys(said))

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Memory]:
        lock = os.open(f"{self.store}/turn", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _flock(lock, fcntl.LOCK_EX)
            index = Memory(self._plan.folder, f"{self.store}/index.json")
            yield index
            index.save()
        finally:
            os.close(lock)

    @contextlib.contextmanager
    def _ledger(self, entry: AgentFiles) -> Iterator[dict[str, Any]]:
        memory = Memory(self._plan.folder, f"{self.store}/{_file_name(entry.inner)}.json")
        try:
            yield memory.section("files")
        finally:
            memory.save()

    def _take_folders(self, is_in_home: dict[str, bool]) -> None:
        wanted, shelf = {it.root for it in self._entries}, HostileFolder(f"{self.store}/shelf")
        for root in sorted(wanted | {root for root, is_in in is_in_home.items() if is_in}):
            lock = os.open(f"{self.store}/{_file_name(root)}.lock", os.O_RDWR | os.O_CREAT, 0o600)
            if root in wanted:
                self._users[root] = lock
                _flock(lock, fcntl.LOCK_SH)
                if not is_in_home.get(root):
                    self._move(shelf, self.home, root)
                is_in_home[root] = True
                continue
            try:
                if _flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    self._move(self.home, shelf, root)
                    is_in_home[root] = False
                else:
                    self.notes.append(
                        f"another run in this workspace is using ~/{root}, so this one can read it."
                    )
            finally:
                os.close(lock)

    def _move(self, source: HostileFolder, target: HostileFolder, path: str) -> None:
        """Leaves the wall's mount points where they are. What is in the way is kept, under another name."""
        if not (status := source.status(path)) or path in self.access.points:
            return
        other, (above, name) = target.status(path), os.path.split(path)
        is_shared = any(point.startswith(f"{path}/") for point in self.access.points)
        can_merge = other and stat.S_ISDIR(other.st_mode) and path.count("/") < _DEEPEST_MERGE
        if stat.S_ISDIR(status.st_mode) and (is_shared or can_merge):
            for child in source.names(path):
                self._move(source, target, f"{path}/{child}")
            source.remove(path)
            return
        with source.opened(above) as old, target.opened(above, make=True) as new:
            if other:
                os.rename(
                    name, f".displaced-{os.urandom(4).hex()}-{name[:50]}", src_dir_fd=new, dst_dir_fd=new
                )
            os.rename(name, name, src_dir_fd=old, dst_dir_fd=new)

    def _is_only_user(self, entry: AgentFiles) -> bool:
        is_only = _flock(self._users[entry.root], fcntl.LOCK_EX | fcntl.LOCK_NB)
        _flock(self._users[entry.root], fcntl.LOCK_SH)
        return is_only

    def _stamp_inside(self, inner: str) -> list[int] | None:
        status = self.home.status(inner)
        return [status.st_ino, status.st_size, status.st_mtime_ns] if status else None

    def _update(self, entries: list[AgentFiles], moment: str) -> list[str]:
        """`moment` is "launch" or "end". A failure with one entry leaves the others to be done."""
        said: list[str] = []
        try:
            with self._turn() as index:
                for entry in entries:
                    known = index.section("entries").setdefault(entry.inner, {})
                    try:
                        if entry.sessions:
                            said += self._sessions(entry, known, moment)
                        else:
                            said += self._seed(entry, known)
                            self.saved += [Saved(entry, *it) for it in known["saved"]]
                    except OSError as error:
                        said.append(
                            f"{entry.source} and its copy in the sandbox may differ: {error.strerror}."
                        )
                    except (ValueError, RecursionError):
                        said.append(f"the sandbox's copy of {entry.source} is damaged, and is left as it is.")
        except OSError as error:
            said.append(f"the agent's folder cannot be kept up to date: {error.strerror}.")
        return list(dict.fromkeys(said))

    def _seeder(self, seed: AgentFiles) -> "Seeder":
        from pinfold.home.agents.seeds import Seeder

        return Seeder(
            seed, self.home, self.access, self._workspace, self._moves, self._variables, self._gateways
        )

    def _seed(self, seed: AgentFiles, known: dict[str, Any]) -> list[str]:
        """Brings one seed's copies up to date, unless the `known` stamps show no change. Gives any notes."""
        # Few files depend on the keys, and a plugin's thousands are not copied anew for one.
        keys = ([it[-8:] for it in self._variables] if seed.secrets else [], self._gateways)
        recipe = f"{zlib.crc32(ascii((MAKER, seed, self._moves, keys)).encode()):x}"
        outline = list_files(seed, self.access, whole=False)
        users = [recipe, {name: found.stamp for name, found in outline.items()}]
        inside = self._stamp_inside(seed.inner)
        is_lost = not inside and known.get("was_made", False)
        is_touched = bool(seed.set) and inside != known.get("inside")
        if users == known.get("users") and not is_lost and not is_touched:
            return list(known["notes"])
        with self._ledger(seed) as ledger:
            if is_lost:
                ledger.clear()
            elif seed.set and "" in ledger:
                ledger[""]["from"] = None
            files = list_files(seed, self.access, whole=True)
            notes = list(self._seeder(seed).update(files, ledger, recipe))
            known["saved"] = [it for file in ledger.values() for it in file.get("saved", ())]
        if len(files) >= MOST_FILES:
            notes.append(f"{seed.source} has over {MOST_FILES} files, so the sandbox does without the rest.")
        elif not files and os.path.exists(seed.source) and not self.access.resolve(seed.source):
            notes.append(f"{seed.source} is left out, as it leads through a link that a sandbox can change.")
        now = self._stamp_inside(seed.inner)
        known |= {
            "users": users,
            "notes": [it for it in notes if it.startswith(seed.source)],
            "was_made": bool(now),
            "inside": now,
        }
        return notes

    def _sessions(self, entry: AgentFiles, known: dict[str, Any], moment: str) -> list[str]:
        source = self.access.resolve(entry.source)
        if not source or not self.access.allows("read", source) or self.access.is_shown(entry.inner):
            return []
        may_write = self.access.allows("write", source)
        if entry.sessions == "opencode":
            self._database(entry, source, known, {"back": may_write, "in": moment == "launch"})
            return []
        from pinfold.home.agents import layouts, transcripts

        layout = layouts.LAYOUTS[entry.sessions](self._starts)
        with self._ledger(entry) as ledger:
            sessions = transcripts.Transcripts(layout, source, self.home, entry.inner, ledger)
            # At a launch, this finds what a run that was killed has left.
            said = list(sessions.carry_back()) if may_write else []
            if moment == "launch":
                sessions.hand_in()
        if entry.sessions == "codex":
            for side, keys in sessions.new.items():
                known[side] = sorted([*known.get(side, []), *keys])[:1]
            self._reindex(entry, source, known)
        return said

    def _reindex(self, entry: AgentFiles, source: str, first: dict[str, list[str]]) -> None:
        """`first` has, for each side, the earliest session that Codex's index there may lack."""
        if not (first["real"] or first["inside"]):
            return
        from pinfold.home.agents.databases import reindex_codex

        if first["real"]:
            folder, name = os.path.split(source)
            reindex_codex(HostileFolder(folder), name, first["real"][0], self._settings, is_hostile=False)
            first["real"] = []
        if first["inside"] and self._is_only_user(entry):
            reindex_codex(self.home, entry.inner, first["inside"].pop(), self._settings, is_hostile=True)

    def _database(
        self, entry: AgentFiles, source: str, known: dict[str, Any], wanted: dict[str, bool]
    ) -> None:
        def state() -> list[object]:
            return [(stamp(source + it), self._stamp_inside(entry.inner + it)) for it in ("", "-wal")]

        if (
            not os.path.isfile(source)
            or known.get("state") == ascii(state())
            or not self._is_only_user(entry)
        ):
            return
        from pinfold.home.agents import opencode

        with self._ledger(entry) as ledger:
            directions = [name for name, is_wanted in wanted.items() if is_wanted]
            opencode.exchange(
                source, self.home, entry.inner, self._starts, ledger, directions, self._settings
            )
        known["state"] = ascii(state()) if wanted["in"] else ""

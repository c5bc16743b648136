"""The private home's part in a run, from before the wall is raised until the tree has ended."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fsguard.rules import globs
from fsguard.rules.policy import Policy
from fsguard.wall import Uptake, Wall
from pinfold import places
from pinfold.errors import PinfoldError
from pinfold.home.copies import Copier
from pinfold.home.covers import Covers
from pinfold.home.memory import Memory
from pinfold.home.repository import examine_repository
from pinfold.hostile import HostileFolder
from pinfold.policy.compile.home import is_written
from pinfold.policy.settings import Settings

if TYPE_CHECKING:
    from pinfold.home.agents.folders import AgentFolders

IN_USE = "in-use"


class RunHome:
    """Furnishes the workspace's private home, and keeps the masked files covered while the run lasts.

    In order: the constructor, `guard` for the wall, `move_in` once that is up, `watch` once a command runs,
    `update` at each reload, and `close`. `notes` are for the user, and complete after `move_in`.
    `remarks` are for the end of the run.
    """

    def __init__(self, settings: Settings) -> None:
        self.notes: list[str] = []
        self.remarks: list[str] = []
        self._usual, self._plan = settings, settings.home
        self._lock, self._is_alone = -1, False
        self.agents: AgentFolders | None = None
        self.notes += examine_repository(settings)
        try:
            self._settings = settings = self._claim(settings)
            self.folder, store = HostileFolder(self._plan.folder), os.path.dirname(self._plan.folder)
            self.memory = Memory(self._plan.folder)
            self._covers = Covers(settings, self.memory)
            self._covers.look()
            self._prepare()
            self._take_agents_folders(os.path.join(store, "agents"))
        except OSError as error:
            self.close()
            raise _cannot_prepare(error, self._plan.folder) from None

    def guard(self, settings: Settings) -> Policy:
        """The policy for the wall, with a cover on each file that is masked in place."""
        settings = self._placed(settings)
        return settings.guard._replace(covers=self._covers.find(settings))

    def move_in(self, wall: Wall, environ: Mapping[str, str]) -> dict[str, str]:
        """Does what depends on the wall. Gives the tree's variables, beyond the settings' own."""
        variables, wall.on_temp = {}, self._keep_leftovers
        if self._plan.variables:
            from pinfold.home.masking import mask_variable

            for name, value in self._plan.variables.items():
                variables[name] = mask_variable(name, value, salt=self._plan.folder).value
        variables |= dict(self._settings.environment.items() - self._usual.environment.items())
        if self._plan.is_private and not wall.mounts_home:
            variables["HOME"] = self._plan.folder
            self._link(self._settings.guard)
        if self.agents:
            from egress.inspect.secrets import stand_in

            providers = self._settings.proxy.agents.providers
            keys = {name: environ[name].strip() for it in providers for name in it.variables}
            self.agents.move_in(
                self._plan.real if self._plan.is_private and wall.mounts_home else self._plan.folder,
                {value: stand_in(name, "", value) for name, value in keys.items()},
            )
            self.notes += self.agents.notes
        if self._plan.instructions:
            from pinfold.home.agents.instructions import tell

            home = self._plan.real if self._plan.is_private and wall.mounts_home else self._plan.folder
            try:
                variables |= tell(self._plan.instructions, self.folder, home, _points(self._settings.guard))
            except OSError as error:
                self.notes.append(f"the agent cannot be told that it is in pinfold: {error.strerror}.")
        self.notes += self._covers.notes()
        self._covers.save(must=True)
        return variables

    def withheld(self) -> list[str]:
        """A note on the caller's variables that do not pass. A workspace is told of each only once."""
        with self._covers.lock:
            told = self.memory.section("withheld")
            if not (fresh := set(self._usual.withheld) - told.keys()):
                return []
            told |= dict.fromkeys(fresh)
            self.memory.save()
        from pinfold.home.variables import wanted
        from pinfold.phrases import some

        names = wanted(self._usual, fresh)
        return [
            f"the sandbox lacks your {some(names, 4)}. `pinfold allow --env {first}` passes a variable."
            for first in names[:1]
        ]

    def watch(self, wall: Wall) -> None:
        self._covers.watch(wall.cover, wall.follows_covers)

    def undisturbed(self) -> contextlib.AbstractContextManager[object]:
        """Pauses the walk for `.env` files, which makes another thread's system calls four times as slow."""
        return self._covers.walking

    def examine(self, path: str, wall: Wall) -> None:
        """Covers this file now if it needs that, for a wall that has a read of it waiting."""
        self._covers.examine(path, wall.cover)

    def update(self, settings: Settings, wall: Wall) -> Uptake:
        """As `Wall.update`."""
        if settings.home.is_private != self._plan.is_private:
            return "part"
        with self._covers.lock:
            self._settings = settings = self._placed(settings)
            self._note_points(settings.guard)
            self.memory.save()
            if self._plan.is_private and not wall.mounts_home:
                self._link(settings.guard)
            return wall.update(self.guard(settings))

    def close(self) -> list[str]:
        """For when the tree has ended. Gives what the user should be told."""
        said = self.agents.close() if self.agents else []
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1
        return said

    def _keep_leftovers(self, temp: int) -> None:
        shared = {os.fsdecode(os.path.basename(path)) for path in self._settings.guard.files.shared}
        with contextlib.suppress(OSError):
            if set(os.listdir(temp)) - shared:
                from pinfold.home import leftovers

                self.remarks += leftovers.keep(temp, os.path.join(os.path.dirname(self._plan.folder), "left"))

    def _claim(self, settings: Settings) -> Settings:
        """Takes a share in a private home that only runs with the same agents are using.

        Its lock file names those agents. A run that finds itself alone writes that, and tidies up.
        """
        agents = ascii(sorted({it.root for it in settings.home.agent_files})).encode()
        _make_folder(self._plan.folder)
        store = os.path.dirname(self._plan.folder)
        self._lock = os.open(os.path.join(store, IN_USE), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        except OSError:
            return settings  # The filesystem has no locks.
        else:
            if os.pread(self._lock, len(agents), 0) != agents:
                os.ftruncate(self._lock, os.pwrite(self._lock, agents, 0))
            self._is_alone = True
            return settings
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        if os.pread(self._lock, len(agents), 0) == agents or settings is not self._usual:
            return settings
        from pinfold.home import apart

        os.close(self._lock)
        self._lock, self._plan = -1, self._plan._replace(folder=apart.folder_for(self._plan.folder, agents))
        self.notes.append(
            "a run with other agents has this workspace's private home, so this one has a second."
        )
        return self._claim(self._placed(settings))

    def _placed(self, settings: Settings) -> Settings:
        if settings.home.folder == self._plan.folder:
            return settings
        from pinfold.home import apart

        return apart.moved(settings, self._plan.folder)

    def _prepare(self) -> None:
        plan, guard = self._plan, self._settings.guard
        if self._is_alone:
            self._remove_old_points(guard)
            if plan.is_private:
                self._move_caches_in()
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        self._note_points(guard)
        if plan.is_private:
            copier = Copier(self.folder, plan.real, self.memory, self._may_copy)
            self.notes += copier.update(plan.copies, self._covers.untracked())
            self._chain_user_sites()

    def _chain_user_sites(self) -> None:
        """PYTHONUSERBASE is moved for `pip install --user`. A .pth file keeps the user's own packages."""
        cache, base = self._settings.cache, self._settings.environment.get("PYTHONUSERBASE", "")
        if not base.startswith(f"{cache}/"):
            return
        with contextlib.suppress(OSError):
            for name in os.listdir(f"{self._plan.real}/.local/lib"):
                own = f"{self._plan.real}/.local/lib/{name}/site-packages"
                path = f"{os.path.relpath(base, cache)}/lib/{name}/site-packages/users-own.pth"
                if os.path.isdir(own) and not HostileFolder(cache).status(path):
                    places.make_private(cache)
                    HostileFolder(cache).write(path, f"import site; site.addsitedir({own!a})\n".encode())

    def _take_agents_folders(self, store: str) -> None:
        if self._plan.agent_files or os.path.exists(store):
            from pinfold.home.agents.folders import AgentFolders

            self.agents = AgentFolders(self._settings, store, _points(self._settings.guard))

    def _may_copy(self, path: str) -> bool:
        """Not what a person has hidden, nor through a link that a sandbox could have made."""
        files, real = self._settings.guard.files, os.path.realpath(path)
        if not os.path.isfile(real):
            return False
        if is_written(files, real) and files.decide("read", os.fsencode(real)).action != "allow":
            return False
        return files.decide("write", os.fsencode(real)).action == "deny"

    def _link(self, guard: Policy) -> None:
        from pinfold.home.links import link_home

        try:
            link_home(self.folder, guard, self.memory.section("points"))
        except OSError as error:
            raise _cannot_prepare(error, self._plan.folder) from None

    def _note_points(self, guard: Policy) -> None:
        self.memory.section("points").update(dict.fromkeys(_points(guard)))

    def _remove_old_points(self, guard: Policy) -> None:
        """Removes the mount points and links of what earlier runs had open, which would now be in the way."""
        known = self.memory.section("points")
        for path in sorted(known.keys() - _points(guard), reverse=True):
            status = self.folder.status(path)
            if status and (stat.S_ISLNK(status.st_mode) or not stat.S_IMODE(status.st_mode)):
                self.folder.remove(path)
            del known[path]

    def _move_caches_in(self) -> None:
        """Takes over what runs with the real home have cached, the last release's among them."""
        cache, moves = HostileFolder(self._settings.cache), dict(self._plan.caches)
        for name in cache.names():
            inner = moves.get(name) or (f"{moves['']}/{name}" if name in _XDG_CACHES and "" in moves else "")
            if inner and not self.folder.status(inner):
                above, last = os.path.split(inner)
                with (
                    contextlib.suppress(OSError),
                    cache.opened() as old,
                    self.folder.opened(above, True) as new,
                ):
                    os.rename(name, last, src_dir_fd=old, dst_dir_fd=new)


# What tools have put straight into the package cache, as their XDG_CACHE_HOME. Other names stay: a
# virtual environment, for one, cannot move.
_XDG_CACHES = ("Cypress", "deno", "huggingface", "ms-playwright", "node", "node-gyp", "puppeteer")


def _make_folder(path: str) -> None:
    """An earlier run may have locked the folder, or left something else under its name."""
    places.make_private(os.path.dirname(path))
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    mode = os.lstat(path).st_mode
    if not stat.S_ISDIR(mode):
        os.unlink(path)
        os.mkdir(path, 0o700)
    elif mode & 0o700 != 0o700:
        os.chmod(path, 0o700, follow_symlinks=False)


def _points(guard: Policy) -> set[str]:
    """The names in the private home that a wall takes, for a mount or a link."""
    if not guard.home:
        return set()
    real = guard.home.real
    paths = (*guard.home.shown, *(link.path for link in guard.links))
    return {os.fsdecode(it[len(real) + 1 :]) for it in paths if it != real and globs.within(it, real)}


def _cannot_prepare(error: OSError, folder: str) -> PinfoldError:
    return PinfoldError(
        f"the private home, {folder}, cannot be prepared: {error.strerror}. "
        "`pinfold storage --clear home` starts it afresh."
    )

"""The gate's side of held changes: where they apply, asking the supervisor, and making a refusal heard."""

import contextlib
import itertools
import os
import stat
import threading
import time
from collections.abc import Callable, Sequence
from typing import cast

from fsguard import codec
from fsguard.events import Content, Event
from fsguard.linux.gate import processes
from fsguard.linux.kernel import libc
from fsguard.rules import changes, globs, projects
from fsguard.rules.links import Symlink, Symlinks
from fsguard.rules.paths import PRIVATE, FilePolicy
from fsguard.rules.verdict import Verdict, Vetting, built_in
from fsguard.rules.vetting import check
from fsguard.wall import Committing, Proposed, Searching

NEW_HEAD = Verdict(
    "deny",
    "bare repository",
    "built-in",
    "with a HEAD, git would obey the config and hooks in this folder",
    Vetting("git-head"),
    "built-in",
)
UNANNOUNCED = built_in(
    "held changes", "pinfold cannot note whose commits these are. Is its state folder full?"
)
# These must fail by themselves. Killed, a rebase would skip the step, and a merge never apply its autostash.
UNWINDING = ("rebase", "merge")
_SAYING_SECONDS = 0.1
# Files are stamped by a clock that can lag this much.
_CLOCK_TICK_NANOSECONDS = 10**7


def _is_head(path: bytes) -> bool:
    return os.path.lexists(path) and (os.path.islink(path) or not os.path.isdir(path))


def has_git_names(folder: bytes) -> bool:
    return any(os.path.lexists(folder + b"/" + name) for name in (*projects.BARE_CONFIGS, b"hooks"))


def data_at(path: bytes) -> bytes | None:
    """None unless it is a file that can be read."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                return file.read(check.LARGEST + 1)
    return None


def is_plain_package(files: FilePolicy, path: bytes, vetting: Vetting | None, data: bytes | None) -> bool:
    """Whether a package.json gives hooks nothing to run but what one above it does, as a build's copy."""
    if not (vetting and vetting.format == "package-json") or data is None:
        return False
    folder, above = os.path.dirname(path), list[bytes | None]([None])
    while folder.startswith(files.workspace + b"/"):
        above.append(data_at((folder := os.path.dirname(folder)) + b"/package.json"))
    return any(check.refusal(vetting, path, it, data, files, bytes) is None for it in above)


def explain(process: int, path: bytes, signal_number: int | None = None) -> None:
    """Tells a process that might not hear of a refusal, and can stop it. `process` is its /proc folder."""

    def say(stream: int) -> None:
        with contextlib.suppress(OSError), open(stream, "wb", buffering=0) as file:
            file.write(f"pinfold: {os.fsdecode(path)!r} is protected, and was not changed.\n".encode())

    with contextlib.suppress(OSError, RuntimeError):
        os.stat("status", dir_fd=process)  # Fails if it has gone, after which its id may be another's.
        thread = int(os.path.basename(os.readlink(b"self/fd/%d" % process)))
        # The stream may be a pipe that is full.
        saying = threading.Thread(target=say, args=(processes.duplicate(thread, 2),), daemon=True)
        saying.start()
        saying.join(_SAYING_SECONDS)
    with contextlib.suppress(OSError):
        if signal_number:  # A Python that was built for old kernels, as conda's is, has no such function.
            libc.syscall("pidfd_send_signal", process, signal_number, 0, 0)


def handle_of(thread: int) -> int:
    return libc.open_without_links(libc.AT_FDCWD, b"%d" % thread, os.O_RDONLY | os.O_DIRECTORY)


class Holding:
    """Amends the rules' verdicts by what the run has done so far, and by what lies beside a file."""

    # Sends the supervisor a message with descriptors, after the events so far.
    send: Callable[[object, Sequence[int]], None]
    # Called when a zone's rights may have changed.
    changed: Callable[[], None]

    def __init__(self, files: FilePolicy) -> None:
        self.folders = projects.Folders()
        # The workspace's symbolic links. The search for them waits for the run's first change there.
        self.links: Sequence[Symlink] | None = None
        self._other_git_folders = projects.other_git_folders(files)
        self._announced: set[bytes] = set()
        self._began = time.time_ns() - _CLOCK_TICK_NANOSECONDS
        self._numbers = itertools.count(-1, -1)

    def on_write(self, files: FilePolicy, path: bytes, is_folder: bool) -> Verdict:
        if path.endswith(b"/.git"):
            self._note_if_empty(files, os.path.dirname(path))
        verdict = changes.write_verdict(files, path, is_folder)
        if verdict.is_project_setting and (folder := self.folders.exempting(files, path)):
            verdict = files.decide("write", folder)
        if verdict.action != "allow" or b"/.git/" in path:
            return verdict
        if equivalent := self.equivalent_of(files, path):
            inner = changes.write_verdict(files, equivalent, is_folder)
            return verdict if inner.action == "allow" else inner
        folder, name = os.path.split(path)
        is_head = name.upper() == b"HEAD" and not is_folder and not self.folders.is_foreign(files, path)
        return NEW_HEAD if is_head and not _is_head(path) and has_git_names(folder) else verdict

    def equivalent_of(self, files: FilePolicy, path: bytes) -> bytes | None:
        """For a name that git obeys in a bare repository: a path in a `.git`, whose rules apply to it."""
        for folder, equivalent in () if b"/.git/" in path else projects.as_in_repository(path):
            if _is_head(folder + b"/HEAD") and not self.folders.is_foreign(files, path):
                return equivalent
        return None

    def _note_if_empty(self, files: FilePolicy, folder: bytes) -> None:
        """A clone into a folder that has been empty since before the run, as a submodule's is, makes it."""
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            if os.lstat(folder).st_ctime_ns < self._began and not any(entries):
                self.folders.add(files, folder)

    def is_plain(self, files: FilePolicy, folder: bytes) -> bool:
        """Whether the C core may make changes in a zone at this folder."""
        if self.links is None and (
            globs.within(folder, files.workspace) or globs.within(files.workspace, folder)
        ):
            return False
        is_hooks = folder.lower().endswith(b"/hooks") and not self.folders.is_foreign(files, folder)
        return not is_hooks and not self._unannounced(files, folder + b"/")

    def find_links(self) -> Verdict | None:
        """Has the supervisor search the workspace. Gives the refusal of any change there, if that fails."""
        answer = Symlinks(failure="the run is ending")
        if data := self._exchange(Searching(next(self._numbers))):
            answer = cast(Symlinks, codec.decode(data, {"Symlinks": Symlinks}))
        self.links = None if answer.failure else answer.found
        return built_in("held changes", answer.failure) if answer.failure else None

    def announce(self, files: FilePolicy, path: bytes) -> bool:
        """Before a change in a git folder, has the supervisor note its commits. False if it cannot."""
        if not (folder := self._unannounced(files, path)):
            return True
        if not self._consult(Committing(next(self._numbers), os.fsdecode(folder))):
            return False
        self._announced.add(folder)
        self.changed()
        return True

    def disown(self, folder: bytes) -> bool:
        """Before a git folder is moved in from where it was not watched. False as for `announce`."""
        return bool(self._consult(Committing(next(self._numbers), os.fsdecode(folder), is_untouched=False)))

    def announced_beneath(self, folder: bytes) -> list[bytes]:
        """The rest of each such git folder's path."""
        return [it[len(folder) :] for it in self._announced if globs.within(it, folder)]

    def forget(self, folder: bytes) -> None:
        """Another repository may come to lie at or beneath this path."""
        if stale := {it for it in self._announced if (it + b"/").startswith(folder + b"/")}:
            self._announced -= stale
            self.changed()

    def propose(self, event: Event, old: Content | None, new: Content | None, redirects: bool) -> bool | None:
        """Whether the change may land. The supervisor logs its answer, and None is no answer."""
        return self._consult(Proposed(next(self._numbers), event, old, new, redirects))

    def _unannounced(self, files: FilePolicy, path: bytes) -> bytes | None:
        folder = projects.git_folder_of(path, self._other_git_folders, files.fold_case)
        if not folder or folder in self._announced:
            return None
        is_users = projects.is_among(folder, self._other_git_folders) or not self.folders.is_foreign(
            files, folder
        )
        return folder if is_users and files.decide("write", folder) is not PRIVATE else None

    def _consult(self, message: Proposed | Committing) -> bool | None:
        return {b"y": True, b"n": False}.get(self._exchange(message))

    def _exchange(self, message: object) -> bytes:
        """Nothing else is served meanwhile, so the tree can change nothing that the answer depends on."""
        reading, writing = os.pipe()
        with open(reading, "rb", buffering=0) as answer:
            try:
                self.send(message, [writing])
            finally:
                os.close(writing)
            return answer.readall()

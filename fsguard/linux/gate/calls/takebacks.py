"""Takes back what a checkout has changed so far, when one of its files is refused.

Git would leave the files half way between two commits, and `git switch --merge` would lose the user's edits.
"""

import collections
import contextlib
import os
import re
import stat
from collections.abc import Callable
from typing import NamedTuple

from fsguard.events import Content, ProcessInfo
from fsguard.linux.gate import processes
from fsguard.linux.gate.call import TrappedCall
from fsguard.linux.gate.calls.drafts import content_at, version_of
from fsguard.linux.gate.enforcer import Enforcer
from fsguard.linux.gate.holding import UNWINDING
from fsguard.linux.gate.resolver import PathResolver, Place
from fsguard.linux.kernel.libc import AT_FDCWD
from fsguard.rules.verdict import Verdict
from fsguard.rules.vetting import check

_SWITCHING = ("switch", "checkout")
_TAKEN_BACK = (*_SWITCHING, "apply", "am", *UNWINDING)
_MERGING = r"--me|--conflict|-\w*m"
# Unless it merges, a switch replaces only what git has stored. So a long one goes on at the C core's speed.
_MOST_STEPS_OF_A_SWITCH = 500
_MOST_PROCESSES, _MOST_BYTES, _BYTES_OF_A_STEP = 8, 64 << 20, 1000
# With this line in its list, git goes on neither with `--continue` nor with `--skip`, and prints the line.
_HALT = b"pinfold refused a file of the first step, which git would now skip. Use --abort or --quit.\n"
Write = Callable[[TrappedCall, Place, Content, os.stat_result | None], object]
_Process = tuple[ProcessInfo, ...]


class _Step(NamedTuple):
    """What was at a path before a name was made or removed there, and the verdict on that place."""

    path: bytes
    old: Content | None
    status: os.stat_result | None
    verdict: Verdict


class _Steps(list[_Step]):
    """One process's steps, and about how many bytes they take."""

    size = 0


class Takebacks:
    """Remembers what git's checkouts have overwritten, to put it back if one of their files is refused.

    It has the steps of the latest few processes. Of any but git's, it keeps the last removal of a vetted
    file.
    """

    def __init__(self, resolver: PathResolver, enforcer: Enforcer, write: Write) -> None:
        self._resolver, self._enforcer, self._write = resolver, enforcer, write
        self._steps: dict[_Process, _Steps] = {}
        # The latest lists of cherry-picks and reverts, each with the process that wrote it.
        self._sequences: collections.deque[tuple[_Process, bytes]] = collections.deque(maxlen=16)
        enforcer.before_stop = self._before_stop

    def follows(self, call: TrappedCall) -> bool:
        """Whether the C core must leave this caller's changes to Python."""
        if (command := self._enforcer.git_command(call)) not in _SWITCHING:
            return command in _TAKEN_BACK
        process = self._caller(call)
        is_merging = any(re.match(_MERGING, word) for it in process for word in it.arguments)
        return is_merging or len(self._steps.get(process, ())) < _MOST_STEPS_OF_A_SWITCH

    def changing(self, call: TrappedCall, place: Place, is_vetted: bool = False) -> None:
        """Before a name is made or removed. Git and lefthook remove a file before they write it anew."""
        is_followed = (
            self._enforcer.in_checkout(place.path) and self._enforcer.git_command(call) in _TAKEN_BACK
        )
        if not (is_followed or is_vetted) or place.type not in (0, stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
            return
        earlier = self._steps.pop(process := self._caller(call), None)
        steps = self._steps[process] = earlier if earlier and is_followed else _Steps()
        if len(self._steps) > _MOST_PROCESSES:
            del self._steps[next(iter(self._steps))]
        size = place.status.st_size if place.status else 0
        # What is not kept here stays as git leaves it. The journal has it all the same.
        with contextlib.suppress(OSError):
            if size <= check.LARGEST and steps.size + size < _MOST_BYTES:
                old = Content(place.type, b"") if place.type == stat.S_IFDIR else content_at(place)
                steps.append(_Step(place.path, old, place.status, self._enforcer.on_write(place)))
                steps.size += size + _BYTES_OF_A_STEP

    def renamed(self, call: TrappedCall, source: Place, place: Place) -> None:
        """Git saves its index or a ref by renaming a lock file. What it has checked out then stands."""
        if source.name.endswith(b".lock") and self._steps:
            self._steps.pop(self._caller(call), None)
        if place.path.endswith(b"/sequencer/todo"):
            self._sequences.append((self._caller(call), place.path))

    def removed(self, call: TrappedCall, path: bytes) -> Content | None:
        """The file that the caller has removed from this path."""
        step = self._removal(call, path)
        return step.old if step else None

    def put_back(self, call: TrappedCall, path: bytes) -> None:
        """After a refusal of the file that was to replace it."""
        if step := self._removal(call, path):
            with contextlib.suppress(OSError), self._resolver.entry(call, AT_FDCWD, path) as place:
                if not place.status:
                    self._revert(call, place, step)

    def _removal(self, call: TrappedCall, path: bytes) -> _Step | None:
        found = (it for it in reversed(self._steps.get(self._caller(call), ())) if it.path == path)
        return next((it for it in found if it.old and not stat.S_ISDIR(it.old.mode)), None)

    def _caller(self, call: TrappedCall) -> _Process:
        return self._enforcer.chains.of(call.thread)[:1]

    def _before_stop(self, call: TrappedCall) -> None:
        steps = self._steps.pop(self._caller(call), ())
        for step in reversed(steps):
            with contextlib.suppress(OSError), self._resolver.entry(call, AT_FDCWD, step.path) as place:
                if self._enforcer.git_command(call) in _TAKEN_BACK or not place.status:
                    self._revert(call, place, step)
        # `git cherry-pick --continue` and `git revert --continue` take the step that failed for done.
        for path in {path for process, path in self._sequences if process == self._caller(call)}:
            with contextlib.suppress(OSError), self._resolver.entry(call, AT_FDCWD, path) as place:
                if place.path == path and place.type == stat.S_IFREG and (todo := content_at(place)):
                    self._write(call, place, todo._replace(data=todo.data + _HALT), None)

    def _revert(self, call: TrappedCall, place: Place, step: _Step) -> None:
        """Nothing is vetted here, so the place must still be the one that the step was allowed at."""
        was_folder, journal = bool(step.old and stat.S_ISDIR(step.old.mode)), self._enforcer.journal
        is_as_it_was = version_of(place) == (step.status and (step.status.st_ino, step.status.st_ctime_ns))
        if is_as_it_was or (was_folder and place.status):
            return
        if place.path != step.path or self._enforcer.on_write(place) != step.verdict:
            return
        if not step.old:
            with journal.replacing(call, place):
                (os.rmdir if place.type == stat.S_IFDIR else os.unlink)(place.name, dir_fd=place.descriptor)
        elif was_folder:
            assert step.status
            os.umask(processes.umask_of(call.thread))
            journal.adding(place)
            os.mkdir(place.name, stat.S_IMODE(step.status.st_mode), dir_fd=place.descriptor)
            journal.made_folder(place)
        else:
            self._write(call, place, step.old, step.status)
